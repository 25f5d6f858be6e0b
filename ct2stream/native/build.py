"""Compiling the accelerator. This happens on installation, or when this file is run.

The build hook runs this file before any dependency is installed, so it imports none.
"""

import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
# The library's name includes a hash of its sources, so one left by another release is never used.
_TEXT = b"".join(map(Path.read_bytes, sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")])))
LIBRARY = SOURCES / f"libaccelerator-{hashlib.sha256(_TEXT).hexdigest()[:12]}.so"
FLAGS = [
    *"-std=c++17 -O3 -ffp-contract=fast -fno-math-errno".split(),
    *"-fPIC -fvisibility=hidden -Wall -Wextra".split(),
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# These go from slowest to fastest. At run time, the library checks which ones the processor has.
INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx_vnni": [*_AVX2, "-mavxvnni"],
    "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    "amx": [*_AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8"],
}


class BuildError(Exception):
    """Its message includes the compiler's output."""


def is_supported() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def _run_compiler(*arguments: str | Path) -> None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *arguments]
    try:
        subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}. Install g++, or set CXX.") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed:\n{error.stderr}") from error


def units() -> dict[str, list[str | Path]]:
    """Return each object's source and flags. Code that any processor can run is linked first."""
    kernels = SOURCES / "kernels.cc"
    found: dict[str, list[str | Path]] = {
        path.stem: [path] for path in sorted(SOURCES.glob("*.cc")) if path != kernels
    }
    for name, flags in INSTRUCTION_SETS.items():
        found[name] = [kernels, f"-DKERNELS={name}", *flags]
    return found


def build(target: Path = LIBRARY, flags: Sequence[str] = ()) -> None:
    # Build beside the target and replace it atomically, because a process may be using the old one.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, ThreadPoolExecutor() as pool:

        def make(name: str, arguments: list[str | Path]) -> Path | None:
            output = Path(scratch, f"{name}.o")
            try:
                _run_compiler(*FLAGS, *flags, "-c", *arguments, "-o", output)
            except BuildError as error:
                if re.search("-mavxvnni|-mamx", str(error)):  # GCC before 11 lacks these flags
                    return None
                raise
            return output

        objects = filter(None, pool.map(make, units(), units().values()))
        linked = Path(scratch, target.name)
        _run_compiler(*flags, "-shared", *objects, "-ldl", "-pthread", "-o", linked)
        linked.replace(target)
    if target == LIBRARY:
        for outdated in set(SOURCES.glob("libaccelerator-*.so")) - {target}:
            outdated.unlink(missing_ok=True)


if __name__ == "__main__":
    if not is_supported():
        sys.exit("The accelerator is for Linux on x86-64. Everything works without it.")
    try:
        build()
    except (BuildError, OSError) as failure:
        sys.exit(f"The accelerator was not built. {failure}")
    print(f"Built {LIBRARY}")
