"""Where converted models are kept, and when one must be converted again."""

import logging
import os
import re
import shutil
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ct2stream.convert.faults import causes, patches
from ct2stream.convert.files import (
    ENCODER,
    FORMAT,
    MANIFEST,
    WEIGHTS,
    copy_small_files,
    digest,
    fingerprint_of,
    is_converted,
    read_manifest,
    write_json,
)
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Quantization, Source, run_job
from ct2stream.convert.loss import INT8_LOSS, WIDER, is_too_lossy, warn_of_loss
from ct2stream.convert.manifest import COMPLETE, write_manifest
from ct2stream.convert.original import home_of
from ct2stream.convert.repository import has_all_weights, local_folder
from ct2stream.convert.staging import discard, exclusive, is_displaced, staged
from ct2stream.convert.weights import copy_with
from ct2stream.errors import ModelLoadError
from ct2stream.options import check_flag

logger = logging.getLogger("ct2stream")


@dataclass(frozen=True, slots=True)
class CachedModel:
    """An entry of the cache. `source` is None if its manifest cannot be read."""

    name: str
    path: Path
    source: str | None
    revision: str | None
    quantization: str | None
    size: int


def cache_root() -> Path:
    if chosen := os.environ.get("CT2STREAM_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ct2stream"


def _locked(folder: Path, abandoned: threading.Event) -> AbstractContextManager[None]:
    lock_file = cache_root() / "locks" / f"{digest(str(folder.resolve()))}.lock"
    return exclusive(folder, lock_file, abandoned)


def _local_folder(source: Source, abandoned: threading.Event) -> Path | None:
    """Return the folder that the source names, or None if it names a Hub model."""
    path = Path(source.name).expanduser()
    if is_displaced(path.resolve()):
        with _locked(path.resolve(), abandoned):
            pass  # Taking the lock waits for a replacement, or undoes an interrupted one.
    local = local_folder(source.name)
    if local and source.revision is not None:
        raise ValueError(f"revision is for Hub models, and {path} is a folder.")
    return local


def _has_new_base(manifest: dict[str, Any]) -> bool:
    """Whether an adapter's base is a folder that has changed. A deleted base does not count."""
    if base := manifest.get("base"):
        # The name may be a link or a relative path, which may now lead to another folder.
        for path in (os.path.expanduser(base["name"]), base["source"]):
            if os.path.isdir(path):
                return bool(fingerprint_of(Path(path)) != base["fingerprint"])
    return False


def _is_current(entry: Path, fingerprint: str | None) -> bool:
    try:
        manifest = read_manifest(entry)
        if manifest.get("format", FORMAT) > FORMAT:
            return True  # Keep a later release's entry. Opening it will ask for an upgrade.
        whole = all((entry / n).stat().st_size == size for n, size in manifest["files"].items())
        return whole and manifest["fingerprint"] == fingerprint and not _has_new_base(manifest)
    except (ModelLoadError, OSError, KeyError):
        return False


def _entry(origin: str, kind: str, revision: str | None) -> Path:
    label = re.sub(r"[^\w.-]+", "-", Path(origin).name).strip(".-")[:60] or "model"
    return cache_root() / "models" / f"{label}-{kind}-{digest([origin, revision])}"


def _shortcoming(manifest: dict[str, Any]) -> str | None:
    """Return why an entry from an earlier release should be converted again, or None."""
    if manifest.get("format") != FORMAT:
        return None
    encoder = ENCODER in manifest["files"]
    if COMPLETE not in manifest and manifest.get("revision"):
        return "it may lack settings, such as pooling or sampling, that failed to download"
    if COMPLETE not in manifest and encoder:
        return "it may lack prompts that are empty strings"
    ours = manifest.get("converter") in ("direct", "official")
    int8 = str(manifest.get("quantization")).startswith("int8")
    if ours and int8 and INT8_LOSS not in manifest and not encoder:
        return "int8 conversion has since become more accurate"
    return None


def _renew(source: Source, local: Path | None, entry: Path, abandoned: threading.Event) -> None:
    """Convert an entry again from the same folder or commit, or else warn of its shortcoming."""
    manifest = read_manifest(entry)
    same = replace(source, revision=manifest.get("revision"), kind=None)
    try:
        original = local or home_of(same.name, same.revision)
        # An encoder is worth downloading again, since it is small and its vectors may be wrong.
        if ENCODER not in manifest["files"] and not (original and has_all_weights(original)):
            raise ModelLoadError("Its original weights are not on this machine.")
        with _locked(entry, abandoned):
            if _shortcoming(read_manifest(entry)):  # Another process may have renewed it.
                with staged(entry) as staging:
                    run_job(same, local, manifest["fingerprint"], staging, abandoned)
    except ModelLoadError as error:
        if abandoned.is_set():
            raise
        logger.warning(
            "%s was converted by an earlier ct2stream, and %s. It could not be converted again, so "
            "it is used as it is. %s To retry, run `ct2stream convert` on it with --force.",
            *(source.name, _shortcoming(manifest), error),
        )


def _cached(
    source: Source,
    local: Path | None,
    abandoned: threading.Event,
    force: bool,
    commit: str | None = None,
) -> Path:
    """Return the source's entry, converting it if need be. `commit` pins a Hub model."""
    entry = _entry(str(local or source.name), source.quantization or "int8", source.revision)
    fingerprint = fingerprint_of(local)
    if force or not _is_current(entry, fingerprint):
        with _locked(entry, abandoned):
            if force or not _is_current(entry, fingerprint):  # Another process may have made it.
                with staged(entry) as staging:
                    job = replace(source, revision=commit or source.revision)
                    run_job(job, local, fingerprint, staging, abandoned)
    elif _shortcoming(read_manifest(entry)):
        _renew(source, local, entry, abandoned)
    return entry


def _wider(source: Source, folder: Path) -> Source | None:
    """Warn if rounding lost too much accuracy. If int8 was only the default, ask for float32."""
    if not is_too_lossy(manifest := read_manifest(folder), source.quantization):
        return None
    widened = source.quantization is None and not manifest.get("copied")
    warn_of_loss(source.name, manifest, widened)
    return replace(source, quantization=WIDER) if widened else None


def locate(source: Source, abandoned: threading.Event, force: bool = False) -> Path:
    """Return the source's converted folder. A cached one is found without the network."""
    local = _local_folder(source, abandoned)
    if local is not None and is_converted(local):
        source.check_stored(manifest := read_manifest(local))
        if is_too_lossy(manifest, source.quantization):
            warn_of_loss(source.name, manifest, widened=False)
        return local
    entry = _cached(source, local, abandoned, force)
    if not (wider := _wider(source, entry)):
        return entry
    try:
        return _cached(wider, local, abandoned, force, read_manifest(entry).get("revision"))
    except ModelLoadError as error:
        raise ModelLoadError(
            f"{error} Or give quantization='int8', which is converted already but less accurate."
        ) from error


def patched_copy(folder: ModelFolder, abandoned: threading.Event) -> Path:
    """Return a cache entry that holds the model with its faults patched."""
    review = folder.review
    entry, patch = _entry(str(folder.path), "mended", None), patches(review.faults)
    details = {"context_length": review.stated_context, "context_limit": review.patched_limit}
    settings = [(name, value.tolist()) for name, value in patch.items()]
    fingerprint = digest([fingerprint_of(folder.path), settings, details])
    if _is_current(entry, fingerprint):
        return entry
    with _locked(entry, abandoned):
        if not _is_current(entry, fingerprint):
            logger.warning(
                "%s has %s, which its model.bin gets wrong, so a patched copy is written to %s. "
                "To avoid the copy, convert the original model with ct2stream.",
                *(folder.path, causes(f for f in review.faults if f.patch), entry),
            )
            with staged(entry) as staging:
                copy_small_files(folder.path, staging)
                copy_with(folder.path / WEIGHTS, staging / WEIGHTS, patch)
                origin = {"source": str(folder.path), "revision": None, "fingerprint": fingerprint}
                write_manifest(staging, {**folder.manifest, **origin, **details})
    return entry


def convert_model(
    source: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    quantization: Quantization | None = None,
    revision: str | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Path:
    """Write a self-contained CTranslate2 folder, and return its path.

    The default quantization is int8, or float32 if the model loses too much accuracy in int8.
    With no `output_dir` it goes to the cache. `force` replaces a model that is there already.
    """
    check_flag("force", force)
    job = Source(os.fspath(source), revision, quantization, trust_remote_code, progress)
    output = None if output_dir is None else Path(output_dir).expanduser().resolve()
    never = threading.Event()
    local = _local_folder(job, never)
    if local is not None and is_converted(local):
        raise ModelLoadError(f"{local} is converted already. Load it as it is.")
    if output is None:
        return locate(job, never, force)
    with _locked(output, never):
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            if not is_converted(output):
                raise ModelLoadError(
                    f"{output} exists and is not a converted model, so it is never overwritten. "
                    "Choose another folder."
                )
            if not force:
                raise ModelLoadError(
                    f"{output} holds a converted model. Choose another folder, or replace it with "
                    "force=True (--force on the command line)."
                )
        with staged(output) as staging:
            run_job(job, local, fingerprint_of(local), staging, never)
            if wider := _wider(job, staging):
                loss = read_manifest(staging)[INT8_LOSS]
                shutil.rmtree(staging)
                staging.mkdir()
                run_job(wider, local, fingerprint_of(local), staging, never)
                write_json(staging / MANIFEST, read_manifest(staging) | {INT8_LOSS: loss})
    return output


def cached_models() -> list[CachedModel]:
    """Return the entries of the cache, sorted by name."""
    models = []
    for path in sorted((cache_root() / "models").glob("[!.]*/")):
        try:
            manifest = read_manifest(path)
        except ModelLoadError:
            manifest = {}
        size = sum(file.stat().st_size for file in path.glob("*") if file.is_file())
        details = {name: manifest.get(name) for name in ("source", "revision", "quantization")}
        models.append(CachedModel(path.name, path, size=size, **details))
    return models


def remove_cached_model(name: str) -> list[CachedModel]:
    """Remove the entry of that name, or every entry of that source, and return those entries."""
    names = (name, str(Path(name).expanduser().resolve()))
    models = [model for model in cached_models() if model.name == name or model.source in names]
    if not models:
        raise ModelLoadError(f"Nothing in the cache is named {name!r}. See `ct2stream models`.")
    paths = [str(model.path) for model in models]
    models += [model for model in cached_models() if model.source in paths]  # Their patched copies.
    for model in models:
        with _locked(model.path, threading.Event()):
            discard(model.path)
    return models
