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
_OTHER_ENGINE = f"Install the engine that it was made for: pip install ctranslate2=={_ENGINE}"
_installing = threading.Lock()


@dataclass(frozen=True, slots=True)
class Accelerator:
    instructions: str
    _library: ctypes.CDLL
    _kernels: ctypes.c_void_p

    @contextmanager
    def adopting(self, step: Step | None = None) -> Iterator[None]:
        """Accelerate the engines that this thread loads meanwhile, and no others.

        With a `step`, which must outlive them, each of their calls computes that.
        """
        self._library.ct2stream_adopt(self._kernels, step)
        try:
            yield
        finally:
            self._library.ct2stream_adopt(None, None)


class _UnusableError(Exception):
    """The reason, and then the cure."""


def _setting() -> str:
    value = os.environ.get(_SWITCH, "").strip().lower().replace("-", "_") or "1"
    if value not in (known := ["0", "1", *build.INSTRUCTION_SETS]):
        raise ValueError(
            f"{_SWITCH} is {os.environ[_SWITCH]!r}. Make it one of {', '.join(known)}."
        )
    return value


def is_expected() -> bool:
    """Whether it will be used, as far as can be known before the engine is imported."""
    return _setting() != "0" and build.is_supported() and build.LIBRARY.exists()


def find_accelerator(ctranslate2: Any) -> Accelerator | None:
    """It is checked, and any warning is given, once in a process."""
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
            "%s\nOr set %s=0 to go without it quietly.",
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
        cure = "It needs a newer one." if setting == "1" else f"Unset {_SWITCH}."
        raise _UnusableError(f"this processor has no {_spelled(names[0])}", cure)
    extension = ctypes.c_void_p(ctypes.CDLL(ctranslate2._ext.__file__)._handle)
    for name in reversed(usable):  # the quickest that passes its trials
        kernels = ctypes.c_void_p(library.ct2stream_kernels(name.encode()))
        if not (fault := library.ct2stream_install(extension, kernels)):
            return Accelerator(_spelled(name), library, kernels)
    raise _UnusableError(
        fault.decode(errors="replace"), f"{_OTHER_ENGINE} --force-reinstall --no-deps"
    )


def _spelled(name: str) -> str:
    return name.upper().replace("512_", "512 ").replace("512", "-512").replace("_", "-")
