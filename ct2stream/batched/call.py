"""One call of `generate_batch`. Its callback routes each step to a request by `batch_id`."""

from collections.abc import Callable
from typing import Any

from ct2stream.backend.backend import Arguments, Backend
from ct2stream.batched.grouping import Row
from ct2stream.core.cores import shared_cores
from ct2stream.core.runner import failure
from ct2stream.core.sequence import Sequence
from ct2stream.errors import GenerationError


class Call:
    """It is created on the runner's thread, and runs on another.

    `on_start` is called at its first token, and `on_leave` for each row that CTranslate2 lets go
    of.
    """

    def __init__(
        self,
        rows: list[Row],
        device: int,
        backend: Backend,
        cache_static: bool,
        on_start: Callable[["Call"], None],
        on_leave: Callable[["Call", Row], None],
    ) -> None:
        # When a row ends, a Translator moves the KV caches of later rows, so short rows go last.
        self.rows, self.device = rows if backend.is_decoder else rows[::-1], device
        self.live = set(rows)  # the rows that the runner has not yet seen leave
        self.preempted = False  # if set, each row leaves at its next token
        self._backend, self._on_start, self._on_leave = backend, on_start, on_leave
        self._arguments = self._describe(cache_static)
        self._step, self._threads = -1, 0
        self._remaining = len(self._arguments.prompts)
        self._storage: Any = None  # this step's logits
        self._logits: Any = None

    @property
    def bytes(self) -> int:
        """The memory reserved. A row's logits are kept until the call ends, even if it has left."""
        return sum(row.bytes for row in (self.rows if self._arguments.logits else self.live))

    def run(self) -> None:
        try:
            self._backend.generate(self._arguments, self._on_step, self._is_unwanted)
        finally:
            self._storage = self._logits = None

    def _is_unwanted(self) -> bool:
        return all(row.sequence.done for row in self.rows)

    def _describe(self, cache_static: bool) -> Arguments:
        raise NotImplementedError

    def _on_step(self, step: Any) -> bool:
        """Handle one row's token, and return whether the row leaves the call."""
        raise NotImplementedError

    def _enter(self, step: Any) -> None:
        """At the first callback of each step, fetch the logits and adjust the thread count."""
        if step.step == self._step:
            return
        if self._step < 0:
            self._on_start(self)
        self._step = step.step
        if self._arguments.logits:  # only a step's first callback has them
            self._storage = step.logits
            # Skip the rows that are still in their prompts. The rest are in callback order.
            self._logits = iter(self._backend.array(self._storage)[self._being_fed() :])
        engines = self._backend.engines
        if engines.openmp:
            threads = shared_cores().begin_step(engines.cores)
            if threads != self._threads:
                engines.set_threads(threads)
                self._threads = threads

    def _being_fed(self) -> int:
        """Return how many rows are still being fed their prompts, and so get no callback."""
        if not self._backend.is_decoder:
            return 0
        return sum(row.length - self.rows[0].length > self._step for row in self.rows)

    def _check_tokenizer(self, step: Any) -> None:
        token_id, tokens = step.token_id, self._backend.config.tokens
        if token_id < len(tokens) and step.token != tokens[token_id]:
            raise GenerationError(
                f"The tokenizer is not this model's: id {token_id} is {tokens[token_id]!r} in "
                f"one and {step.token!r} in the other. Pass the model's own tokenizer."
            )

    def _let_go(self) -> None:
        """Count one of CTranslate2's rows as ended."""
        self._remaining -= 1
        if not self._remaining:  # reset the thread count, which the worker's next prefill will use
            self._backend.engines.rest()


class ReplyCall(Call):
    """A call that generates a reply for each row."""

    def _describe(self, cache_static: bool) -> Arguments:
        # A Translator streams the tokens that a reply is made to start with. A Generator does not.
        self._echoes = [[] if self._backend.is_decoder else _reply(r.sequence) for r in self.rows]
        sequences, echoes = [row.sequence for row in self.rows], list(map(len, self._echoes))
        first, static = sequences[0], self.rows[0].static
        settings, rules = first.request.settings, first.rules
        fewest = max(
            sequence.min_remaining and sequence.min_remaining + echo
            for sequence, echo in zip(sequences, echoes, strict=True)
        )
        most = max(row.steps + echo for row, echo in zip(self.rows, echoes, strict=True))
        end_ids = frozenset() if settings.ignore_eos else self._backend.config.end_ids
        return Arguments(
            [s.tokens[: s.request.prompt_tokens] for s in sequences],
            [_reply(s) + s.target_prefix[len(s.request.output.token_ids) :] for s in sequences],
            static=len(static.tokens) if static else 0,
            cache_static=cache_static,
            sampling=rules.sampling,
            seed=settings.seed,
            position=len(_reply(first)) - echoes[0],
            min_tokens=min(fewest, most),
            max_tokens=most,
            end_ids=first.request.end_ids if fewest else end_ids,
            suppressed=rules.suppressed,
            scores=not rules.needs_logits and any(s.request.settings.logprobs for s in sequences),
            logits=rules.needs_logits,
            device=self.device,
        )

    def _on_step(self, step: Any) -> bool:
        row = self.rows[step.batch_id]
        try:
            self._enter(step)
            logits = next(self._logits) if self._arguments.logits else None
            leaves = not self._deliver(row, step, logits) or step.is_last
        except BaseException as error:  # if it escaped, it would fail every row
            row.sequence.request.fail(failure(error))
            leaves = True
        row.sequence.request.announce()
        if leaves:
            self._on_leave(self, row)
            self._let_go()
        return leaves

    def _deliver(self, row: Row, step: Any, logits: Any) -> bool:
        """Commit the row's token, and return whether it stays. A replaced token means a restart."""
        sequence, token = row.sequence, step.token_id
        if sequence.done or sequence.prefill:
            return False
        if echo := self._echoes[step.batch_id]:
            # A Translator streams its forced tokens, except the first if it has no start token.
            if token in echo and not step.is_last:
                del echo[: echo.index(token) + 1]
                return True
            echo.clear()
        if not sequence.request.output.token_ids:
            self._check_tokenizer(step)
        sequence.reached = len(sequence.tokens)
        if sequence.scorer:  # its continuations are single tokens
            sequence.scorer.record(list(sequence.scorer.pending), 0, logits)
            sequence.request.finish("stop")
            return False
        if self._arguments.logits:
            choice = sequence.rules.correct(token, logits)
        else:
            choice = sequence.rules.accept(token)._replace(logprob=step.log_prob)
        kept = choice.token == token
        # A step with logits holds those of every row, so keep it only if `steps()` was called.
        shown = kept and (sequence.request.output.wants_steps or not self._arguments.logits)
        goes_on = sequence.commit(choice, step if shown else None)
        if goes_on and step.is_last:  # it has used up its reserved memory, and will restart
            sequence.rules.take_over_penalties()
        if goes_on and not kept:
            sequence.force()
        return goes_on and kept and not self.preempted


def _reply(sequence: Sequence) -> list[int]:
    return sequence.hidden + sequence.request.output.token_ids
