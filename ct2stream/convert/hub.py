"""Downloading from the Hugging Face Hub: the small files first, and only the weights needed."""

from collections.abc import Sequence
from pathlib import Path

from ct2stream.convert.files import SMALL_FILES
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError

CHECKPOINTS = (
    ["model.safetensors", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model-*-of-*.bin"],
)


def fetch_small_files(source: Source) -> Path:
    patterns = [*SMALL_FILES, *(["*.py"] if source.trust_remote_code else [])]
    return _download(source, source.revision, patterns, progress=False)


def fetch_weights(source: Source, folder: Path, choices: Sequence[list[str]]) -> None:
    """Fetch the first form of the weights that the repository has, at the folder's commit."""
    for patterns in choices:
        _download(source, folder.name, patterns, source.progress)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return


def _download(source: Source, revision: str | None, patterns: list[str], progress: bool) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    (enable_progress_bars if progress else disable_progress_bars)()
    name = source.name
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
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
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            raise ModelLoadError(
                f"The Hub refused access to {name}. Check the spelling, and that your token "
                "(`hf auth login` or HF_TOKEN) may read it."
            ) from error
        raise ModelLoadError(
            f"{name} is not cached, and the Hub cannot be reached ({type(cause).__name__}). Check "
            "the connection and that HF_HUB_OFFLINE is unset, or give a local folder."
        ) from error
