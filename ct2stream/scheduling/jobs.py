"""Requests and engine calls as the policy knows them, and the commands that it gives."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ct2stream.scheduling.planner import Group, Waiting
from ct2stream.scheduling.prefixes import Entry
from ct2stream.scheduling.states import JOB_CHANGES, JobEvent, JobState
from ct2stream.scheduling.tokens import count

# A request that has been recalled this often stays to its end, so that it does end.
_MOST_RECALLS = 3


class Leg(NamedTuple):
    """Where a request's next stay in an engine call starts."""

    tokens: bytes  # the prompt, then the reply so far
    left: int  # the most tokens still to come
    least: int = 0  # and the fewest
    key: Hashable = None  # all that the engine takes once for a whole call

    @property
    def length(self) -> int:
        return count(self.tokens)


@dataclass(eq=False, slots=True)
class Job:
    request: Any  # opaque to the policy
    leg: Leg
    priority: int = 0
    bulk: bool = False
    samples: bool = False
    seeded: bool = False
    penalized: bool = False  # by the engine, which forgets the reply's tokens with the leg
    logits: bool = False  # its calls keep every step's logits
    constrained: bool = False  # by a grammar, which is likely to end its legs
    chat: bool = False
    answered: bool = False  # the conversation holds an earlier reply
    # The rest is the policy's own.
    state: JobState = JobState.WAITING
    number: int = field(default_factory=itertools.count().__next__)  # in order of making
    since: float = 0  # when its wait began
    rank: float = 0  # its priority, less what it had earned by waiting when its leg began
    recurs: bool = False  # a later prompt is likely to go on from this one
    lasting: int = 0  # how many of its tokens that prompt will start with
    refed: int = 0  # tokens that its legs have fed again since it last built an entry
    recalls: int = 0

    def change(self, event: JobEvent) -> None:
        self.state = JOB_CHANGES[self.state][event]

    @property
    def resumable(self) -> bool:
        """Whether a leg can end at any token without changing the reply."""
        return not self.penalized and not self.seeded

    @property
    def recallable(self) -> bool:
        return self.state is JobState.RUNNING and self.resumable and self.recalls < _MOST_RECALLS


class Wish(NamedTuple):
    """A prefix to cache ahead of need."""

    tokens: bytes
    asker: Any = None  # who waits for it; None if it is only expected to be of use
    made: float = 0


@dataclass(eq=False, slots=True)
class Call:
    """It has rows to serve, or a wish to fulfil."""

    group: Group
    entry: Entry | None = None
    building: bool = False  # the entry is not in this device's cache yet
    device: int = 0
    wish: Wish | None = None
    wide: bool = True  # false holds a warming to one thread
    idly: bool = False  # it runs on the idle replica
    rows: dict[Job, Waiting] = field(default_factory=dict)  # those that the engine still holds
    step: int = -1  # none until the prefill is over
    kept: float = 0  # bytes of logits of the rows that have left

    @property
    def warming(self) -> bool:
        return self.wish is not None and self.wish.asker is None


class Start(NamedTuple):
    call: Call


class Recall(NamedTuple):
    job: Job


class Fail(NamedTuple):
    job: Job
    cause: Exception


class Answer(NamedTuple):
    """Tell the caller of `prefill` whether its prefix is cached, or why the engine failed."""

    asker: Any
    outcome: bool | Exception


class Reload(NamedTuple):
    """Unload and load the model, which is the only way to drop cached prefixes."""


class Trim(NamedTuple):
    """Give freed memory back to the system."""


Command = Start | Recall | Fail | Answer | Reload | Trim
