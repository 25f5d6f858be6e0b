"""CTranslate2's model.bin, written a variable at a time, each in its final type.

`ctranslate2.specs` writes the same format, but only from a whole model in memory.
"""

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.rounding import Rounded
from ct2stream.convert.weights import pack_header, pack_string
from ct2stream.errors import ModelLoadError

_VERSION = 6
_REVISIONS = {"TransformerSpec": 7, "TransformerDecoderSpec": 8, "TransformerEncoderSpec": 1}


class ModelFile:
    def __init__(self, file: BinaryIO, spec: str, quantization: str) -> None:
        self.int8 = quantization.startswith("int8")
        self._float = "float32" if quantization == "int8" else quantization.removeprefix("int8_")
        if self._float == "bfloat16":
            import ml_dtypes  # noqa: F401  (teaches NumPy the type)
        self._file, self._count = file, 0
        self._aliases: list[bytes] = []
        file.write(struct.pack("<I", _VERSION) + pack_string(spec))
        file.write(struct.pack("<II", _REVISIONS[spec], 0))
        self._count_at = file.tell() - 4

    def _begin(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._file.write(pack_header(name, shape, dtype))
        self._count += 1

    def _cast(self, values: Array) -> Any:
        cast = values.astype(self._float, copy=False)
        if not np.isfinite(cast).all():
            raise ModelLoadError(
                f"Some weights are not finite in {self._float}. If the checkpoint is valid, "
                "convert it to float32, bfloat16 or int8."
            )
        return cast

    def exact(self, name: str, value: Any) -> None:
        """Write a NumPy scalar or array without changing its type."""
        self._begin(name, value.shape, value.dtype)
        self._file.write(value.tobytes())

    def floats(self, name: str, values: Array) -> None:
        self.exact(name, self._cast(values))

    def matrix(self, scope: str, rows: int, blocks: Iterable[Array | Rounded]) -> None:
        """Write a matrix from blocks of rows. For an int8 file, they must be rounded already."""
        scales = []
        for index, block in enumerate(blocks):
            if isinstance(block, Rounded):
                # This refuses weights that are not finite.
                self._cast(np.divide(127, block.scales))
                scales.append(block.scales)
                stored = block.levels.astype(np.int8)
            else:
                stored = self._cast(block)
            if not index:
                self._begin(f"{scope}/weight", (rows, stored.shape[1]), stored.dtype)
            self._file.write(np.ascontiguousarray(stored).view(np.uint8).data)
        if scales:
            self.exact(f"{scope}/weight_scale", np.concatenate(scales))

    def share(self, scope: str, earlier: str) -> None:
        """Make an alias for a matrix that is written already. CTranslate2 finds its scales."""
        self._aliases.append(pack_string(f"{scope}/weight") + pack_string(f"{earlier}/weight"))

    def finish(self) -> None:
        self._file.write(struct.pack("<I", len(self._aliases)) + b"".join(self._aliases))
        self._file.seek(self._count_at)
        self._file.write(struct.pack("<I", self._count))
