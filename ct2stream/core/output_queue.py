"""One request's output. CTranslate2's thread writes it, and one reader at a time reads it."""

from collections.abc import Sequence
from typing import Any

from ct2stream.errors import Error
from ct2stream.events import Event, ToolCall, TopLogprobs
from ct2stream.results import Chunk, Result
from ct2stream.waiting import Signal


class OutputQueue:
    """Readers need no lock: the lists only grow, `pieces` grows last, and `outcome` is set after.

    `pieces[i]` is the text that became ready with `token_ids[i]`, and is often empty. Text that was
    held back until the end may add one more piece. `events[i]` is set only where a piece is
    something other than one TextDelta.
    """

    def __init__(self, logprobs: bool, top_logprobs: bool) -> None:
        self.signal = Signal()
        self.token_ids: list[int] = []
        self.logprobs: list[float] | None = [] if logprobs else None
        self.top_logprobs: TopLogprobs | None = [] if top_logprobs else None
        self.pieces: list[str] = []
        self.events: dict[int, Sequence[Event]] = {}
        self.held: int | None = None  # events from this piece on wait for tool calls' validation
        self.steps: list[Any] = []  # stops growing at the first token that has no step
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
        """The number of pieces whose events may be read."""
        count = len(self.pieces)
        return count if self.held is None or self.outcome is not None else self.held

    def withdraw_calls(self) -> None:
        """Remove the tool calls that were held back, so that nobody runs an unvalidated call."""
        for index, events in list(self.events.items()):
            if self.held is not None and index >= self.held:
                self.events[index] = [event for event in events if not isinstance(event, ToolCall)]

    def chunk(self, text: str, start: int = 0, end: int | None = None) -> Chunk:
        """Return `text` together with the ids and log-probs of a range of tokens."""
        return Chunk(
            text,
            self.token_ids[start:end],
            None if self.logprobs is None else self.logprobs[start:end],
            None if self.top_logprobs is None else self.top_logprobs[start:end],
        )
