"""Calls to the Hugging Face Hub, with each failure turned into an error that gives advice."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from ct2stream.errors import ModelLoadError


class Unreachable(ModelLoadError):
    """The download failed for a reason that may pass, so a cached copy is worth trying."""


class Offline(Unreachable):
    """The Hub gave no answer at all."""


@cache
def list_files(name: str, revision: str | None, commit: str) -> dict[str, int]:
    """Return the size of each file of a commit, or {} if the files cannot be listed."""
    import huggingface_hub

    with suppress(Exception):  # Only recent versions of the client cache these lists.
        files = huggingface_hub.get_cached_repo_tree(name, revision=commit)
        return {file.path: file.size for file in files}
    with suppress(Exception):  # If this fails, downloading a file will report the reason.
        model = huggingface_hub.model_info(name, revision=revision, timeout=10, files_metadata=True)
        if model.sha == commit:
            return {file.rfilename: file.size or 0 for file in model.siblings or ()}
    return {}


def download(
    name: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None
) -> Path:
    """Download the files that match the patterns, and return the snapshot's folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    with explained(name, revision, name, "a local folder"):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )


@contextmanager
def explained(name: str, revision: str | None, what: str, instead: str) -> Iterator[None]:
    """Explain a failure to download `what`. `instead` is what the user could give in its place."""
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
            raise  # The disk failed, not the network.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise ModelLoadError(
                f"The Hub refused access to {name}. Check the spelling, and that your token "
                "(`hf auth login` or HF_TOKEN) may read it."
            ) from error
        if status:
            raise Unreachable(
                f"{what} is not cached, and the Hub answered with status {status}. Try again "
                f"later, check any mirror that you use, or give {instead}."
            ) from error
        raise Offline(
            f"{what} is not cached, and the Hub cannot be reached ({type(cause).__name__}). Check "
            f"the connection and that HF_HUB_OFFLINE is unset, or give {instead}."
        ) from error
