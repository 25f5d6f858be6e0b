"""The table of contents of CTranslate2's model.bin."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ct2stream.convert.files import damaged
from ct2stream.errors import ModelLoadError

_OLDEST_VERSION = 4


@dataclass(frozen=True, slots=True)
class Contents:
    spec: str
    shapes: dict[str, tuple[int, ...]]
    heads: int


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _string(file: BinaryIO) -> str:
    (size,) = _unpack(file, "H")
    return str(_unpack(file, f"{size}s")[0][:-1].decode())


def read_contents(path: Path) -> Contents:
    """Walk the whole file without reading the weights, which also shows that none is cut off."""
    try:
        with path.open("rb") as file:
            (version,) = _unpack(file, "I")
            if version < _OLDEST_VERSION:
                raise ValueError(f"its format version is {version}")
            spec = _string(file)
            shapes, heads = {}, 8
            for _ in range(_unpack(file, "II")[1]):
                name = _string(file)
                shapes[name] = _unpack(file, f"{_unpack(file, 'B')[0]}I")
                _, size = _unpack(file, "BI")
                if name == "decoder/num_heads":
                    heads = int.from_bytes(file.read(size), "little")
                else:
                    file.seek(size, 1)
            for _ in range(_unpack(file, "I")[0]):
                alias = _string(file)
                shapes[alias] = shapes[_string(file)]
    except struct.error as error:
        raise damaged(path, "it ends early") from error
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise damaged(path, getattr(error, "strerror", error)) from error
    except OSError as error:
        raise ModelLoadError(f"Cannot read {path}: {error.strerror}.") from error
    return Contents(spec, shapes, heads)
