"""An encoder's engines, one for each device, and the calls that are made to them."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ct2stream.backend.opening import Engines, on_host
from ct2stream.convert.encoder_folder import EncoderFolder
from ct2stream.convert.head import Array
from ct2stream.errors import PromptError
from ct2stream.host import free_memory

# A core gains nothing from a larger call, and whatever comes next has to wait for its end.
_CPU_CALL_TOKENS, _GPU_CALL_TOKENS = 256, 16_384
_LARGE_SCORES = 2**28  # bytes, which 16 heads take for 2,048 tokens
_MPNET_PAD_ID = 1


class EncoderBackend:
    """On the CPU each worker has one thread, as calls side by side use the cores best."""

    def __init__(self, engines: Engines, folder: EncoderFolder) -> None:
        self._engines, self._is_decoder = engines, folder.is_decoder
        self.on_cpu, first = engines.on_cpu, engines.each[0]
        computed = first.compute_type.removesuffix("_float32")
        self.description = f"{folder.name!r} on {first.device}, {computed}"
        each = first.num_generators if folder.is_decoder else first.num_encoders
        self.workers: int = each * len(engines.each)
        self.call_tokens = _CPU_CALL_TOKENS if self.on_cpu else _GPU_CALL_TOKENS
        settings = {name.split("/")[-1]: value for name, value in folder.contents.settings.items()}
        self._positions_as_types = "relative_attention_max_distance" in settings
        self._type_count = folder.contents.shapes.get("encoder/embeddings_1/weight", (0,))[0]
        # The accelerator takes plain attention a block at a time. A GPU reports its own shortage.
        plain = settings.keys().isdisjoint({"sliding_window", "attn_logit_softcapping"})
        holds_scores = self.on_cpu and not (engines.accelerated and plain)
        self._score_bytes = 4 * settings["num_heads"] if holds_scores else 0  # for two tokens
        self._large = threading.Lock()

    def forward(self, ids: list[list[int]], types: list[list[int]] | None, worker: int) -> Array:
        """The last layer's states, padded to the longest row."""
        engine = self._engines.each[worker % len(self._engines.each)]
        if self._positions_as_types:
            types = [self._mpnet_positions(row) for row in ids]
        with self._room_for(max(map(len, ids))):
            if self._is_decoder:  # its output matrix is the identity
                states = engine.forward_batch(ids)
            else:
                states = engine.forward_batch(ids, token_type_ids=types).last_hidden_state
        return np.array(states if self.on_cpu else on_host(states))

    def _mpnet_positions(self, ids: list[int]) -> list[int]:
        """As in transformers, pad tokens are not counted. Their position is the table's last."""
        positions = itertools.count()
        return [self._type_count - 1 if i == _MPNET_PAD_ID else next(positions) for i in ids]

    @contextmanager
    def _room_for(self, tokens: int) -> Iterator[None]:
        """Long texts take turns if attention's scores for every two tokens lie in memory."""
        needed = self._score_bytes * tokens**2
        if needed < _LARGE_SCORES:
            yield
            return
        with self._large:
            if needed > (free := free_memory()):
                raise PromptError(
                    f"A text of {tokens} tokens needs {needed / 2**30:.1f} GiB for its attention, "
                    f"and {free / 2**30:.1f} GiB is free. Split it, or pass max_length."
                )
            yield

    def close(self) -> None:
        self._engines.close()
