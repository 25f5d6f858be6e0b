"""A scored sequence's part in a step. Pure.

Its tokens are the trunk: the prompt, and whatever all its continuations start with. Once that is
read, the rest of each continuation is a branch, with a fork of the trunk's pages.
"""

from itertools import islice
from typing import NamedTuple

from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.core.sequence import Sequence
from ct2stream.sampling.distribution import Scores
from ct2stream.scoring.scorer import Scorer

_FORK = 8  # tokens that a branch counts as at least, which bounds the pages that a step copies
_MOST_BRANCHES = 32  # in a step


class Stretch(NamedTuple):
    """Consecutive tokens of the trunk, or of one continuation's `branch`."""

    sequence: Sequence
    scorer: Scorer
    table: PageTable
    ids: list[int]
    outputs: int  # how many of the last of them need logits
    branch: int | None

    def record(self, logits: Scores) -> None:
        scorer, end = self.scorer, self.table.length + len(self.ids)
        for offset, row in enumerate(logits, end + 1 - self.outputs - scorer.start):
            scorer.record(
                list(scorer.pending) if self.branch is None else [self.branch], offset, row
            )


def branch_tokens(sequence: Sequence, scorer: Scorer) -> int:
    """The most that its branches could take of a step."""
    shared = len(sequence.tokens) - scorer.start
    branches = islice(scorer.pending.values(), _MOST_BRANCHES)
    return sum(max(_FORK, len(ids) - 1 - shared) for ids in branches)


def plan(sequence: Sequence, trunk: PageTable, pool: PagePool, end: int) -> list[Stretch]:
    """What to compute. An `end` past the trunk's is so many tokens of branches."""
    scorer = sequence.scorer
    assert scorer is not None
    if trunk.length < len(sequence.tokens):
        outputs = max(0, end - max(trunk.length, sequence.known - 1))
        return [
            Stretch(sequence, scorer, trunk, sequence.tokens[trunk.length : end], outputs, None)
        ]
    stretches, left = [], end - trunk.length
    for index, continuation in scorer.pending.items():
        if left <= 0:
            break
        fork = pool.fork(trunk, index)
        offset = fork.length - scorer.start
        ids = continuation[offset : min(offset + max(_FORK, left), len(continuation) - 1)]
        stretches.append(Stretch(sequence, scorer, fork, ids, len(ids), index))
        left -= max(_FORK, len(ids))
    return stretches
