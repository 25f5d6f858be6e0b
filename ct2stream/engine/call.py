"""One engine call: its callback routes each step to the row of its `batch_id`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ct2stream.backend.backend import Backend, Order
from ct2stream.decoding.sampling import Scores
from ct2stream.engine.cores import Claim, Cores
from ct2stream.engine.pacer import Pacer
from ct2stream.engine.row import Row
from ct2stream.engine.speculator import Speculator
from ct2stream.errors import Error, GenerationError
from ct2stream.scheduling.costs import CostModel, Work
from ct2stream.scheduling.jobs import Call, Job, Leg
from ct2stream.scheduling.tokens import unpack


@dataclass(frozen=True, slots=True)
class Shared:
    """What all calls of a model have in common."""

    backend: Backend
    cores: Cores
    cost_model: CostModel
    speculator: Speculator
    # Tells the scheduler the call's step, and the rows that have left with where each goes on.
    progress: Callable[[Call, int, dict[Job, Leg | None]], None]
    observe: Callable[[Work, int, float], None]  # and how long some work took on so many threads


class Building:
    """A call that only builds an entry of the prefix cache."""

    def __init__(self, call: Call, shared: Shared) -> None:
        self._call, self._shared = call, shared
        self._claim = Claim(background=True)
        if not call.idly:
            shared.cores.join(self._claim)

    def run(self) -> None:
        call, shared = self._call, self._shared
        ids = unpack(call.entry.tokens) if call.entry else []
        threads = shared.cores.width if call.idly else shared.cores.threads(self._claim)
        order = Order([ids[-1:]], ids, device=call.device, idly=call.idly)
        shared.backend.generate(order, self._on_step, threads if call.wide else 1, lambda: False)

    def _on_step(self, _: Any) -> bool:
        self._shared.progress(self._call, 0, {})
        return True

    def end(self) -> None:
        self._shared.cores.leave(self._claim)


class Serving:
    """A call that serves a leg of each of its rows."""

    def __init__(self, call: Call, shared: Shared) -> None:
        self._call, self._shared = call, shared
        self._facts = shared.backend.facts
        self._jobs: list[Job] = [waiting.request for waiting in call.group.rows]
        self._rows: list[Row] = [job.request for job in self._jobs]
        self._replays = [row.replayed for row in self._rows]
        self._live = len(self._rows)
        self._pacer = Pacer(
            call, shared.backend, shared.cores, shared.cost_model.costs, self._observe
        )
        # A reader that is woken between two rows takes the GIL from the engine, so all are woken
        # after a step's last row.
        self._streaming: set[int] = set()  # the rows past their prompts, and not yet gone
        self._awaited: set[int] = set()  # those of them still to come in this step
        self._unannounced: list[Row] = []
        self._gone: dict[Job, Leg | None] = {}
        self._has_news = False
        self._step = -1
        self._storage: Any = None  # this step's logits
        self._logits: Any = None
        self._place = 0

    def run(self) -> None:
        """Run to the end, on a thread of its own."""
        self._pacer.begin()
        self._shared.backend.generate(
            self._order(),
            self._on_step,
            self._pacer.threads,
            unwanted=lambda: all(row.request.done for row in self._rows),
        )

    def end(self) -> None:
        self._announce()
        self._storage = self._logits = None
        self._pacer.end()

    def _order(self) -> Order:
        rows, group = self._rows, self._call.group
        first, cached = rows[0], group.prefix.length
        least = max(row.least and row.least + len(row.replayed) for row in rows)
        most = max(w.steps + len(row.replayed) for w, row in zip(group.rows, rows, strict=True))
        end_ids = frozenset() if first.request.settings.ignore_eos else self._facts.end_ids
        return Order(
            [row.ids[cached:] for row in rows],
            prefix=first.ids[:cached],
            forced=[row.forced for row in rows],
            sampling=first.sampling,
            seed=first.seed,
            least=min(least, most),
            most=most,
            end_ids=first.request.terms.end_ids if least else end_ids,
            suppressed=first.suppressed,
            scores=not first.needs_logits and any(row.request.settings.logprobs for row in rows),
            logits=first.needs_logits,
            device=self._call.device,
        )

    def _on_step(self, step: Any) -> bool:
        index = step.batch_id
        row = self._rows[index]
        try:
            if step.step != self._step:
                self._begin_step(step)
            self._place += 1
            leaves = not self._deliver(row, step) or step.is_last
            leg = row.leg() if leaves and not row.request.done else None
        except BaseException as error:  # one that escaped would fail every row
            row.request.fail(_as_error(error))
            leaves, leg = True, None
        if leaves:
            self._live -= 1
            self._gone[self._jobs[index]] = leg
        (self._streaming.discard if leaves else self._streaming.add)(index)
        self._awaited.discard(index)
        self._unannounced.append(row)
        if not self._live:
            self._pacer.end()  # now, so that a row's next leg starts with these cores
        if not self._awaited:
            self._announce()
        return leaves

    def _begin_step(self, step: Any) -> None:
        self._announce()  # in case the engine has passed over a row
        self._awaited = self._streaming.copy()
        before, self._step = self._step, step.step
        if self._rows[0].needs_logits:
            # Only a step's first callback has them. They are in the order of the callbacks, after
            # those of the rows that are still being fed their prompts.
            self._storage = step.logits
            self._logits = self._shared.backend.array(self._storage)
            group = self._call.group.rows
            fed = sum(row.length - group[0].length > step.step for row in group)
            self._place = 0 if self._facts.encoder_decoder else fed
        self._pacer.between_steps(before, step.step, self._live)

    def _observe(self, work: Work, threads: int, seconds: float) -> None:
        self._shared.observe(work, threads, seconds)
        self._has_news = True

    def _announce(self) -> None:
        rows, self._unannounced = self._unannounced, []
        for row in rows:
            row.request.announce()
        if self._gone or self._has_news:
            self._shared.progress(self._call, self._step, self._gone)
            self._gone, self._has_news = {}, False

    def _deliver(self, row: Row, step: Any) -> bool:
        """Say whether the row stays."""
        request, token_id = row.request, step.token_id
        if request.done:
            return False
        if replay := self._replays[step.batch_id]:
            # A model with no start token takes the first of these as its start, unseen.
            if token_id in replay and not step.is_last:
                del replay[: replay.index(token_id) + 1]
                return True
            replay.clear()
        if not request.channel.token_ids:
            self._check_tokenizer(step)
        logits: Scores | None = None if self._logits is None else self._logits[self._place - 1]
        stays = row.take(step, logits)
        if stays and row.drafter is not None:
            row.drafter.push(token_id)
            if self._live == 1:
                request.announce()  # a check takes a while
                started = time.perf_counter()
                stays = not self._shared.speculator.skip_ahead(row, self._pacer.threads)
                self._pacer.discount(time.perf_counter() - started)
        return stays and not row.recalled

    def _check_tokenizer(self, step: Any) -> None:
        token_id, tokens = step.token_id, self._facts.tokens
        if token_id < len(tokens) and step.token != tokens[token_id]:
            raise GenerationError(
                f"The tokenizer is not this model's: id {token_id} is {tokens[token_id]!r} in "
                f"one and {step.token!r} in the other. Pass the model's own tokenizer."
            )


def _as_error(error: BaseException) -> Error:
    if isinstance(error, Error):
        return error.with_traceback(None)  # its frames hold the engine's step
    failure = GenerationError(f"A token could not be handled: {error!r}")
    failure.__cause__ = error
    return failure
