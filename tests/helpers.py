import itertools
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from unittest import mock

import anyio
import uvicorn

from ct2stream.constraints.checking import Checker
from ct2stream.constraints.constraint import check_constraint
from ct2stream.convert import job, worker
from ct2stream.native.accelerator import is_expected
from tests.tiny import VOCABULARY

ROOT = Path(__file__).parent.parent
SMOL, GPT2, T5 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google/flan-t5-small",
)
COMMAND = [sys.executable, "-m", "ct2stream"]
PATIENCE = 90  # only a hang takes this long
CHECKER = Checker(sys.executable)
_converting = threading.Lock()


def ids(length, seed=0):
    draw = random.Random(f"{length} {seed}")
    return [draw.randrange(3, VOCABULARY) for _ in range(length)]


def convert_here(source, local, fingerprint, output, abandoned=None):
    """Converts a folder in the test's process. A new one would spend seconds on its imports."""
    if local is None or source.tokenizer is not None:
        return job.run_job(source, local, fingerprint, output, abandoned)
    with _converting, mock.patch.object(worker, "_block_torch"), mock.patch("gc.collect"):
        return worker.convert(source, local, fingerprint, output)


def lark_of(**option):
    """A constraint's checked grammar."""
    constraint = check_constraint(**option)
    return CHECKER.checked(constraint.lark, constraint.option).lark


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


async def until(condition):
    await anyio.to_thread.run_sync(wait_for, condition)


def interruptions(function):
    """Calls it again and again, with Ctrl-C at each place in turn where Python can deliver one."""
    for place in itertools.count():
        places = itertools.count()

        def interrupt(frame, event, _, place=place, places=places):
            is_finalizer = frame.f_code.co_name in (
                "__del__",
                "<genexpr>",
            )  # which would swallow it
            if event in ("call", "c_return") and not is_finalizer and next(places) == place:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            function()
            return
        except KeyboardInterrupt as error:
            kept = error  # with its frames, as a notebook keeps it
        finally:
            sys.setprofile(None)
        yield kept


def runner_of(model):
    return model._engine.runner


def handed_over(model):
    """How many of the requests that have not ended are tokenized, and with the runner."""
    runner = runner_of(model)
    posts = [getattr(post, "args", [None])[0] for post in runner._inbox.copy()]
    added = [sequence.request for post in posts if isinstance(post, list) for sequence in post]
    return sum(not request.done for request in {*added, *runner._sequences.copy()})


def run(*command, env=None, **options):
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 2 * PATIENCE, **options}
    environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
    return subprocess.run(list(map(str, command)), env=environment, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(*command, env=None, **options):
    """A process that is killed at the end, if it is still there."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
    options = {**pipes, "encoding": "utf-8", "cwd": ROOT, **options}
    with subprocess.Popen(list(map(str, command)), env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def address(lines):
    """The first URL that a starting server prints."""
    return next(found[0] for line in lines if (found := re.search(r"http://[\d.]+:\d+", line)))


@contextmanager
def serving(app):
    """The URL of an ASGI app on a real socket."""
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_level="warning", timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


class Spy:
    """A real Generator that can be watched, held between tokens, or made to fail."""

    _living: ClassVar = weakref.WeakSet()

    def __init__(self, engine):
        self.engine = engine
        self.calls = []  # the rows and the options of each
        self.steps = self._held = 0
        self.before_call = self.before_step = lambda _: None
        self._allowed = float("inf")
        self._changed = threading.Condition()
        self._living.add(self)

    @classmethod
    def allow_all(cls):
        """A model cannot close while its engine is held, as it is when a test fails."""
        for spy in list(cls._living):
            spy.allow()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def allow(self, total=float("inf")):
        """Hold each callback that would take the number of steps past `total`."""
        with self._changed:
            self._allowed = total
            self._changed.notify_all()

    def holds(self):
        """Whether the allowed steps are over, and the engine has come to the next."""
        with self._changed:
            return self._held and self.steps >= self._allowed

    def generate_batch(self, rows, callback, **options):
        def on_step(step):
            with self._changed:
                self._held += 1
                self._changed.wait_for(lambda: self.steps < self._allowed, PATIENCE)
                self._held -= 1
                self.steps += 1
            self.before_step(step)
            return callback(step)

        self.calls.append((rows, options))
        self.before_call(rows)
        return self.engine.generate_batch(rows, callback=on_step, **options)

    def idle(self):
        return not self.engine.num_active_batches


def room_for(tokens):
    """The `prefix_cache_mb` that holds so many of the tiny model's tokens."""
    return tokens * (512 if is_expected() else 1024) / 2**20
