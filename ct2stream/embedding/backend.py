"""An encoder's engines, one for each device, and the calls that are made to them."""

import numpy as np

from ct2stream.backend.opening import Engines, on_host
from ct2stream.head import Array

# A core gains nothing from a larger call, and whatever comes next has to wait for its end.
_CPU_CALL_TOKENS, _GPU_CALL_TOKENS = 256, 16_384


class EncoderBackend:
    """On the CPU each worker has one thread, as calls side by side use the cores best."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self.on_cpu = engines.on_cpu
        self.workers: int = sum(engine.num_encoders for engine in engines.each)
        self.call_tokens = _CPU_CALL_TOKENS if self.on_cpu else _GPU_CALL_TOKENS

    def forward(self, ids: list[list[int]], types: list[list[int]] | None, worker: int) -> Array:
        """The last layer's states, padded to the longest row."""
        engine = self._engines.each[worker % len(self._engines.each)]
        states = engine.forward_batch(ids, token_type_ids=types).last_hidden_state
        return np.array(states if self.on_cpu else on_host(states))

    def close(self) -> None:
        self._engines.close()
