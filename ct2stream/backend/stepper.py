"""The continuous runner's calls to CTranslate2. Each is one step over tokens of many sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ct2stream.backend.opening import Engines
from ct2stream.config import AttentionLayer, PageLayout
from ct2stream.errors import ModelLoadError
from ct2stream.native.step import Choose
from ct2stream.native.step import Span as Span


class Stepper:
    """`token` is any token of the model. It fills the prompts, which the accelerator ignores."""

    def __init__(self, engines: Engines, layers: Sequence[AttentionLayer], token: str) -> None:
        assert engines.step is not None
        self._engine, self._step, self._row = engines.each[0], engines.step, [token]
        self.layout = PageLayout(layers, half=self._engine.compute_type != "float32")
        self._step.lay_out(self.layout)
        # The trial also starts OpenMP's threads, since failing to start one later ends the process.
        pages = [np.zeros(size, np.uint8) for size in self.layout.page_bytes]
        span = Span(0, [0], 1, [page.ctypes.data for page in pages])
        try:
            self.run([span], engines.cores, False, lambda _: [], lambda _: True)
        except Exception as error:
            raise ModelLoadError(
                f"The accelerator cannot run this model: {error}. Check that there is memory for "
                "it, or set CT2STREAM_NATIVE=0."
            ) from error

    def run(
        self,
        spans: Sequence[Span],
        threads: int,
        scored: bool,
        choose: Choose,
        on_step: Callable[[Any], bool],
    ) -> None:
        """Compute one step. `on_step` must return True, which ends each row."""
        with self._step.computing(spans, threads, choose) as rows:
            # With max_length=1, every result would have `is_last` set.
            self._engine.generate_batch(
                [self._row] * rows,
                max_length=2,
                end_token=[],
                return_scores=scored,
                callback=on_step,
            )
