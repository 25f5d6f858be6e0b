"""Runs the scheduler's steps. Each is one `generate_batch`, whose callback feeds the queues."""

import math
import time
from contextlib import ExitStack
from typing import Any

from ct2stream.backend.opening import Engines
from ct2stream.backend.stepper import Span, Stepper
from ct2stream.config import AttentionLayer, ModelConfig
from ct2stream.continuous import scoring
from ct2stream.continuous.draft_model import DraftModel
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.continuous.scheduler import Scheduler, Segment
from ct2stream.core.bounds import Bounds
from ct2stream.core.cores import shared_cores
from ct2stream.core.runner import Runner, failure
from ct2stream.core.sequence import Sequence
from ct2stream.draft.budget import Budget
from ct2stream.errors import Error
from ct2stream.sampling.distribution import Scores
from ct2stream.sampling.logits_processor import Choice


class ContinuousRunner(Runner):
    def __init__(
        self,
        engines: Engines,
        config: ModelConfig,
        bounds: Bounds,
        layers: list[AttentionLayer],
        draft_model: DraftModel | None,
    ) -> None:
        super().__init__(engines, config, bounds)
        self._stepper = Stepper(engines, layers, config.tokens[0])
        self.pool = PagePool(self._stepper.layout)
        self.scheduler = Scheduler(self.waiting, self.pool, bounds.max_batch_size, self.totals)
        self._cores, self.draft_model = shared_cores(), draft_model

    def cached(self) -> tuple[int, int]:
        drafts = self.draft_model.pool.idle_bytes if self.draft_model else 0
        return len(self.pool.idle), self.pool.idle_bytes + drafts

    def stop(self) -> None:
        super().stop()
        self._remove_ended()
        self._set_memory(0, 0)
        if self.draft_model:
            self.draft_model.engines.close()

    def _set_memory(self, running: float, cached: float) -> None:
        """Split both limits with the draft model, in proportion to the size of a token in each."""
        share = 1.0
        if self.draft_model:
            own, other = self.pool.token_bytes, self.draft_model.pool.token_bytes
            share = own / (own + other)
            self.draft_model.memory = running * (1 - share)
            self.draft_model.pool.resize(cached * (1 - share))
        self.scheduler.memory = running * share
        self.pool.resize(cached * share)

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.prefill and not self.pool.fits(len(sequence.tokens)):
                sequence.request.cancel()
        super()._add(sequences)

    def _advance(self) -> float:
        self._remove_ended()
        if not (segments := self.scheduler.schedule(time.monotonic())):
            return math.inf
        for sequence, end, *_ in segments:
            self._begin(sequence, self.scheduler.running[sequence].length, end)
        self._add_drafts(segments)
        self._run(segments)
        return 0

    def _add_drafts(self, segments: list[Segment]) -> None:
        running = self.scheduler.running
        budget = Budget(sum(segment.end - running[segment.sequence].length for segment in segments))
        if self.draft_model:
            self.draft_model.draft(list(filter(_is_for_draft_model, segments)), budget)
        for sequence, _, _, most, draft in segments:
            if most and not draft and sequence.drafter:
                draft += sequence.drafter.look_up(most, budget)

    def _remove_ended(self) -> None:
        for sequence in [sequence for sequence in self.scheduler.running if sequence.done]:
            self.scheduler.remove(sequence)
            self._forget(sequence)
        if self.draft_model:
            self.draft_model.keep_only(self.scheduler.running)

    def _run(self, segments: list[Segment]) -> None:
        step, running = _Step(segments), self.scheduler.running
        try:
            spans = [self._span(s, running[s.sequence]) for s in segments if not s.sequence.scorer]
            for sequence, end, *_ in segments:
                if sequence.scorer:
                    stretches = scoring.plan(sequence, running[sequence], self.pool, end)
                    step.stretches += stretches
                    for _, _, table, ids, outputs, _ in stretches:
                        spans.append(self.pool.span(table, table.length, ids, outputs))
            step.turn.enter_context(self._cores.turn(self.engines.cores))
            self.totals.add(engine_calls=1)
            threads = self._cores.begin_step(self.engines.cores)
            self._stepper.run(spans, threads, step.scored, step.choose, step.on_step)
        except Exception as error:
            step.turn.close()
            if (len(segments) > 1 or segments[0].draft) and not step.has_logits:
                for segment in segments:  # retry each alone, so that only the one at fault fails
                    self._run([segment._replace(draft=[])])
            else:
                for sequence, *_ in segments:
                    sequence.request.fail(failure(error))
        else:
            for stretch in step.stretches:
                self._settle_stretch(stretch)
            for segment in segments:
                if not segment.sequence.scorer:
                    self._settle(segment, step.accepted[segment.sequence])

    def _span(self, segment: Segment, table: PageTable) -> Span:
        sequence, end, chooses, _, draft = segment
        outputs = 1 + len(draft) if chooses else 0
        ids = sequence.tokens[table.length : end] + draft
        return self.pool.span(table, table.length, ids, outputs)

    def _settle_stretch(self, stretch: scoring.Stretch) -> None:
        """Record a computed stretch. Branches are not cached, as they would evict better pages."""
        sequence, scorer, table, ids, _, branch = stretch
        if branch is None:
            self.scheduler.advance(sequence, table.length + len(ids))
        elif branch in scorer.pending:
            self.pool.move(table, table.length + len(ids))
        else:
            self.pool.release(self.scheduler.running[sequence].forks.pop(branch))
        if not scorer.pending:
            sequence.request.finish("stop")

    def _settle(self, segment: Segment, accepted: int) -> None:
        sequence, request, end = segment.sequence, segment.sequence.request, segment.end + accepted
        if sequence.prefill and end == len(sequence.tokens):
            request.cached_tokens = end
            request.finish("stop")
        elif segment.chooses and not sequence.done and sequence.rules.constrained:
            try:
                sequence.force()
            except Exception as error:
                request.fail(failure(error))
        self.scheduler.advance(sequence, end)
        request.announce()


