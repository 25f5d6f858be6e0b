"""Loading the accelerator, and saying why if that cannot be done."""

import ctypes
import functools
import logging
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ct2stream.native import build
from ct2stream.native.step import Step

logger = logging.getLogger("ct2stream")

_SWITCH = "CT2STREAM_NATIVE"
_ENGINE = "4.9.5"  # the release whose private symbols and layouts are in engine.h
_OTHER_ENGINE = f"Install the release that it was made for: pip install ctranslate2=={_ENGINE}"
_installing = threading.Lock()


@dataclass(frozen=True, slots=True)
class Accelerator:
    instructions: str
    _library: ctypes.CDLL
    _kernels: ctypes.c_void_p

    @contextmanager
    def adopting(self, step: Step | None = None) -> Iterator[None]:
        """Accelerate the models that this thread loads inside the block, and no others.

        If `step` is given, each of their calls computes what it describes. It must outlive them.
        """
        self._library.ct2stream_adopt(self._kernels, step)
        try:
            yield
        finally:
            self._library.ct2stream_adopt(None, None)


class _UnusableError(Exception):
    """Its arguments are the cause, and what the user can do about it."""


def _setting() -> str:
    value = os.environ.get(_SWITCH, "").strip().lower().replace("-", "_") or "1"
    if value not in (known := ["0", "1", *build.INSTRUCTION_SETS]):
        raise ValueError(
            f"{_SWITCH} is {os.environ[_SWITCH]!r}. Make it one of {', '.join(known)}."
        )
    return value


def is_expected() -> bool:
    """Predict whether the accelerator will be used, before CTranslate2 is imported."""
    return _setting() != "0" and build.is_supported() and build.LIBRARY.exists()


def find_accelerator(ctranslate2: Any) -> Accelerator | None:
    """Return the accelerator if it is usable. The checks and any warning happen only once."""
    if (setting := _setting()) == "0" or not build.is_supported():
        return None
    with _installing:
        return _install_or_warn(ctranslate2, setting)


@functools.cache
def _install_or_warn(ctranslate2: Any, setting: str) -> Accelerator | None:
    try:
        return _install(ctranslate2, setting)
    except _UnusableError as error:
        logger.warning(
            "Running without the accelerator, so replies are slower and take more memory: %s. "
            "%s\nOr set %s=0 to silence this warning.",
            *error.args,
            _SWITCH,
        )
        return None


def _install(ctranslate2: Any, setting: str) -> Accelerator:
    if ctranslate2.__version__ != _ENGINE:
        raise _UnusableError(
            f"it does not know CTranslate2 {ctranslate2.__version__}", _OTHER_ENGINE
        )
    try:
        library = ctypes.CDLL(str(build.LIBRARY))
        library.ct2stream_kernels.restype = ctypes.c_void_p
        library.ct2stream_install.restype = ctypes.c_char_p
        library.ct2stream_adopt.argtypes = [ctypes.c_void_p, ctypes.POINTER(Step)]
    except (OSError, AttributeError) as error:
        raise _UnusableError(
            f"it cannot be loaded ({error})" if build.LIBRARY.exists() else "it was not built",
            "With a C++ compiler such as g++ installed, run: "
            + shlex.join([sys.executable, build.__file__]),
        ) from error
    names = list(build.INSTRUCTION_SETS) if setting == "1" else [setting]
    usable = [name for name in names if library.ct2stream_kernels(name.encode())]
    if not usable:
        cure = "It needs a newer processor." if setting == "1" else f"Unset {_SWITCH}."
        raise _UnusableError(f"this processor has no {_spelled(names[0])}", cure)
    extension = ctypes.c_void_p(ctypes.CDLL(ctranslate2._ext.__file__)._handle)
    for name in reversed(usable):  # use the fastest kernels that pass their trials
        kernels = ctypes.c_void_p(library.ct2stream_kernels(name.encode()))
        if not (fault := library.ct2stream_install(extension, kernels)):
            return Accelerator(_spelled(name), library, kernels)
    raise _UnusableError(
        fault.decode(errors="replace"), f"{_OTHER_ENGINE} --force-reinstall --no-deps"
    )


def _spelled(name: str) -> str:
    """Turn a name such as "avx512_vnni" into "AVX-512 VNNI"."""
    return name.upper().replace("512_", "512 ").replace("512", "-512").replace("_", "-")
