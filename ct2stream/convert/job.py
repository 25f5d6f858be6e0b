"""Running a conversion in a process of its own.

This way, cancelling stops it at once, its memory returns to the system, it never holds our GIL,
and torch stays out of the process that streams.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from ct2stream.errors import ModelKindError, ModelLoadError
from ct2stream.host import find_python
from ct2stream.options import check_flag, check_text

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
WRONG_KIND = 3  # The worker's exit status after a ModelKindError.
_BOOT = (
    "import json, sys; job = json.load(sys.stdin); sys.path[:] = job.pop('path'); "
    "from ct2stream.convert.worker import main; main(**job)"
)


@dataclass(frozen=True, slots=True)
class Source:
    """The model that a caller has asked for, and how to convert it."""

    name: str
    revision: str | None
    quantization: Quantization | None
    trust_remote_code: bool
    progress: bool
    kind: Literal["generator", "encoder"] | None = None  # None accepts either kind.
    tokenizer: Any = None  # The caller's. The worker receives it pickled, as hex.

    def __post_init__(self) -> None:
        check_text("source", self.name)
        if self.revision is not None:
            check_text("revision", self.revision)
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
        """Refuse int4 for a model stored in another type. Loading can produce every other type."""
        if manifest.get("quantization") != "int4":
            self.refuse_int4(
                "it is converted already, and int4 is made from the original weights",
                "Give the Hugging Face model, or leave quantization out.",
            )


def _pickled(tokenizer: Any) -> str | None:
    """Pickle the tokenizer if possible. Only a source that has none of its own needs it."""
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
            f"{source.name} has to be converted, which needs a Python process, and this program "
            f"({sys.executable}) is not Python. Run `ct2stream convert` beforehand and load that "
            "folder, or set sys.executable to a Python of this version."
        )
    job = {
        "path": [os.fspath(entry) for entry in sys.path],
        "parent": os.getpid(),
        "source": asdict(replace(source, tokenizer=_pickled(source.tokenizer))),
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
