"""A checkpoint, in one file or in shards, read a tensor at a time.

The safetensors library only validates each file. To read with it would keep the whole file mapped,
and bfloat16 would need ml_dtypes, which takes over a second to import.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import safe_open

from ct2stream.convert.direct.config import NotUnderstood
from ct2stream.convert.direct.place import Array as Array
from ct2stream.convert.direct.place import Place, Update, to_float
from ct2stream.convert.direct.torch_format import read_torch
from ct2stream.convert.files import CHECKPOINTS, damaged, read_json, unreadable
from ct2stream.errors import ModelLoadError

# As in transformers, a checkpoint may hold a bare model, or a wrapper that prefixes its names.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|bert|distilbert|mpnet|roberta)\.)+")


def short_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _read_safetensors(path: Path) -> dict[str, Place]:
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
        return {
            name: Place(path, file.tell() + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
            for name, e in entries.items()
        }


class Checkpoint:
    """Tensors by their `short_name`. `shapes` holds None for a tensor that is not a float."""

    def __init__(self, folder: Path, forms: Sequence[str] = CHECKPOINTS) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        self.places: dict[str, Place] = {}
        self.updates: dict[str, Update] = {}  # from an adapter
        for single in forms:
            shards = read_json(folder / f"{single}.index.json").get("weight_map", {}).values()
            if names := [single] if (folder / single).exists() else sorted(set(shards)):
                for name in names:
                    self._add(folder / name, single.endswith(".safetensors"))
                return
        raise ModelLoadError(
            f"{folder} has no weights: neither {' nor '.join(forms)}. Download the whole model."
        )

    def _add(self, path: Path, is_safetensors: bool) -> None:
        try:
            path.open("rb").close()  # safetensors would report an unreadable file as missing
        except OSError as error:
            raise unreadable(path, error) from error
        read = _read_safetensors if is_safetensors else read_torch
        try:
            for name, place in read(path).items():
                self.put(short_name(name), place)
        except NotUnderstood:
            raise
        except Exception as error:  # a truncated or corrupt pickle can raise anything
            raise damaged(path, error) from error

    def put(self, name: str, place: Place) -> None:
        self.places[name] = place
        # Making the view checks that the file is long enough to hold the tensor.
        self.shapes[name] = place.view().shape if place.is_float else None

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.places), None)

    def read(self, name: str) -> Array:
        values = to_float(self.places[name].view())
        if update := self.updates.get(name):
            values += update.read()
        return values
