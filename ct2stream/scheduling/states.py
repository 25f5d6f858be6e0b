"""The states of a request and of a prefix cache entry, with every change that is allowed."""

import enum
from typing import Literal


class JobState(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    RECALLED = enum.auto()  # still in its call, which it is to leave at its next token
    ISOLATED = enum.auto()  # waiting to run alone, because a call that it shared has failed
    ENDED = enum.auto()


JobEvent = Literal["start", "recall", "leave", "fail", "end"]

JOB_CHANGES: dict[JobState, dict[JobEvent, JobState]] = {
    JobState.WAITING: {"start": JobState.RUNNING, "end": JobState.ENDED},
    JobState.ISOLATED: {"start": JobState.RUNNING, "end": JobState.ENDED},
    JobState.RUNNING: {
        "recall": JobState.RECALLED,
        "leave": JobState.WAITING,
        "fail": JobState.ISOLATED,
        "end": JobState.ENDED,
    },
    JobState.RECALLED: {
        "leave": JobState.WAITING,
        "fail": JobState.ISOLATED,
        "end": JobState.ENDED,
    },
    # A request can end while the engine still holds its row.
    JobState.ENDED: {"leave": JobState.ENDED, "fail": JobState.ENDED, "end": JobState.ENDED},
}


class EntryState(enum.Enum):
    PROMISED = enum.auto()  # has room, and the next call that uses it will build it
    BUILDING = enum.auto()  # requests that can use it wait for it
    WARMING = enum.auto()  # being built on idle cores, so nobody waits for it
    BUILT = enum.auto()
    FAILED = enum.auto()  # never used, but the engine may hold it, so it keeps its room


EntryEvent = Literal["build", "warm", "built", "fail", "skip"]

# An entry can have two builds at once: on two GPUs, or when `prefill` overtakes its warming.
ENTRY_CHANGES: dict[EntryState, dict[EntryEvent, EntryState]] = {
    EntryState.PROMISED: {"build": EntryState.BUILDING, "warm": EntryState.WARMING},
    EntryState.BUILDING: {
        "built": EntryState.BUILT,
        "fail": EntryState.FAILED,
        "skip": EntryState.PROMISED,
    },
    EntryState.WARMING: {
        "build": EntryState.BUILDING,
        "built": EntryState.BUILT,
        "fail": EntryState.FAILED,
    },
    EntryState.BUILT: dict.fromkeys(("build", "built", "fail", "skip"), EntryState.BUILT),
    EntryState.FAILED: {
        "build": EntryState.BUILDING,
        "built": EntryState.BUILT,
        "fail": EntryState.FAILED,
    },
}


class Phase(enum.Enum):
    """What the model as a whole is doing."""

    SERVING = enum.auto()
    DRAINING = enum.auto()  # rows are leaving, so that the prefix cache can be emptied
    RELOADING = enum.auto()
    BROKEN = enum.auto()  # the reload failed, and will be tried again
