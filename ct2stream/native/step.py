"""The Python side of step.cc: it describes what CTranslate2 must compute in its next call."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_bool, c_float, c_long, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ct2stream.config import PageLayout

_Choose = ctypes.CFUNCTYPE(None, POINTER(c_float), c_long, c_long)
Choose = Callable[[NDArray[np.float32]], Sequence[tuple[int, float]]]


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    start: int
    ids: list[int]
    outputs: int  # how many of the last tokens need logits
    pages: list[int]  # the addresses of its pages up to its end, for each group of layers in turn


class Step(Structure):
    """A model that is loaded with a Step computes what it describes, and ignores its prompts."""

    _fields_ = (
        ("layers", c_void_p),
        ("layer_count", c_long),
        ("half", c_bool),
        ("threads", c_long),
        ("spans", c_void_p),
        ("span_count", c_long),
        ("ids", c_void_p),
        ("choose", _Choose),
        ("tokens", c_void_p),
        ("logprobs", c_void_p),
    )

    def lay_out(self, layout: PageLayout) -> None:
        rows = [(*layer, *layout.place(index)) for index, layer in enumerate(layout.layers)]
        self._layers = np.array(rows, np.int64)
        self.layers, self.layer_count, self.half = self._layers.ctypes.data, len(rows), layout.half

    @contextmanager
    def computing(self, spans: Sequence[Span], threads: int, choose: Choose) -> Iterator[int]:
        """Prepare the call inside the block, and yield the number of rows that it must have.

        `choose` returns a token and a log-prob for each row. ctypes cannot propagate an exception
        from it, so any exception is raised after the call.
        """
        rows = max(1, sum(span.outputs for span in spans))
        tokens, logprobs = np.zeros(rows, np.int32), np.zeros(rows, np.float32)
        # If ctypes cannot enter the callback, it only prints that. So assume so until it has run.
        failure: BaseException | None = MemoryError("no memory was left to choose the tokens")

        def on_logits(logits: "ctypes._Pointer[c_float]", count: int, columns: int) -> None:
            nonlocal failure
            try:
                choices = choose(np.ctypeslib.as_array(logits, (count, columns)))
                for row, (token, logprob) in enumerate(choices):
                    tokens[row], logprobs[row] = token, logprob
                failure = None
            except BaseException as error:
                failure = error

        ids = np.array([token for span in spans for token in span.ids], np.int32)
        pages = np.array([page for span in spans for page in span.pages], np.int64)
        described, address = [], pages.ctypes.data
        for span in spans:
            described.append((span.start, len(span.ids), span.outputs, address))
            address += len(span.pages) * pages.itemsize
        table = np.array(described, np.int64)
        self.spans, self.span_count, self.ids = table.ctypes.data, len(spans), ids.ctypes.data
        self.tokens, self.logprobs = tokens.ctypes.data, logprobs.ctypes.data
        self.threads, self.choose = threads, _Choose(on_logits)
        try:
            yield rows
        finally:
            self.choose = _Choose(lambda *_: None)  # the old one would keep the requests alive
        if failure is not None:
            raise failure
