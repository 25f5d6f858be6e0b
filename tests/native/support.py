"""What the accelerator's tests share. As a program, it gives clang-tidy's arguments."""

import ctypes
import os
import shlex
import subprocess
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_float, c_int8, c_long, c_void_p
from pathlib import Path

import pytest
from filelock import FileLock

from ct2stream.native import build

SIZES = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 80, 127, 128, 130, 257]
needs_accelerator = pytest.mark.skipif(
    not build.is_supported() or os.environ.get("CT2STREAM_NATIVE") == "0",
    reason="there is no accelerator in this run",
)
VARIANTS = {
    "grouped": {},
    "one key-value head": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "small heads": {"num_attention_heads": 16, "num_key_value_heads": 8},
    "window": {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 50,
    },
}


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_long))


class Head(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("queries", "keys", "values", "visible", "output")),
        *((name, c_long) for name in ("query_count", "key_count", "skipped", "size")),
        ("scale", c_float),
    )


class Linear(Structure):
    _fields_ = (
        *((name, c_long) for name in ("rows", "inputs", "outputs", "tile_bytes", "quarter_bytes")),
        ("weights", c_void_p),
        ("largest_norm", c_float),
        *((name, c_void_p) for name in ("divisors", "bias")),
        ("activation", c_int8),
        *((name, c_void_p) for name in ("input", "residual", "output", "scratch")),
        ("nibbles", c_bool),
    )


class LinearKernels(Structure):
    _fields_ = (
        ("pack", CFUNCTYPE(c_float, POINTER(Linear), c_void_p, c_long)),
        ("scratch_bytes", CFUNCTYPE(c_long, POINTER(Linear))),
        ("prepare", CFUNCTYPE(None, POINTER(Linear), c_long)),
        ("multiply", CFUNCTYPE(None, POINTER(Linear), c_long, c_void_p)),
    )


class PagedHead(Structure):
    _fields_ = (
        ("pages", c_void_p),
        *((name, c_long) for name in ("offset", "size")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class Query(Structure):
    _fields_ = (("values", c_void_p), ("output", c_void_p), ("first", c_long), ("end", c_long))


class PagedKernels(Structure):
    _fields_ = (
        ("put", CFUNCTYPE(None, POINTER(PagedHead), c_long, c_void_p, c_void_p)),
        ("attend", CFUNCTYPE(None, POINTER(PagedHead), POINTER(Query), c_long)),
    )


class Kernels(Structure):
    _fields_ = (
        ("int8", LinearKernels),
        ("float32", LinearKernels),
        ("pack_nibbles", CFUNCTYPE(c_bool, POINTER(Linear), c_void_p, c_long)),
        ("half_pages", PagedKernels),
        ("float_pages", PagedKernels),
        ("multiply_transposed", CFUNCTYPE(None, Rows, Rows, c_float, Rows, *[c_long] * 3)),
        ("multiply", CFUNCTYPE(None, Rows, Rows, Rows, *[c_long] * 3)),
        ("attend_few", CFUNCTYPE(None, POINTER(Head), c_void_p)),
        ("attend_many", CFUNCTYPE(None, POINTER(Head))),
        ("many_queries", c_long),
    )


def kernels_address(name):
    """None if this processor lacks that instruction set."""
    find = ctypes.CDLL(str(build.LIBRARY)).ct2stream_kernels
    find.restype = ctypes.c_void_p
    return find(name.encode())


def emulated_unit(name):
    """The file and the flags of an instruction set's kernels, for a processor with only AVX2."""
    flags = " ".join(build.INSTRUCTION_SETS[name])
    features = [f"-DEMULATE_{one.upper()}" for one in ("avx512", "vnni", "amx") if one in flags]
    header = Path(__file__).with_name("emulation.h")
    return [*build.units()["avx2"], *features, "-Wno-psabi", "-include", header]


def find_kernels(name, folder):
    """The processor's own if it has that instruction set, or else an emulation, built there."""
    if address := kernels_address(name):
        return Kernels.from_address(address)
    if "SANITIZED_ACCELERATOR" in os.environ:
        pytest.skip(f"an emulation of {name} is not built with the sanitizers")
    library = folder / f"emulated-{name}.so"
    flags = [*build.FLAGS, "-O1", "-fvisibility=default", "-shared", *emulated_unit(name)]
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(["c++", *flags, "-o", library], check=True)
    return Kernels.in_dll(ctypes.CDLL(str(library)), "_ZN9ct2stream4avx27kernelsE")


if __name__ == "__main__":
    units = build.units() | {"emulated": emulated_unit("amx")}
    for source, *flags in units.values():
        print(shlex.join(map(str, [source, "--", *build.FLAGS, *flags])))
