"""Running a conversion in a process of its own.

That way a cancel stops it at once, its memory goes back to the system, it never holds our GIL,
and torch stays out of the process that streams.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

from ct2stream.errors import ModelKindError, ModelLoadError
from ct2stream.host import find_python

Quantization = Literal[
    "int4",
    "int8",
    "int8_float32",
    "int8_float16",
    "int8_bfloat16",
    "float16",
    "bfloat16",
    "float32",
]
WRONG_KIND = 3  # the status with which the process then exits
_BOOT = (
    "import json, sys; job = json.load(sys.stdin); sys.path[:] = job.pop('path'); "
    "from ct2stream.convert.worker import main; main(**job)"
)


def check_flag(name: str, value: object) -> None:
    """Text such as "false" would count as true."""
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True, slots=True)
class Source:
    """What a caller has asked for."""

    name: str
    revision: str | None
    quantization: Quantization | None
    trust_remote_code: bool
    progress: bool
    kind: Literal["generator", "encoder"] | None = None  # None takes either
    tokenizer: Any = None  # to convert with, if it has none

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"source must be a string or a path, not {type(self.name).__name__}")
        if not isinstance(self.revision, str | None):
            raise TypeError(f"revision must be a string, not {type(self.revision).__name__}")
        kind, kinds = self.quantization, get_args(Quantization)
        if kind is not None and kind not in kinds:
            raise ValueError(f"quantization must be one of {kinds}, not {kind!r}")
        check_flag("trust_remote_code", self.trust_remote_code)
        check_flag("progress", self.progress)

    def refuse_int4(self, reason: str, advice: str = "Use int8.") -> None:
        """Raise ModelLoadError if the caller asked for int4."""
        if self.quantization == "int4":
            raise ModelLoadError(f"{self.name} cannot be made int4: {reason}. {advice}")

    def check_stored(self, manifest: dict[str, Any]) -> None:
        """Refuse to make a converted model int4, the one type that loading cannot give it."""
        if manifest.get("quantization") != "int4":
            self.refuse_int4(
                "it is converted already, and int4 is made from the original weights",
                "Give the Hugging Face model, or leave quantization out.",
            )


def _packed(tokenizer: Any) -> str | None:
    """Pickle the tokenizer. Few conversions need it, so a failure here is no error."""
    with suppress(Exception):
        return None if tokenizer is None else pickle.dumps(tokenizer).hex()
    return None


def run_job(
    source: Source,
    local: Path | None,
    fingerprint: str | None,
    output: Path,
    abandoned: threading.Event,
) -> None:
    if (python := find_python()) is None:
        raise ModelLoadError(
            f"{source.name} has to be converted, which takes a Python process, and this program "
            f"({sys.executable}) is not Python. Run `ct2stream convert` beforehand and load that "
            "folder, or set sys.executable to a Python of this version."
        )
    job = {
        "path": [os.fspath(entry) for entry in sys.path],
        "parent": os.getpid(),
        "source": {
            f.name: getattr(source, f.name) for f in fields(source) if f.name != "tokenizer"
        },
        "tokenizer": _packed(source.tokenizer),
        "local": local and str(local),
        "fingerprint": fingerprint,
        "output": str(output),
    }
    environment = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", **os.environ}
    with subprocess.Popen(
        [python, "-P", "-W", "ignore", "-c", _BOOT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # Ctrl-C must reach only this process, which then stops the worker.
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            with process.stdin:
                json.dump(job, process.stdin)
            while process.poll() is None and not abandoned.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
        finally:
            process.kill()
        if process.wait() != 0:
            raise (ModelKindError if process.returncode == WRONG_KIND else ModelLoadError)(
                process.stdout.read().strip()
                or f"The conversion of {source.name} was stopped (status {process.returncode}). "
                "If the system ran out of memory, free some or choose a smaller model."
            )
