"""The files of a model that is to be converted, whether they are in a folder or on the Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ct2stream.convert import hub
from ct2stream.convert.files import CHECKPOINTS, MODULES, WEIGHTS, check_access, read_json
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A file, or a repository and a type as llama.cpp and Ollama take them: owner/name:Q4_K_M.
_GGUF_NAME = re.compile(r".*\.gguf|.*/.*:(UD-)?([IT]?Q|B?F|MXFP)\d\w*", re.IGNORECASE)


def _gguf_refusal(name: str) -> ModelLoadError:
    return ModelLoadError(
        f"{name} is in GGUF, which ct2stream does not read. Give the Hub id or the folder of the "
        "Hugging Face model that it was made from, which its model card names as the base model. "
        "For 4-bit weights, add quantization='int4' (--quantization int4)."
    )


def local_folder(name: str) -> Path | None:
    """The folder of that name, or None if it is a Hub id."""
    path = Path(name).expanduser()
    if name and os.path.isdir(path):
        return path.resolve()
    if _GGUF_NAME.fullmatch(name):
        raise _gguf_refusal(name)
    if os.path.isfile(path):
        raise ModelLoadError(
            f"{name} is a file. Give the model's folder, {path.absolute().parent}."
        )
    if os.path.exists(path) or not _HUB_ID.fullmatch(name):
        check_access(path)
        raise ModelLoadError(
            f"{name!r} is neither a folder nor a Hub id. Give a model's folder, or an id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return None


@dataclass(frozen=True, slots=True)
class Repository:
    """A folder has all of its files. A Hub model's are there only once they are required."""

    source: Source
    folder: Path
    remote: bool

    @classmethod
    def open(cls, source: Source, local: Path | None) -> "Repository":
        """`local` is the source's folder, or None for a Hub model."""
        repository = cls(source, local or hub.fetch_small_files(source), remote=local is None)
        if repository.lists("*.gguf") and not repository.lists("*.safetensors", "*model*.bin"):
            raise _gguf_refusal(source.name)
        return repository

    @property
    def origin(self) -> dict[str, str | None]:
        """As a manifest records it."""
        if self.remote:
            return {"source": self.source.name, "revision": self.folder.name}
        return {"source": str(self.folder), "revision": None}

    def lists(self, *patterns: str) -> bool:
        """Whether it has such a file, fetched or not, at its top or in a folder there."""
        listed = hub.listing(self.source, self.folder) if self.remote else {}
        paths = [*map(Path, listed), *self.folder.glob("*"), *self.folder.glob("*/*")]
        return any(path.match(pattern) for path in paths for pattern in patterns)

    def has_weights(self) -> bool:
        """Whether it has the weights of a whole model, fetched or not."""
        listed = hub.listing(self.source, self.folder) if self.remote else {}
        forms = (*CHECKPOINTS, WEIGHTS)
        names = (name for form in forms for name in (form, f"{form}.index.json"))
        return any(name in listed or (self.folder / name).is_file() for name in names)

    def read_config(self) -> Any:
        """Read config.json, and fetch the other files that show what kind of model this is."""
        self.require("config.json", "*vocabulary.*", f"*{MODULES}")
        return read_json(self.folder / "config.json")

    def require(self, *patterns: str) -> None:
        if self.remote:
            hub.require(self.source, self.folder, *patterns)

    def require_tokenizer(self, chats: bool) -> None:
        if self.remote:
            hub.require_tokenizer(self.source, self.folder, chats)

    def fetch_weights(self, forms: Sequence[str], subfolders: Sequence[str] = ("",)) -> None:
        if self.remote:
            hub.fetch_weights(self.source, self.folder, forms, subfolders)
