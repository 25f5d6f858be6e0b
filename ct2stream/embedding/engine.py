"""An encoder's scheduler: a queue of jobs, and a thread for each of CTranslate2's workers.

Calls are short and cannot be interrupted, so all scheduling happens between calls.
"""

import threading
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ct2stream.convert.head import Array, Head
from ct2stream.core.bounds import Bounds
from ct2stream.core.cores import shared_cores
from ct2stream.core.executor import Executor
from ct2stream.core.lifetime import Lifetime, overloaded
from ct2stream.core.runner import failure
from ct2stream.core.totals import Totals
from ct2stream.core.window import Window
from ct2stream.embedding.backend import EncoderBackend
from ct2stream.embedding.inputs import EncoderInput, EncoderInputs, Texts
from ct2stream.errors import ClosedError, Error
from ct2stream.results import Stats
from ct2stream.waiting import Outcome

_BULK_DELAY = 1.0  # seconds after a bulk job's call, during which other jobs go ahead of it
_LONG_DELAY = 0.1  # seconds after any long job's call, during which short jobs go first
_SHORT = 1024  # the most characters in a short job, which is about one call's worth
_PADDING = 16  # a row this many tokens longer or shorter than the first can always share its call


@dataclass(eq=False, slots=True)
class Job:
    """One request to embed or rerank."""

    texts: Texts
    head: Head
    result: Array
    window: Window
    long: bool  # it takes several calls
    unpooled: int  # the tokens at the start of each text that pooling skips
    due: float = 0  # the job with the earliest time gets the next call
    # The rows that are tokenized and have not run. Each window's rows are sorted by length.
    rows: deque[EncoderInput] = field(default_factory=deque)
    tokenized: int = 0
    finished: int = 0
    tokens: int = 0
    outcome: Outcome = field(default_factory=Outcome)


