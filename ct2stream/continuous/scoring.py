"""Plans a scored sequence's part of a step. Pure.

The sequence's tokens are the trunk: the prompt, plus any tokens that all continuations start with.
Once the trunk is computed, the rest of each continuation is a branch, with a fork of its pages.
"""

from itertools import islice
from typing import NamedTuple

from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.core.sequence import Sequence
from ct2stream.sampling.distribution import Scores
from ct2stream.scoring.scorer import Scorer

_FORK = 8  # a branch counts as at least this many tokens, which limits the page copies in a step
_MOST_BRANCHES = 32  # in a step


class Stretch(NamedTuple):
    """Consecutive tokens of the trunk, or of one continuation's `branch`."""

    sequence: Sequence
    scorer: Scorer
    table: PageTable
    ids: list[int]
    outputs: int  # logits are needed for this many of the last ids
    branch: int | None

    def record(self, logits: Scores) -> None:
        scorer, end = self.scorer, self.table.length + len(self.ids)
        for offset, row in enumerate(logits, end + 1 - self.outputs - scorer.start):
            scorer.record(
                list(scorer.pending) if self.branch is None else [self.branch], offset, row
            )


def branch_tokens(sequence: Sequence, scorer: Scorer) -> int:
    """Return the most tokens of a step's budget that the sequence's branches could use."""
    shared = len(sequence.tokens) - scorer.start
    branches = islice(scorer.pending.values(), _MOST_BRANCHES)
    return sum(max(_FORK, len(ids) - 1 - shared) for ids in branches)


def plan(sequence: Sequence, trunk: PageTable, pool: PagePool, end: int) -> list[Stretch]:
    """Return what to compute. Any excess of `end` over the trunk is the branches' budget."""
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
