"""Running the scheduler's steps. Each is one `generate_batch`, whose callback feeds the queues."""

import math
import time
from contextlib import ExitStack
from typing import Any

from ct2stream.backend.opening import Engines
from ct2stream.backend.stepper import Span, Stepper
from ct2stream.config import ModelConfig, PageLayout
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.continuous.scheduler import Scheduler, Segment
from ct2stream.core.bounds import Bounds
from ct2stream.core.cores import shared_cores
from ct2stream.core.runner import Runner, failure
from ct2stream.core.sequence import Sequence
from ct2stream.sampling.distribution import Scores
from ct2stream.sampling.logits_processor import Choice

_UNUSED = Choice(0)  # for a row whose token is not wanted


class ContinuousRunner(Runner):
    def __init__(
        self, engines: Engines, config: ModelConfig, bounds: Bounds, layout: PageLayout
    ) -> None:
        super().__init__(engines, config, bounds)
        self.pool = PagePool(layout)
        self.scheduler = Scheduler(self.waiting, self.pool, bounds.max_batch_size, self.totals)
        self._stepper = Stepper(engines, layout, config.tokens[0])
        self._cores = shared_cores()

    def cached(self) -> tuple[int, int]:
        return len(self.pool.idle), self.pool.idle_bytes

    def stop(self) -> None:
        super().stop()
        self._remove_ended()
        self.pool.resize(0)

    def _set_memory(self, running: float, cached: float) -> None:
        self.scheduler.memory = running
        self.pool.resize(cached)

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
        self._run(segments)
        return 0

    def _remove_ended(self) -> None:
        for sequence in [sequence for sequence in self.scheduler.running if sequence.done]:
            self.scheduler.remove(sequence)
            self._forget(sequence)

    def _run(self, segments: list[Segment]) -> None:
        step = _Step(segments)
        try:
            spans = [
                self._span(segment, self.scheduler.running[segment.sequence])
                for segment in segments
            ]
            step.turn.enter_context(self._cores.turn(self.engines.cores))
            self.totals.add(engine_calls=1)
            threads = self._cores.begin_step(self.engines.cores)
            self._stepper.run(spans, threads, step.scored, step.choose, step.on_step)
        except Exception as error:
            step.turn.close()
            if len(segments) > 1 and not step.choices:
                for segment in segments:  # whose fault it is shows when each runs alone
                    self._run([segment])
            else:
                for sequence, *_ in segments:
                    sequence.request.fail(failure(error))
        else:
            for segment in segments:
                self._settle(segment, step.accepted[segment.sequence])

    def _span(self, segment: Segment, table: PageTable) -> Span:
        sequence, end, outputs, draft = segment
        self.pool.extend(table, end + len(draft))
        ids = sequence.tokens[table.length : end] + draft
        return Span(table.length, ids, outputs, table.addresses(end + len(draft)))

    def _settle(self, segment: Segment, accepted: int) -> None:
        sequence, request, end = segment.sequence, segment.sequence.request, segment.end + accepted
        if sequence.prefill and end == len(sequence.tokens):
            request.cached_tokens = end
            request.finish("stop")
        elif segment.outputs and not sequence.done and sequence.rules.constrained:
            try:
                sequence.force()
            except Exception as error:
                request.fail(failure(error))
        self.scheduler.advance(sequence, end)
        request.announce()


class _Step:
    """What CTranslate2's worker does in a step. The call has a row for each token's logits."""

    def __init__(self, segments: list[Segment]) -> None:
        # Each row's sequence, and the token that its draft guesses it will choose.
        self._rows = [
            (segment.sequence, guess)
            for segment in segments
            if segment.outputs
            for guess in [*segment.draft, None]
        ]
        self.scored = any(sequence.request.settings.logprobs for sequence, _ in self._rows)
        self.choices: list[Choice] = []
        self._undelivered = zip(self._rows, self.choices, strict=False)
        self.accepted = dict.fromkeys((segment.sequence for segment in segments), 0)  # of drafts
        self.turn = ExitStack()  # at the cores

    def choose(self, logits: Scores) -> list[tuple[int, float]]:
        """A row counts only if its sequence has chosen the very tokens that were drafted so far."""
        self.turn.close()
        stopped: set[Sequence] = set()
        for (sequence, guess), row in zip(self._rows, logits, strict=False):
            choice = _UNUSED
            if sequence not in stopped and not sequence.done:
                choice = self._draw(sequence, row)
            if choice is _UNUSED or choice.token != guess or choice.last:
                stopped.add(sequence)
            self.choices.append(choice)
            sequence.request.drafts_rejected += guess is not None
        return [(choice.token, choice.logprob or 0.0) for choice in self.choices]

    def _draw(self, sequence: Sequence, logits: Scores) -> Choice:
        request = sequence.request
        early = sequence.rules.count < request.min_tokens
        try:
            return sequence.rules.draw(logits, request.end_ids if early else (), self.scored)
        except BaseException as error:
            request.fail(failure(error))
            return _UNUSED

    def on_step(self, result: Any) -> bool:
        """Send a `GenerationStepResult` to its request's queue, and end its row.

        Results come in the order of the logits. Their `batch_id`s are shuffled by a sort.
        """
        if row := next(self._undelivered, None):
            (sequence, guess), choice = row
            request = sequence.request
            if choice is not _UNUSED and not sequence.done:
                if choice.token == guess:
                    self.accepted[sequence] += 1
                    request.drafts_accepted += 1
                    request.drafts_rejected -= 1
                try:
                    sequence.commit(choice, result)
                except BaseException as error:  # one that escaped would fail every row
                    request.fail(failure(error))
        return True
