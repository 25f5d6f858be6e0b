"""A call that scores one sequence's continuations, by forcing its rows to generate them.

CTranslate2's own `score_batch` would compute the prompt again for each continuation, hold all of a
text's logits at once, and not report a token's rank.
"""

from typing import Any

from ct2stream.backend.backend import Arguments
from ct2stream.batched.call import Call
from ct2stream.batched.grouping import LOGITS_BYTES, Row, cache_bytes, logits_bytes, prefill_bytes
from ct2stream.config import ModelConfig
from ct2stream.core.runner import failure
from ct2stream.core.sequence import Sequence
from ct2stream.options import Sampling
from ct2stream.scoring.scorer import Scorer


def needs_own_call(sequence: Sequence) -> bool:
    """False for single tokens, like most labels, which an ordinary row's first step can score."""
    return sequence.scorer is not None and sequence.scorer.longest > 1


def make_scoring_row(
    sequence: Sequence, scorer: Scorer, config: ModelConfig, memory: float, most: int
) -> Row:
    """Plan a call for up to `most` unfinished continuations, all scored up to the same token."""
    first, ids = next(iter(scorer.pending.items()))
    done = ids[: len(scorer.scored[first])]
    length = scorer.start + len(done)
    room = LOGITS_BYTES // logits_bytes(config)  # how many tokens' logits a call may hold

    # Continuations that differ only in their last token need the same logits, so they share a row.
    paths: dict[tuple[int, ...], list[int]] = {}
    steps = size = 0
    for index, ids in scorer.pending.items():
        if len(scorer.scored[index]) != len(done) or ids[: len(done)] != done:
            continue
        # An encoder-decoder would have to repeat every step after a restart, so it never restarts.
        end = min(len(ids), len(done) + room) if config.kind == "decoder" else len(ids)
        if (path := tuple(ids[len(done) : end - 1])) not in paths:
            count = len(path) + 1
            cost = cache_bytes(config, length + count) + count * logits_bytes(config)
            if paths and (len(paths) == most or steps + count > room or size + cost > memory / 2):
                continue
            steps, size = steps + count, size + cost
        paths.setdefault(path, []).append(index)
    readings = 1 if config.kind == "decoder" else len(paths)
    size += readings * prefill_bytes(config, length)
    return Row(sequence, None, sequence, length, steps, size, resumable=True, paths=paths)


class ScoringCall(Call):
    """It has a single `Row`, which becomes one CTranslate2 row for each of its `paths`."""

    def run(self) -> None:
        super().run()
        (row,) = self.rows
        row.sequence.reached = row.length
        if not self._scorer.pending:
            row.sequence.request.finish("stop")
        if self._step >= 0:  # a call that made no progress is failed, not retried for ever
            self._on_leave(self, row)

    def _describe(self, cache_static: bool) -> Arguments:
        (row,) = self.rows
        sequence, is_decoder = row.sequence, self._backend.is_decoder
        assert sequence.scorer is not None
        self._scorer, self._paths = sequence.scorer, list(row.paths.items())
        self._done = row.length - self._scorer.start  # tokens already scored in each continuation
        prompt, first = sequence.tokens[: self._scorer.start], self._paths[0][1][0]
        before = sequence.hidden + self._scorer.continuations[first][: self._done]
        if is_decoder:
            prompt, before = prompt + before, []
        self._before = before  # each of these takes a step too, but is not scored
        replies = [[*before, *path] for path, _ in self._paths]
        return Arguments(
            [prompt] * len(replies),
            replies,
            static=len(prompt) - 1 if is_decoder else 0,
            cache_static=False,
            sampling=Sampling(),
            max_tokens=max(map(len, replies)) + 1,
            logits=True,
            device=self.device,
            streams_all=True,
        )

    def _on_step(self, step: Any) -> bool:
        sequence, (path, indexes) = self.rows[0].sequence, self._paths[step.batch_id]
        if self._step < 0 and self._before and step.token_id != self._before[0]:
            del self._before[0]  # a model with no start token does not stream this one
        offset = step.step - len(self._before)
        try:
            self._enter(step)
            self._check_tokenizer(step)
            logits = next(self._logits)
            if offset >= 0:
                self._scorer.record(indexes, self._done + offset, logits)
        except BaseException as error:
            sequence.request.fail(failure(error))
        leaves = offset >= len(path) or sequence.done or self.preempted
        if leaves:
            self._let_go()
        return leaves
