"""A helper process that runs helper_program.py, for work that may crash or never end.

llguidance's own limits are not enough: a long chain of rules overflows its stack, and a few regexes
take it hours. In validation, a pattern can backtrack for hours while it holds the GIL. Each call's
limit is in processor time, so that a busy machine does not cause a timeout.
"""

import json
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ct2stream.errors import GenerationError

_PROGRAM = Path(__file__).with_name("helper_program.py")
# The launcher copies our sys.path, so that the program imports the same libraries as we do.
_LAUNCHER = (
    "import runpy, sys; sys.path[:] = sys.argv[2:]; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)
# The exit status after a timeout, and the statuses that are not the call's fault.
_TIMED_OUT = 1 if sys.platform == "win32" else -signal.SIGPROF
_STOPPED = () if sys.platform == "win32" else (-signal.SIGTERM, -signal.SIGKILL, 1)


class HelperDied(Exception):
    """A call crashed the process, or ran out of time."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


class Helper:
    """A thread-safe handle to the process, which starts on first use and restarts if it dies.

    `job` completes "the process that ..." in error messages.
    """

    def __init__(self, python: str | None, job: str) -> None:
        self._python, self._job = python, job
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        """Call one of the program's functions. Without a Python, run it here, with no limits.

        Raises HelperDied, or GenerationError if the process failed for some other reason.
        """
        if self._python is None:
            from ct2stream.constraints import helper_program

            return getattr(helper_program, function)(*arguments)
        with self._lock:
            process = self._process
            if process is None or process.poll() is not None:
                process = self._start(self._python)
            assert process.stdin is not None and process.stdout is not None
            with suppress(OSError):
                process.stdin.write(json.dumps([seconds, function, *arguments]).encode() + b"\n")
                process.stdin.flush()
            if answer := process.stdout.readline():
                return json.loads(answer)
            status = process.wait()
        if status in _STOPPED:
            raise GenerationError(
                f"The process that {self._job} was stopped (status {status}). Try again."
            )
        raise HelperDied(timed_out=status == _TIMED_OUT)

    def _start(self, python: str) -> "subprocess.Popen[bytes]":
        self.close()
        try:
            self._process = process = subprocess.Popen(
                [python, "-I", "-S", "-c", _LAUNCHER, _PROGRAM, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
            self._end = weakref.finalize(self, _end, process)
            assert process.stdout is not None
            if process.stdout.readline().strip() != b"ready":
                raise OSError("it could not import its libraries")
        except OSError as error:
            self.close()
            raise GenerationError(
                f"{python} could not be started as the process that {self._job}: {error}. "
                "Try again, or set sys.executable to a Python of this version before the model is "
                "loaded."
            ) from error
        return process

    def close(self) -> None:
        if self._process is not None:
            self._process = None
            self._end()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()
