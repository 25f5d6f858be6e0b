"""Writing a model's manifest, and checking its files against it.

ct2stream.json holds:

    format            1. A later format is refused, with advice to upgrade.
    source, revision  The Hub id and its commit, or the folder and null.
    fingerprint       For a folder, a digest of its files' names, sizes and times.
    base              For an adapter, its base's name, source, revision and fingerprint.
    complete          True. It shows that no failed download was mistaken for an absent file.
    family            The model_type.
    converter         "direct", "official", or "none" if ct2stream did not convert the model.
    quantization      The type of the stored weights.
    context_length    The default context length.
    context_limit     The largest allowed `context_length=`, or null.
    int8_loss         The accuracy that int8 loses, as a fraction, or null: see loss.py. A folder
                      that was written in float32 because of that loss has it too.
    int4_loss         This replaces int8_loss if the quantization is int4.
    copied            True for a copy of a converted Hub repository, and otherwise absent.
    tokenizer         If the source had no tokenizer, a digest of the one that the caller gave.
    versions          The versions of ct2stream, ctranslate2, transformers and tokenizers.
    files, sha256     The size and the checksum of each file.

Manifests from earlier releases may lack `complete`, `int8_loss`, `context_limit` and `sha256`.
An encoder's pooling and prompts are in encoder.json and head.safetensors.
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
    reading,
    write_json,
)
from ct2stream.convert.weights import read_contents
from ct2stream.errors import ModelLoadError

COMPLETE = "complete"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, details: dict[str, Any]) -> None:
    """Write the manifest, which lists every file now in the folder as part of the model."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    checksums = {name: _checksum(path) for name, path in files.items()}
    write_json(
        folder / MANIFEST, {"format": FORMAT, **details, "files": sizes, "sha256": checksums}
    )


def verify_model(folder: str | os.PathLike[str]) -> bool:
    """Read a converted model in full, and raise ModelLoadError if a file is not as it was written.

    Returns False if the model has no checksums. Only missing or truncated files are found then.
    """
    path = Path(folder).expanduser()
    if not is_converted(path):
        raise ModelLoadError(f"{path} is not a converted model. See `ct2stream models`.")
    manifest = read_manifest(path)
    checksums = manifest.get("sha256", {})
    read_contents(path / WEIGHTS)
    for name, size in manifest.get("files", {}).items():
        with reading(path / name):
            if (path / name).stat().st_size != size:
                raise damaged(path / name, "its size has changed")
            if name in checksums and _checksum(path / name) != checksums[name]:
                raise damaged(path / name, "its checksum has changed")
    return bool(checksums)
