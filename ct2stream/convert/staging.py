"""Writing a folder so that a kill at any point leaves it whole or absent."""

import errno
import glob
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ct2stream.errors import ModelLoadError

_MODEL_FILE = re.compile(
    r"(\w+_)?vocabulary\.(json|txt)|tokenizer.*|vocab\.(json|txt)|merges\.txt|.*\.(model|spm)"
    r"|(added_tokens|special_tokens_map)\.json|chat_template\..*"
)


def write_error(folder: Path, error: OSError) -> ModelLoadError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return ModelLoadError(
        f"{'The disk is full at' if full else 'Cannot write to'} {folder} "
        f"({error.strerror or error}). {'Free some space' if full else 'Check the path'}, or "
        "choose another folder: CT2STREAM_CACHE holds conversions, and HF_HOME downloads."
    )


@contextmanager
def exclusive(path: Path, abandoned: threading.Event) -> Iterator[None]:
    """Hold a lock across processes. The system frees it if its holder dies."""
    import filelock

    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            if abandoned.is_set():
                raise ModelLoadError("Loading was cancelled.")
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.1)
    except OSError as error:
        raise write_error(path.parent, error) from error
    try:
        yield
    finally:
        lock.release()


def _scratch(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial-{secrets.token_hex(4)}")


def discard(folder: Path) -> None:
    """Move the folder out of sight first, so that half of it is never seen."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_scratch(folder)))


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give a folder that becomes `target` if the block succeeds. Hold the target's lock."""
    staging = _scratch(target)
    try:
        for leftover in target.parent.glob(f".{glob.escape(target.name)}.partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for path in staging.iterdir():
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        _keep_other_files(target, staging)
        discard(target)
        staging.rename(target)
    except OSError as error:
        raise write_error(target.parent, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _keep_other_files(old: Path, new: Path) -> None:
    """What a user has put beside a model outlives its replacement."""
    for path in old.iterdir() if old.is_dir() else ():
        if not (new / path.name).exists() and not _MODEL_FILE.fullmatch(path.name):
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)
