"""Downloading from the Hugging Face Hub: the small files first, and only the weights needed."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ct2stream.convert.files import SMALL_FILES, TEMPLATES, read_json
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError

CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")
# transformers fetches each of these that a repository has, and passes over most other files.
_ESSENTIAL = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    f"{TEMPLATES}/*.jinja",
)


class _Unreachable(ModelLoadError):
    pass


def fetch_small_files(source: Source) -> Path:
    wanted = [*SMALL_FILES, *(["*.py"] if source.trust_remote_code else [])]
    # A star matches slashes too. Of the files in subfolders, only chat templates are wanted.
    nested = [f"*/{pattern}" for pattern in wanted if pattern != "*.jinja"]
    try:
        return _download(source, source.revision, wanted, nested)
    except _Unreachable:
        with suppress(_Unreachable):
            return _download(source, source.revision, _ESSENTIAL)
        raise


def has_checkpoint(folder: Path) -> bool:
    """Whether one form of the weights is there, whole or in all its shards."""
    choices = (names for form in CHECKPOINTS for names in _files_of(folder, form))
    return any(all((folder / name).is_file() for name in names) for names in choices)


def _files_of(folder: Path, form: str) -> list[set[str]]:
    shards = set(read_json(folder / f"{form}.index.json").get("weight_map", {}).values())
    return [{form}, shards] if shards else [{form}]


def fetch_file(source: Source, folder: Path, name: str) -> None:
    """At the folder's commit. What a missing file means is left to whoever reads it."""
    with suppress(_Unreachable):
        _download(source, folder.name, [glob.escape(name)])


def fetch_weights(source: Source, folder: Path, forms: Sequence[str]) -> None:
    """Fetch the first form of the weights to be had, whole or in shards, at the folder's commit."""
    failure = None
    for form in forms:
        for names in _files_of(folder, form):
            try:
                _download(source, folder.name, [*map(glob.escape, names)], progress=source.progress)
            except _Unreachable as error:
                failure = error  # another form may be cached
            if all((folder / name).is_file() for name in names):
                return
    if failure is not None:
        raise failure


def _download(
    source: Source,
    revision: str | None,
    patterns: Sequence[str],
    ignored: list[str] | None = None,
    progress: bool = False,
) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    (enable_progress_bars if progress else disable_progress_bars)()
    name = source.name
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignored
            )
        )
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
                f"{name} is not cached, and the Hub answered with status {status}. Try again "
                "later, check any mirror that you use, or give a local folder."
            ) from error
        raise _Unreachable(
            f"{name} is not cached, and the Hub cannot be reached ({type(cause).__name__}). Check "
            "the connection and that HF_HUB_OFFLINE is unset, or give a local folder."
        ) from error
