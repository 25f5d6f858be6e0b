"""An encoder's calls to CTranslate2."""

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

# On a CPU, a larger call is no faster per token, and it makes the next request wait longer.
_CPU_CALL_TOKENS, _GPU_CALL_TOKENS = 256, 16_384
_LARGE_SCORES = 2**28  # bytes; the attention scores of 16 heads over 2,048 tokens
_MPNET_PAD_ID = 1


class EncoderBackend:
    """On the CPU each worker has one thread, because parallel calls use the cores best."""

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
        # The accelerator never stores all the scores of plain attention. A GPU that runs out of
        # memory raises an error by itself.
        plain = settings.keys().isdisjoint({"sliding_window", "attn_logit_softcapping"})
        holds_scores = self.on_cpu and not (engines.accelerated and plain)
        self._score_bytes = 4 * settings["num_heads"] if holds_scores else 0  # per pair of tokens
        self._large = threading.Lock()

    def forward(self, ids: list[list[int]], types: list[list[int]] | None, worker: int) -> Array:
        """Return the last layer's hidden states, padded to the longest row."""
        engine = self._engines.each[worker % len(self._engines.each)]
        if self._positions_as_types:
            types = [self._mpnet_positions(row) for row in ids]
        with self._room_for(max(map(len, ids))):
            if self._is_decoder:  # its logits are its hidden states: see families/pooled.py
                states = engine.forward_batch(ids)
            else:
                states = engine.forward_batch(ids, token_type_ids=types).last_hidden_state
        return np.array(states if self.on_cpu else on_host(states))

    def _mpnet_positions(self, ids: list[int]) -> list[int]:
        """Number the tokens as transformers does, skipping pad tokens. Those use the last row."""
        positions = itertools.count()
        return [self._type_count - 1 if i == _MPNET_PAD_ID else next(positions) for i in ids]

    @contextmanager
    def _room_for(self, tokens: int) -> Iterator[None]:
        """Run long texts one at a time if all their attention scores must be held in memory."""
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
