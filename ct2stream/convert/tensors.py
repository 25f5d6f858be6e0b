"""A safetensors checkpoint, in one file or in shards, read a tensor at a time."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ct2stream.convert.files import damaged, read_json
from ct2stream.errors import ModelLoadError

Array = NDArray[np.float32]
_FLOATS = ("BF16", "F16", "F32")


class Tensors:
    """`shapes` is empty for a checkpoint in torch's format, and None for a type that is no float."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        self._files: dict[str, Path] = {}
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
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        readable = tensor.get_dtype() in _FLOATS
                        self.shapes[name] = tuple(tensor.get_shape()) if readable else None
                        self._files[name] = path
            except (SafetensorError, OSError) as error:
                raise damaged(path, error) from error

    def read(self, name: str, rows: slice | None = None) -> Array:
        # The file is mapped anew each time, so that what has been read does not stay in memory.
        with safe_open(self._files[name], "numpy") as file:
            tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
            values: Array = tensor.astype(np.float32)
        return values