def _is_for_draft_model(segment: Segment) -> bool:
    """Prompt lookup is free, so the draft model is used only where it is likelier to be right."""
    drafter = segment.sequence.drafter
    return drafter.acceptance > drafter.lookup_chance if drafter else segment.sequence.prefill


class _Step:
    """The callbacks that CTranslate2's worker runs in a step. Each row is one token's logits."""

    def __init__(self, segments: list[Segment]) -> None:
        # For each row: its sequence, and the drafted token that the row checks, if any.
        self._rows = [
            (segment.sequence, guess)
            for segment in segments
            if segment.chooses
            for guess in [*segment.draft, None]
        ]
        self.scored = any(sequence.request.settings.logprobs for sequence, _ in self._rows)
        self.choices: list[Choice | Error | None] = []  # None where the row is discarded
        self._undelivered = zip(self._rows, self.choices, strict=False)
        self.accepted = dict.fromkeys((segment.sequence for segment in segments), 0)  # drafted
        self.stretches: list[scoring.Stretch] = []  # their rows come after those of the replies
        self.has_logits = False
        self.turn = ExitStack()  # holds this step's turn at the cores until the logits are ready

    def choose(self, logits: Scores) -> list[tuple[int, float]]:
        """Choose each row's token. After a wrong draft token, discard the rest of that draft."""
        self.turn.close()
        self.has_logits = True
        stopped: set[Sequence] = set()
        for (sequence, guess), row in zip(self._rows, logits, strict=False):
            choice = None if sequence in stopped or sequence.done else self._choose(sequence, row)
            if not isinstance(choice, Choice) or choice.token != guess or choice.last:
                stopped.add(sequence)
            self.choices.append(choice)
            sequence.request.drafts_rejected += guess is not None
        rest = logits[len(self._rows) :]
        for stretch in self.stretches:
            try:
                stretch.record(rest[: stretch.outputs])
            except Error as error:
                stretch.sequence.request.fail(failure(error))
            rest = rest[stretch.outputs :]
        return [
            (choice.token, choice.logprob or 0.0) if isinstance(choice, Choice) else (0, 0.0)
            for choice in self.choices
        ]

    def _choose(self, sequence: Sequence, logits: Scores) -> Choice | Error:
        """Return an error instead of raising it, since an earlier row may yet end the reply."""
        request, rules = sequence.request, sequence.rules
        banned = request.end_ids if rules.count < request.min_tokens else ()
        try:
            return rules.accept_forced() or rules.draw(logits, banned, self.scored)
        except BaseException as error:
            return failure(error)

    def on_step(self, result: Any) -> bool:
        """Send a `GenerationStepResult` to its request's queue, and end its row.

        Results arrive in the order of the logits. `batch_id` is of no use, as CTranslate2 sorts the
        rows.
        """
        if row := next(self._undelivered, None):
            (sequence, guess), choice = row
            request = sequence.request
            if choice is None or sequence.done:
                return True
            if isinstance(choice, Error):
                request.fail(choice)
            else:
                if choice.token == guess:
                    self.accepted[sequence] += 1
                    request.drafts_accepted += 1
                    request.drafts_rejected -= 1
                try:
                    sequence.commit(choice, None if choice.forced else result)
                except BaseException as error:  # if it escaped, it would fail every row
                    request.fail(failure(error))
        return True
