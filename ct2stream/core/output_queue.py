"""One request's queue: the engine's thread writes, and any one reader reads."""

from collections.abc import Sequence
from typing import Any

from ct2stream.errors import Error
from ct2stream.events import Event, ToolCall, TopLogprobs
from ct2stream.results import Chunk, Result
from ct2stream.waiting import Signal


class OutputQueue:
    """The lists only grow, `pieces` last, and then `outcome` is set, so a reader needs no lock.

    `pieces[i]` is the text that became ready with `token_ids[i]`, which is often none. Text that
    was held to the end may add one piece more. `events[i]` is set where a piece is not simply a
    TextDelta.
    """

    def __init__(self, logprobs: bool, top_logprobs: bool) -> None:
        self.signal = Signal()
        self.token_ids: list[int] = []
        self.logprobs: list[float] | None = [] if logprobs else None
        self.top_logprobs: TopLogprobs | None = [] if top_logprobs else None
        self.pieces: list[str] = []
        self.events: dict[int, Sequence[Event]] = {}
        self.held: int | None = None  # the events of this piece and later ones await the outcome
        self.steps: list[Any] = []  # shorter than token_ids once one is missing
        self.outcome: Result | Error | None = None
        self.accepted = False
        self.cancelled = False
        self.keeps_steps = True
        self.wants_steps = False

    def add_token(
        self, token_id: int, logprob: float | None, top: dict[int, float] | None, step: Any
    ) -> None:
        if step is not None and self.keeps_steps and len(self.steps) == len(self.token_ids):
            self.steps.append(step)
        if self.logprobs is not None and logprob is not None:
            self.logprobs.append(logprob)
        if self.top_logprobs is not None:
            self.top_logprobs.append(top or {})
        self.token_ids.append(token_id)

    def add_piece(self, text: str, events: Sequence[Event] | None) -> None:
        if events is not None:
            self.events[len(self.pieces)] = events
        self.pieces.append(text)

    @property
    def released(self) -> int:
        """How many pieces' events may be read."""
        count = len(self.pieces)
        return count if self.held is None or self.outcome is not None else self.held

    def withdraw_calls(self) -> None:
        """Those that were held, so that nobody acts on one that was not found valid."""
        for index, events in list(self.events.items()):
            if self.held is not None and index >= self.held:
                self.events[index] = [event for event in events if not isinstance(event, ToolCall)]

    def chunk(self, text: str, start: int = 0, end: int | None = None) -> Chunk:
        """`text` with what is known of a range of tokens."""
        return Chunk(
            text,
            self.token_ids[start:end],
            None if self.logprobs is None else self.logprobs[start:end],
            None if self.top_logprobs is None else self.top_logprobs[start:end],
        )
