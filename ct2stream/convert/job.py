"""Running a conversion in a process of its own.

That way a cancel stops it at once, its memory goes back to the system, it never holds our GIL,
and torch stays out of the process that streams.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ct2stream.errors import ModelLoadError

_BOOT = (
    "import json, sys; job = json.loads(sys.stdin.readline()); sys.path[:] = job.pop('path'); "
    "from ct2stream.convert.worker import main; main(**job)"
)


@dataclass(frozen=True, slots=True)
class Source:
    """What a caller has asked for."""

    name: str
    revision: str | None
    quantization: str | None
    trust_remote_code: bool
    progress: bool


def run_job(
    source: Source,
    local: Path | None,
    fingerprint: str | None,
    output: Path,
    abandoned: threading.Event,
) -> None:
    job = {
        "path": [os.fspath(entry) for entry in sys.path],
        "source": asdict(source),
        "local": local and str(local),
        "fingerprint": fingerprint,
        "output": str(output),
    }
    environment = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", **os.environ}
    with subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-c", _BOOT],
        stdin=subprocess.PIPE,  # stays open: the worker ends when we do
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # Ctrl-C is for us
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            print(json.dumps(job), file=process.stdin, flush=True)
            while process.poll() is None and not abandoned.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
        finally:
            process.kill()
        if process.wait() != 0:
            raise ModelLoadError(
                process.stdout.read().strip()
                or f"The conversion of {source.name} was stopped (status {process.returncode}). "
                "If the system ran out of memory, free some or choose a smaller model."
            )
