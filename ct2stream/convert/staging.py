"""Writing a folder so that an interrupt or a kill at any point loses nothing.

A replacement takes two renames: the old folder becomes `.NAME.previous-X`, then `.NAME.partial-X`
takes its place. The names on disk always show how far it got, so `_settle` can clean up.
"""

import errno
import glob
import itertools
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ct2stream.convert.files import MANIFEST, TEMPLATES, read_manifest
from ct2stream.errors import ModelLoadError

# If a folder has no manifest, these files count as the model's, and all others as the user's.
_MODEL_FILE = re.compile(
    r"model\.bin|((shared|source|target)_)?vocabulary\.(json|txt)|(generation_)?config\.json"
    r"|tokenizer\.(json|model)|(tokenizer_config|added_tokens|special_tokens_map|vocab)\.json"
    r"|(vocab|merges)\.txt|(spiece|sentencepiece\.bpe)\.model|(source|target)\.spm"
    rf"|chat_template\.(jinja|json)|{re.escape(MANIFEST)}"
)


def write_error(folder: Path, error: OSError) -> ModelLoadError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return ModelLoadError(
        f"{'The disk is full at' if full else 'Cannot write to'} {folder} "
        f"({error.strerror or error}). {'Free some space' if full else 'Check the path'}, or "
        "choose another folder: CT2STREAM_CACHE holds conversions, and HF_HOME downloads."
    )


@contextmanager
def exclusive(target: Path, lock_file: Path, abandoned: threading.Event) -> Iterator[None]:
    """Lock a folder against other processes. The system releases the lock if this process dies."""
    import filelock

    lock = filelock.FileLock(lock_file)
    try:
        try:
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                if abandoned.is_set():
                    raise ModelLoadError("Loading was cancelled.")
                with suppress(filelock.Timeout):
                    lock.acquire(timeout=0.1)
            _settle(target)
        except OSError as error:
            raise write_error(Path(error.filename or lock_file).parent, error) from error
        yield
    finally:
        lock.release()


def _beside(target: Path, kind: str, mark: str) -> Path:
    return target.with_name(f".{target.name}.{kind}-{mark}")


def _marks(target: Path, kind: str) -> list[str]:
    found = target.parent.glob(f".{glob.escape(target.name)}.{kind}-{'[0-9a-f]' * 8}")
    return [path.name[-8:] for path in found]


def is_displaced(target: Path) -> bool:
    """Whether the folder is between the two renames, or was left there by a kill."""
    return bool(target.name) and not os.path.exists(target) and bool(_marks(target, "previous"))


def _settle(target: Path) -> None:
    """Undo a replacement that stopped half-way, and delete any leftover folders."""
    for mark in _marks(target, "previous"):
        if _beside(target, "partial", mark).exists():
            _beside(target, "previous", mark).rename(target)
        else:
            shutil.rmtree(_beside(target, "previous", mark), ignore_errors=True)
    for mark in _marks(target, "partial"):
        shutil.rmtree(_beside(target, "partial", mark), ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that nobody sees it half deleted."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_beside(folder, "partial", secrets.token_hex(4))))


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target` if the block succeeds. Hold `exclusive` around it."""
    mark = secrets.token_hex(4)
    staging = _beside(target, "partial", mark)
    try:
        try:
            staging.mkdir(parents=True)
            yield staging
            for path in staging.rglob("*"):
                if path.is_file():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
            if target.exists():
                _keep_other_files(target, staging)
                shutil.copymode(target, staging)
                target.rename(_beside(target, "previous", mark))
            staging.rename(target)
        finally:
            _settle(target)
    except OSError as error:
        raise write_error(target.parent, error) from error


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _keep_other_files(old: Path, new: Path) -> None:
    """Copy the files that the user has added to the old model's folder into the new one."""
    listed = None
    with suppress(ModelLoadError):
        listed = read_manifest(old).get("files")
    others = list(old.iterdir())
    while others:
        path = others.pop()
        name = path.relative_to(old).as_posix()
        if name in (*listed, MANIFEST) if listed else _MODEL_FILE.fullmatch(name):
            continue
        if name == TEMPLATES and path.is_dir() and not path.is_symlink():
            others += path.iterdir()
            continue
        # If the new model has a file of the same name, the user's gets a number.
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(1)))
        free = (n for n in names if n == name or not os.path.lexists(old / n))
        place = next(new / n for n in free if not os.path.lexists(new / n))
        place.parent.mkdir(exist_ok=True)
        if path.is_symlink():
            place.symlink_to(path.readlink())
        elif path.is_dir():
            shutil.copytree(path, place, symlinks=True, copy_function=link_or_copy)
        else:
            link_or_copy(path, place)
