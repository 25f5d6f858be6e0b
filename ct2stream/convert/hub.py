"""Downloading from the Hugging Face Hub: the small files first, and only the weights needed.

Many of a model's files are optional, so one that failed to come would change the model in silence.
A file therefore counts as absent only if the Hub has said so, now or to an earlier download.
"""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from ct2stream.convert.files import CHECKPOINTS, SMALL_FILES, TEMPLATES, WEIGHTS, read_json
from ct2stream.convert.job import Source
from ct2stream.convert.original import home_of
from ct2stream.convert.progress import download_bar
from ct2stream.errors import ModelLoadError

_TOKENIZER = (
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json".split()
)
VOCABULARIES = "vocab.* merges.* tekken.* *.model *.spm *.tiktoken".split()


class _Unreachable(ModelLoadError):
    pass


class _Offline(_Unreachable):
    """The Hub gave no answer at all."""


def fetch_small_files(source: Source) -> Path:
    """The snapshot's folder. It may lack files, so call `require` for those that are to be read."""
    wanted = [*SMALL_FILES, *(["*.py"] if source.trust_remote_code else [])]
    # A star matches slashes too. Of the files in subfolders, only chat templates are wanted.
    nested = [f"*/{pattern}" for pattern in wanted if pattern != "*.jinja"]
    try:
        return _download(source, source.revision, wanted, nested)
    except _Unreachable:
        if folder := home_of(source.name, source.revision):
            return folder
        raise


def require(source: Source, folder: Path, *patterns: str) -> None:
    """Make sure that the snapshot has each of these files that its commit has.

    With no list of the commit's files, only whole names can be asked about. Patterns beside them
    are for files that transformers would have fetched along with them.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    commit = folder.name
    # A folder is taken as it is, so one that lacks a file would give wrong results in silence.
    instead = f"the folder {folder}, but only if you know that it has all of the model's files"
    if listed := listing(source, folder):
        instead = "a folder that has all of the model's files"
        names = [name for name in listed if any(_matches(name, pattern) for pattern in patterns)]
    elif names := [name for name in patterns if "*" not in name]:
        # The Hub's cache also remembers a file that the Hub said it does not have.
        names = [n for n in names if not try_to_load_from_cache(source.name, n, revision=commit)]
    else:
        raise _Offline(
            f"{source.name} may be only partly cached, and the Hub has not listed its files. Check "
            f"the connection and that HF_HUB_OFFLINE is unset, or give {instead}."
        )
    for name in (name for name in names if not (folder / name).is_file()):
        with _asking(source.name, commit, f"The {name} of {source.name}", instead):
            try:
                hf_hub_download(source.name, name, revision=commit)
            except errors.EntryNotFoundError as error:
                if listed or isinstance(error, errors.LocalEntryNotFoundError):
                    raise


def require_tokenizer(source: Source, folder: Path, chats: bool) -> None:
    templates = ["chat_template.jinja", f"{TEMPLATES}/*.jinja"] if chats else []
    require(source, folder, *_TOKENIZER, *templates)
    if not (folder / "tokenizer.json").is_file():
        require(source, folder, *VOCABULARIES)


def require_named_tokenizer(source: Source) -> None:
    """transformers takes a file that fails to come for one that a Hub tokenizer does not have.

    Offline it is opened as it is cached, since nothing of it is stored and a later load can check.
    """
    if isinstance(name := source.tokenizer, str):
        homes = (home_of(name, fetch=True, file=file) for file in ("config.json", "tokenizer.json"))
        if (home := next(filter(None, homes), None)) and home != Path(name):
            with suppress(_Offline):
                require_tokenizer(replace(source, name=name, revision=None), home, chats=True)


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def listing(source: Source, folder: Path) -> dict[str, int]:
    """The size of each file of a snapshot's commit, or nothing if they are not known."""
    return _listing(source.name, source.revision, folder.name)


@cache
def _listing(name: str, revision: str | None, commit: str) -> dict[str, int]:
    import huggingface_hub

    with suppress(Exception):  # only its later versions keep such lists
        files = huggingface_hub.get_cached_repo_tree(name, revision=commit)
        return {file.path: file.size for file in files}
    with suppress(Exception):  # asking for a file will say what is wrong
        model = huggingface_hub.model_info(name, revision=revision, timeout=10, files_metadata=True)
        if model.sha == commit:
            return {file.rfilename: file.size or 0 for file in model.siblings or ()}
    return {}


def has_weights(folder: Path) -> bool:
    """Whether one form of the weights is there, whole or in all its shards."""
    choices = (names for form in (*CHECKPOINTS, WEIGHTS) for names in _files_of(folder, form))
    return any(all((folder / name).is_file() for name in names) for names in choices)


def _files_of(folder: Path, form: str) -> Iterator[set[str]]:
    yield {form}
    if shards := set(read_json(folder / f"{form}.index.json").get("weight_map", {}).values()):
        yield shards


def fetch_weights(
    source: Source, folder: Path, forms: Sequence[str], subfolders: Sequence[str]
) -> None:
    """For each subfolder, fetch the first form of the weights to be had, whole or in shards."""
    from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS

    parts = [[posixpath.join(subfolder, form) for form in forms] for subfolder in subfolders]
    sizes, missing = listing(source, folder), []
    for part in parts:
        choices = (names for form in part for names in _files_of(folder, form))
        names = next((names for names in choices if names <= sizes.keys()), set())
        missing += [sizes[name] for name in names if not (folder / name).is_file()]
    shown = source.progress and not HF_HUB_DISABLE_PROGRESS_BARS
    with download_bar(source.name, folder.parent.parent, missing if shown else []):
        for part in parts:
            _fetch_first(source, folder, part)


def _fetch_first(source: Source, folder: Path, forms: Sequence[str]) -> None:
    failure = None
    for form in forms:
        for names in _files_of(folder, form):
            wanted = [*map(glob.escape, names), f"{form}.index.json"]
            try:
                _download(source, folder.name, wanted)
            except _Unreachable as error:
                failure = error  # another form may be cached
            if all((folder / name).is_file() for name in names):
                return
    if failure is not None:
        raise failure


def _download(
    source: Source,
    revision: str | None,
    patterns: list[str],
    ignored: list[str] | None = None,
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    with _asking(source.name, revision, source.name, "a local folder"):
        return Path(
            snapshot_download(
                source.name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )


@contextmanager
def _asking(name: str, revision: str | None, what: str, instead: str) -> Iterator[None]:
    """Turn a failure to get `what` into advice."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelLoadError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelLoadError(
            f"{name} has no revision {revision!r}. Give a branch, a tag or a commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelLoadError(
            f"There is no folder and no Hub model named {name}. Check the spelling; for a private "
            "model, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # the disk, not the network
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise ModelLoadError(
                f"The Hub refused access to {name}. Check the spelling, and that your token "
                "(`hf auth login` or HF_TOKEN) may read it."
            ) from error
        if status:
            raise _Unreachable(
                f"{what} is not cached, and the Hub answered with status {status}. Try again "
                f"later, check any mirror that you use, or give {instead}."
            ) from error
        raise _Offline(
            f"{what} is not cached, and the Hub cannot be reached ({type(cause).__name__}). Check "
            f"the connection and that HF_HUB_OFFLINE is unset, or give {instead}."
        ) from error
