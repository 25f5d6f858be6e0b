"""A safetensors checkpoint, in one file or in shards, read a tensor at a time.

The safetensors library checks each file, but the reading is done here. It hands bfloat16 to NumPy
only through ml_dtypes, which takes over a second to import, and it keeps what it has read mapped.
"""

import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ct2stream.convert.files import damaged, read_json
from ct2stream.errors import ModelLoadError

Array = NDArray[np.float32]
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


class Tensors:
    """`shapes` is empty for weights in torch's format, and has None for a type that is no float."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        self._places: dict[str, tuple[Path, int, str]] = {}
        index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        single = folder / "model.safetensors"
        paths = [single] if single.exists() else sorted({folder / n for n in index.values()})
        if not paths and not any(folder.glob("pytorch_model*.bin")):
            raise ModelLoadError(
                f"{folder} has no weights: neither model.safetensors nor pytorch_model.bin. "
                "Download the whole model."
            )
        for path in paths:
            try:
                self._read_header(path)
            except (SafetensorError, OSError) as error:
                raise damaged(path, error) from error

    def _read_header(self, path: Path) -> None:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.keys():  # noqa: SIM118
                entry = header[name]
                self.shapes[name] = tuple(entry["shape"]) if entry["dtype"] in _STORED_AS else None
                self._places[name] = path, file.tell() + entry["data_offsets"][0], entry["dtype"]

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        path, offset, kind = self._places[name]
        count, *rest = self.shapes[name] or ()
        start, stop, _ = rows.indices(count)
        stored, width = np.dtype(_STORED_AS[kind]), math.prod(rest)
        offset += start * width * stored.itemsize
        raw = np.fromfile(path, stored, (stop - start) * width, offset=offset).reshape(-1, *rest)
        if kind == "BF16":  # the upper half of a float32
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)