class EncoderEngine(Lifetime):
    def __init__(
        self, backend: EncoderBackend, inputs: EncoderInputs, head: Head, bounds: Bounds
    ) -> None:
        self.inputs, self.head, self._backend, self._bounds = inputs, head, backend, bounds
        self.description = backend.description
        self._jobs: dict[Job, None] = {}
        self._waiting: set[Job] = set()  # the jobs that have had no call yet
        self._long_due = self._rest_until = 0.0
        self._totals, self._stopping = Totals(), False
        # A caller's thread never takes this lock, because Ctrl-C could leave it held.
        self._changed = threading.Condition()
        self._quick, self._slow = Executor("ct2stream-prompts"), Executor("ct2stream-batches")
        self._workers = [
            threading.Thread(target=self._work, args=(i,), name="ct2stream-encoder", daemon=True)
            for i in range(backend.workers)
        ]
        for worker in self._workers:
            worker.start()
        super().__init__()

    def make_job(self, texts: Texts, head: Head, dimensions: int) -> Job:
        count = len(texts.items)
        sizes = (len(item) + len(texts.query or "") for item in texts.items)
        long = count > self._bounds.max_batch_size or (count > 1 and sum(sizes) > _SHORT)
        window = Window(self._bounds, self._tokenizer(long).post)
        window.count(None, count)  # no other job shares this window
        result = np.empty((count, dimensions), np.float32)
        unpooled = self.inputs.unpooled(texts.prompt)
        return Job(texts, head, result, window, long, unpooled, time.monotonic())

    def submit(self, job: Job) -> None:
        """Queue a job. The caller must `end` it afterwards, even if this raises."""
        self._jobs[job] = None  # added first, so that a close just after the check will end it
        self.check_open()
        if not job.texts.items:
            return self.end(job, job.result)
        self._waiting.add(job)
        if len(self._waiting) > self._bounds.max_queue:
            raise overloaded(self._bounds.max_queue)
        self._tokenizer(job.long).post(partial(self._tokenize, job))

    def _tokenizer(self, long: bool) -> Executor:
        return self._slow if long else self._quick

    def end(self, job: Job, outcome: Array | Error | None = None) -> None:
        """End a job. With no outcome it is cancelled, but its running calls still finish."""
        self._jobs.pop(job, None)
        self._waiting.discard(job)
        if not self._inherited:
            job.outcome.set(outcome)

    def stats(self) -> Stats:
        waiting = len(self._waiting)
        return self._totals.stats(waiting=waiting, running=max(0, len(self._jobs) - waiting))

    def _tokenize(self, job: Job) -> None:
        if job.outcome.done:
            return
        try:
            rows = self.inputs.rows(job.texts, job.tokenized, job.window.size)
        except BaseException as error:  # a Rust panic in the tokenizer is not an Exception
            return self.end(job, failure(error))
        job.window.enter([row.place for row in rows])
        with self._changed:
            job.rows += sorted(rows, key=lambda row: -len(row.ids))
            job.tokens += sum(len(row.ids) for row in rows)
            job.tokenized += len(rows)
            self._changed.notify_all()
        if job.tokenized < len(job.result):
            job.window.ask(partial(self._tokenize, job))

    def _work(self, worker: int) -> None:
        while self._call(worker):
            pass

    def _call(self, worker: int) -> bool:
        """Wait for rows and run one call. Return False if the encoder is closing."""
        with self._changed:
            while not self._stopping:
                rest, jobs = self._rest_until - time.monotonic(), self._jobs.copy()
                if ready := [job for job in jobs if job.rows and (rest <= 0 or not job.long)]:
                    break
                self._changed.wait(rest if rest > 0 else None)
            else:
                return False
            ready.sort(key=lambda job: job.due)
            if time.monotonic() < self._long_due:  # so a short job never waits for every long one
                ready.sort(key=lambda job: job.long)
            batch = self._take(ready)
            if ready[0].long:
                self._long_due = time.monotonic() + _LONG_DELAY
        try:
            with shared_cores().turn(1) if self._backend.on_cpu else nullcontext():
                began = time.monotonic()
                self._run(batch, worker)
            # While a model generates, long jobs rest for as long as this call took. Taking turns
            # would not share the cores fairly, because a step can be far shorter than a call.
            if self._backend.on_cpu and shared_cores().last_step > began - _LONG_DELAY:
                self._rest_until = 2 * time.monotonic() - began
        except Exception as error:
            for job, _ in batch:
                self.end(job, failure(error))
        return True

    def _take(self, ready: list[Job]) -> list[tuple[Job, EncoderInput]]:
        """Take the first job's next row, and as many rows of a similar length as fit in a call."""
        batch: list[tuple[Job, EncoderInput]] = []
        length, room = len(ready[0].rows[0].ids), self._backend.call_tokens
        for job in ready:
            before = len(batch)
            # A bulk job's rows would only make a query's call longer.
            if job.window.bulk and not ready[0].window.bulk:
                continue
            while job.rows and len(batch) < self._bounds.max_batch_size:
                size = len(job.rows[0].ids)
                if batch and (size > room or abs(size - length) > max(_PADDING, length // 4)):
                    break
                job.window.leave(job.rows[0].place)
                batch.append((job, job.rows.popleft()))
                room -= size
            if len(batch) > before:
                job.due = time.monotonic() + (_BULK_DELAY if job.window.bulk else 0)
                self._waiting.discard(job)
        return batch

    def _run(self, batch: list[tuple[Job, EncoderInput]], worker: int) -> None:
        ids = [row.ids for _, row in batch]
        types = [row.types for _, row in batch if row.types]
        states = self._backend.forward(ids, types or None, worker)
        self._totals.add(prompt_tokens=sum(map(len, ids)), engine_calls=1)
        for (job, row), own in zip(batch, states, strict=True):
            vector = job.head.apply(own[: len(row.ids)], job.unpooled, job.result.shape[1])
            job.result[row.place] = vector
        with self._changed:
            for job, _ in batch:
                job.finished += 1
                if job.finished == len(job.result):
                    self.end(job, job.result)

    def _is_busy(self) -> bool:
        return bool(self._jobs)

    def _stop(self, error: ClosedError) -> None:
        with self._changed:
            self._stopping = True
            for job in list(self._jobs):
                self.end(job, error)
            self._changed.notify_all()
        self._quick.stop()
        self._slow.stop()
        for worker in self._workers:
            worker.join()
        self._backend.close()
