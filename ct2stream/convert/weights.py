"""Reading the table of contents of CTranslate2's model.bin, and writing its variables."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ct2stream.convert.files import reading
from ct2stream.errors import ModelLoadError

_OLDEST_VERSION = 4
_TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
_BLOCK = 2**24


@dataclass(frozen=True, slots=True)
class Contents:
    spec: str
    shapes: dict[str, tuple[int, ...]]
    settings: dict[str, Any]  # The value of each scalar, and RoPE's lists of factors.
    spans: dict[str, range] = field(default_factory=dict)  # Each variable's bytes in the file.

    def layers(self, side: str) -> int:
        scopes = (name.split("/")[1] for name in self.shapes if name.startswith(f"{side}/layer_"))
        return len(set(scopes) - {"layer_norm"})


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    size = struct.calcsize(f"<{layout}")
    if len(data := file.read(size)) < size:
        raise EOFError("it ends early")
    return struct.unpack(f"<{layout}", data)


def _read_string(file: BinaryIO) -> str:
    (size,) = _unpack(file, "H")
    return str(_unpack(file, f"{size}s")[0][:-1].decode())


def _values(data: bytes, kind: str, shape: tuple[int, ...]) -> Any:
    if kind == "bfloat16":  # This is the upper half of a float32.
        data, kind = (np.frombuffer(data, "uint16").astype("uint32") << 16).tobytes(), "float32"
    return np.frombuffer(data, kind).reshape(shape).tolist()


def read_contents(path: Path) -> Contents:
    """List the variables without reading the weights. This also detects a truncated file."""
    with reading(path), path.open("rb") as file:
        (version,) = _unpack(file, "I")
        if version < _OLDEST_VERSION:
            raise ValueError(f"its format version is {version}")
        contents = Contents(_read_string(file), {}, {})
        for _ in range(_unpack(file, "II")[1]):
            start, name = file.tell(), _read_string(file)
            shape = contents.shapes[name] = _unpack(file, f"{_unpack(file, 'B')[0]}I")
            kind, size = _unpack(file, "BI")
            if not shape or "/rotary_scaling_" in name:
                contents.settings[name] = _values(file.read(size), _TYPES[kind], shape)
            else:
                file.seek(size, 1)
            contents.spans[name] = range(start, file.tell())
        for _ in range(_unpack(file, "I")[0]):
            alias = _read_string(file)
            contents.shapes[alias] = contents.shapes[_read_string(file)]
    return contents


def pack_string(text: str) -> bytes:
    return struct.pack(f"<H{len(text) + 1}s", len(text) + 1, text.encode())


def pack_header(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the bytes that come before a variable's values."""
    size = math.prod(shape) * dtype.itemsize
    if size >= 2**32:
        raise ModelLoadError(
            f"In {dtype}, {name} takes {size / 2**30:.1f} GiB, and CTranslate2 allows at most "
            "4 GiB per tensor. Convert it to a smaller type, such as int8."
        )
    fields = (len(shape), *shape, _TYPES.index(dtype.name), size)
    return pack_string(name) + struct.pack(f"<B{len(shape)}IBI", *fields)


def copy_with(source: Path, destination: Path, settings: Mapping[str, Any]) -> None:
    """Copy the weights, with these variables added or replaced. Each is a NumPy value."""
    spans = read_contents(source).spans
    first, last = min(s.start for s in spans.values()), max(s.stop for s in spans.values())
    with source.open("rb") as old, destination.open("wb") as new:
        new.write(old.read(first - 4) + struct.pack("<I", len(spans.keys() | settings.keys())))
        for span in (span for name, span in spans.items() if name not in settings):
            old.seek(span.start)
            for start in span[::_BLOCK]:
                new.write(old.read(min(_BLOCK, span.stop - start)))
        for name, value in settings.items():
            new.write(pack_header(name, value.shape, value.dtype) + value.tobytes())
        old.seek(last)
        new.write(old.read())  # The rest of the file lists the aliases.
