"""The files of a model that is to be converted, whether they are in a folder or on the Hub.

A Hub model's small files are downloaded first, and then only the weights that are needed. Many
files are optional, so one that failed to download would silently change the model. A file therefore
counts as absent only if the Hub has said so, either now or during an earlier download.
"""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ct2stream.convert import hub
from ct2stream.convert.files import (
    CHECKPOINTS,
    MODULES,
    SMALL_FILES,
    TEMPLATES,
    WEIGHTS,
    check_access,
    read_json,
)
from ct2stream.convert.job import Source
from ct2stream.convert.original import home_of
from ct2stream.convert.progress import download_bar
from ct2stream.errors import ModelLoadError

VOCABULARIES = "vocab.* merges.* tekken.* *.model *.spm *.tiktoken".split()
_TOKENIZER = "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# This matches a GGUF file, or a name as llama.cpp and Ollama take it: owner/name:Q4_K_M.
_GGUF_NAME = re.compile(r".*\.gguf|.*/.*:(UD-)?([IT]?Q|B?F|MXFP)\d\w*", re.IGNORECASE)


def _gguf_refusal(name: str) -> ModelLoadError:
    return ModelLoadError(
        f"{name} is in GGUF, which ct2stream does not read. Give the Hub id or the folder of the "
        "Hugging Face model that it was made from, which its model card names as the base model. "
        "For 4-bit weights, add quantization='int4' (--quantization int4)."
    )


def local_folder(name: str) -> Path | None:
    """Return the folder of that name, or None if the name is a Hub id."""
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


def _weight_files(folder: Path, form: str) -> Iterator[set[str]]:
    """Yield the ways to store one form of the weights: as one file, or as its index's shards."""
    yield {form}
    if shards := set(read_json(folder / f"{form}.index.json").get("weight_map", {}).values()):
        yield shards


def has_all_weights(folder: Path) -> bool:
    """Whether some form of the weights is complete on disk."""
    choices = (names for form in (*CHECKPOINTS, WEIGHTS) for names in _weight_files(folder, form))
    return any(all((folder / name).is_file() for name in names) for names in choices)


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _fetch_small_files(source: Source) -> Path:
    """Return the snapshot's folder. It may lack files, so `require` each one before reading it."""
    wanted = [*SMALL_FILES, *(["*.py"] if source.trust_remote_code else [])]
    # A star matches slashes too. Of the files in subfolders, only chat templates are wanted.
    nested = [f"*/{pattern}" for pattern in wanted if pattern != "*.jinja"]
    try:
        return hub.download(source.name, source.revision, wanted, nested)
    except hub.Unreachable:
        if folder := home_of(source.name, source.revision):
            return folder
        raise


@dataclass(frozen=True, slots=True)
class Repository:
    """A local folder, or a Hub model's snapshot, which is a folder named after its commit."""

    source: Source
    folder: Path
    remote: bool

    @classmethod
    def open(cls, source: Source, local: Path | None) -> "Repository":
        """`local` is the source's folder, or None for a Hub model."""
        repository = cls(source, local or _fetch_small_files(source), remote=local is None)
        if repository._lists("*.gguf") and not repository._lists("*.safetensors", "*model*.bin"):
            raise _gguf_refusal(source.name)
        return repository

    @property
    def origin(self) -> dict[str, str | None]:
        """The source and the revision, for a manifest."""
        if self.remote:
            return {"source": self.source.name, "revision": self.folder.name}
        return {"source": str(self.folder), "revision": None}

    def _listing(self) -> dict[str, int]:
        source = self.source
        return hub.list_files(source.name, source.revision, self.folder.name) if self.remote else {}

    def _lists(self, *patterns: str) -> bool:
        """Whether it has such a file, downloaded or not, at its top or in a subfolder."""
        paths = [*map(Path, self._listing()), *self.folder.glob("*"), *self.folder.glob("*/*")]
        return any(path.match(pattern) for path in paths for pattern in patterns)

    def has_weights(self) -> bool:
        """Whether it has the weights of a whole model, downloaded or not."""
        names = (name for form in (*CHECKPOINTS, WEIGHTS) for name in (form, f"{form}.index.json"))
        return any(name in self._listing() or (self.folder / name).is_file() for name in names)

    def read_config(self) -> Any:
        """Read config.json, and download the other files that show what kind of model this is."""
        self.require("config.json", "*vocabulary.*", f"*{MODULES}")
        return read_json(self.folder / "config.json")

    def require(self, *patterns: str) -> None:
        """Make sure that the snapshot has each of these files that its commit has.

        If the commit's files cannot be listed, only exact names can be checked. Wildcards are then
        skipped, since transformers downloads their files along with the named ones.
        """
        if not self.remote:
            return
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        model, folder, commit = self.source.name, self.folder, self.folder.name
        # A local folder is trusted to be complete, so the advice to give one has a condition.
        instead = f"the folder {folder}, but only if you know that it has all of the model's files"
        if listed := self._listing():
            instead = "a folder that has all of the model's files"
            names = [name for name in listed if any(_matches(name, p) for p in patterns)]
        elif names := [name for name in patterns if "*" not in name]:
            # The client's cache also remembers the files that the Hub has reported absent.
            names = [n for n in names if not try_to_load_from_cache(model, n, revision=commit)]
        else:
            raise hub.Offline(
                f"{model} may be only partly cached, and the Hub has not listed its files. Check "
                f"the connection and that HF_HUB_OFFLINE is unset, or give {instead}."
            )
        for name in (name for name in names if not (folder / name).is_file()):
            with hub.explained(model, commit, f"The {name} of {model}", instead):
                try:
                    hf_hub_download(model, name, revision=commit)
                except errors.EntryNotFoundError as error:
                    if listed or isinstance(error, errors.LocalEntryNotFoundError):
                        raise

    def require_tokenizer(self, chats: bool) -> None:
        templates = ["chat_template.jinja", f"{TEMPLATES}/*.jinja"] if chats else []
        self.require(*_TOKENIZER.split(), *templates)
        if not (self.folder / "tokenizer.json").is_file():
            self.require(*VOCABULARIES)

    def fetch_weights(self, forms: Sequence[str], subfolder: str = "") -> None:
        """Download the first of these forms of the weights that the model has."""
        if not self.remote:
            return
        source, folder, failure = self.source, self.folder, None
        for form in (posixpath.join(subfolder, form) for form in forms):
            for names in _weight_files(folder, form):
                missing = {name for name in names if not (folder / name).is_file()}
                sizes = [size for name, size in self._listing().items() if name in missing]
                patterns = [*map(glob.escape, names), f"{form}.index.json"]
                try:
                    with download_bar(source, folder.parent.parent, sizes):
                        hub.download(source.name, folder.name, patterns)
                except hub.Unreachable as error:
                    failure = error  # Another form may be cached.
                if all((folder / name).is_file() for name in names):
                    return
        if failure is not None:
            raise failure


def require_named_tokenizer(source: Source) -> None:
    """Download a tokenizer that is given by Hub id. transformers would skip a file that fails.

    Offline, the cached files are used. No conversion stores them, so a later load can check again.
    """
    if isinstance(name := source.tokenizer, str):
        homes = (home_of(name, fetch=True, file=file) for file in ("config.json", "tokenizer.json"))
        if (home := next(filter(None, homes), None)) and home != Path(name):
            repository = Repository(replace(source, name=name, revision=None), home, remote=True)
            with suppress(hub.Offline):
                repository.require_tokenizer(chats=True)
