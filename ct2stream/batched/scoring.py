"""A call that scores one sequence's continuations, by making its rows write them.

CTranslate2's own `score_batch` would read the prompt again for each, hold all of a text's logits at
once, and not say how a token ranks.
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
    """Single tokens, as most labels are, need only the logits of an ordinary row's first step."""
    return sequence.scorer is not None and sequence.scorer.longest > 1


def make_scoring_row(
    sequence: Sequence, scorer: Scorer, config: ModelConfig, memory: float, most: int
) -> Row:
    """For up to `most` of its unfinished continuations, which have been scored equally far."""
    first, ids = next(iter(scorer.pending.items()))
    done = ids[: len(scorer.scored[first])]
    length = scorer.start + len(done)
    room = LOGITS_BYTES // logits_bytes(config)  # for so many tokens' logits

    # Those that differ only in their last tokens need the same logits, and so share a row.
    paths: dict[tuple[int, ...], list[int]] = {}
    steps = size = 0
    for index, ids in scorer.pending.items():
        if len(scorer.scored[index]) != len(done) or ids[: len(done)] != done:
            continue
        # An encoder-decoder is fed its reply a token at a time, so it gains nothing by a restart.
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
    """Its one `Row` stands for a row of CTranslate2's for each of its `paths`."""

    def run(self) -> None:
        super().run()
        (row,) = self.rows
        row.sequence.reached = row.length
        if not self._scorer.pending:
            row.sequence.request.finish("stop")
        if self._step >= 0:  # or else the runner fails it, and does not try for ever
            self._on_leave(self, row)

    def _describe(self, cache_static: bool) -> Arguments:
        (row,) = self.rows
        sequence, is_decoder = row.sequence, self._backend.is_decoder
        assert sequence.scorer is not None
        self._scorer, self._paths = sequence.scorer, list(row.paths.items())
        self._done = row.length - self._scorer.start  # tokens of each continuation
        prompt, first = sequence.tokens[: self._scorer.start], self._paths[0][1][0]
        before = sequence.hidden + self._scorer.continuations[first][: self._done]
        if is_decoder:
            prompt, before = prompt + before, []
        self._before = before  # each of these has a step too, which is not scored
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
            del self._before[0]  # a model with no start token has taken it as its start, unseen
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
