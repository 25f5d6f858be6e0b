"""Writing a model's manifest, and checking its files against it.

ct2stream.json holds:

    format            1. A later one is refused, with a request to upgrade.
    source, revision  The Hub id and its commit, or the folder and null.
    fingerprint       For a folder, a digest of its files' names, sizes and times.
    base              For an adapter only: those three of its base, and its name for that base.
    complete          True: no file of the source was taken for absent unless it was known to be.
    family            The model_type.
    converter         "direct", "official", or "none" if ct2stream did not convert it.
    quantization, context_length  As converted.
    context_limit     The most that `context_length=` may be, or null.
    int8_loss         What int8 was measured to cost, as a share, or null: see loss.py. A folder
                      that was written in float32 because of that has it too.
    int4_loss         The same, in its place, if the weights lie on 4-bit grids.
    copied            True for a copy of a converted repository, and otherwise absent.
    tokenizer         A digest of the caller's, if the source had none: see given.py.
    versions          Of ct2stream, ctranslate2, transformers and tokenizers.
    files, sha256     The size and the checksum of each file.

Earlier manifests lack `complete`, then `int8_loss`, and the earliest `context_limit` and `sha256`.
An encoder's has no `context_limit`; its pooling and prompts are in encoder.json and
head.safetensors.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from ct2stream.convert.files import (
    FORMAT,
    MANIFEST,
    WEIGHTS,
    damaged,
    is_converted,
    read_manifest,
    unreadable,
    write_json,
)
from ct2stream.convert.weights import read_contents
from ct2stream.errors import ModelLoadError

COMPLETE = "complete"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, details: dict[str, Any]) -> None:
    """List every file that is in the folder now as the model's own."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    checksums = {name: _checksum(path) for name, path in files.items()}
    write_json(
        folder / MANIFEST, {"format": FORMAT, **details, "files": sizes, "sha256": checksums}
    )


def verify_model(folder: str | os.PathLike[str]) -> bool:
    """Read a converted model in full, and raise ModelLoadError if a file is not as it was written.

    Returns False for a model that has no checksums, where only a missing or cut file can show.
    """
    path = Path(folder).expanduser()
    if not is_converted(path):
        raise ModelLoadError(f"{path} is not a converted model. See `ct2stream models`.")
    manifest = read_manifest(path)
    checksums = manifest.get("sha256", {})
    read_contents(path / WEIGHTS)
    for name, size in manifest.get("files", {}).items():
        try:
            if (path / name).stat().st_size != size:
                raise damaged(path / name, "its size has changed")
            if name in checksums and _checksum(path / name) != checksums[name]:
                raise damaged(path / name, "its checksum has changed")
        except OSError as error:
            raise unreadable(path / name, error) from error
    return bool(checksums)
