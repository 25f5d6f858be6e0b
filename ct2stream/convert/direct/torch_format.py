"""Locating the tensors in a pytorch_model.bin, without torch.

The file holds a pickle of names and shapes, and the tensors' bytes. Since torch 1.6 they are in a
zip archive, and before that the bytes follow the pickle. Many translation models come in no other
form. A pickle can call any function, so it gets only stand-ins for the few that describe a tensor.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from ct2stream.convert.direct.config import NotUnderstood
from ct2stream.convert.direct.place import Place

# The name that safetensors has for each type, and its size in bytes.
_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}


class _Unpickler(pickle.Unpickler):
    """Loads each tensor as a tuple of its storage's key, its offset, its shape and its strides."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, tuple[str, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise NotUnderstood(f"its pickle holds more than plain weights: {module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        _, storage, key, *_ = pid
        self.storages[key] = storage
        return key


def _read_archive(file: IO[bytes]) -> tuple[Any, _Unpickler, dict[str, int]]:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        with archive.open(members["data.pkl"]) as pickled:
            unpickler = _Unpickler(pickled)
            tensors = unpickler.load()
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise NotUnderstood("its weights are big-endian")
    starts = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotUnderstood("its weights are compressed")
        file.seek(member.header_offset + 26)  # the lengths of the zip header's last two fields
        starts[key] = sum(struct.unpack("<HH", file.read(4))) + file.tell()
    return tensors, unpickler, starts


def _read_sequence(file: IO[bytes]) -> tuple[Any, _Unpickler, dict[str, int]]:
    for _ in ("magic number", "version", "machine"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tensors, starts = unpickler.load(), {}
    for key in _Unpickler(file).load():
        (count,) = struct.unpack("<Q", file.read(8))
        starts[key] = file.tell()
        file.seek(count * unpickler.storages[key][1], 1)
    return tensors, unpickler, starts


def read_torch(path: Path) -> dict[str, Place]:
    with path.open("rb") as file:
        read = _read_archive if file.read(2) == b"PK" else _read_sequence
        file.seek(0)
        tensors, unpickler, starts = read(file)
    places = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            raise NotUnderstood(f"its pickle holds more than plain weights: {name}")
        key, offset, shape, strides = tensor
        kind, size = unpickler.storages[key]
        places[name] = Place(path, starts[key] + offset * size, kind, shape, strides)
    return places
