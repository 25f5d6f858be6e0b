"""The names of a model's files, and helpers that read, copy and identify them."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ct2stream.errors import ModelLoadError

MANIFEST = "ct2stream.json"
FORMAT = 1  # The version of the manifest and of the folder's layout.
WEIGHTS = "model.bin"
CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")  # An original model's weights.
TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"  # sentence-transformers lists the modules after the layers here.
ENCODER, HEAD = "encoder.json", "head.safetensors"  # These hold those modules once converted.
ENCODER_SPEC = "TransformerEncoderSpec"
# These match all of a model's files except its main weights and its code.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", HEAD)


def damaged(path: Path, reason: object) -> ModelLoadError:
    return ModelLoadError(
        f"{path} is damaged or incomplete ({reason}). Restore it from a backup, or download the "
        "model again (`hf download --force-download`), or convert the model again (--force)."
    )


def unreadable(path: Path, error: OSError) -> ModelLoadError:
    """Describe an OSError. Only a missing file counts as damage."""
    if isinstance(error, FileNotFoundError):
        return damaged(path, error.strerror)
    message = f"Cannot read {path}: {error.strerror or error}."
    if isinstance(error, PermissionError):
        message += " Let this user read it, and the folders above it."
    return ModelLoadError(message)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to read or parse the file into a ModelLoadError that names it."""
    try:
        yield
    except ModelLoadError:
        raise
    except OSError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # safetensors and tokenizers raise nothing narrower.
        raise damaged(path, error) from error


def read_json(path: Path, kind: type = dict) -> Any:
    """Return the file's value, or an empty `kind` if there is no such file."""
    with reading(path):
        try:
            value = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return kind()
    if not isinstance(value, kind):
        raise damaged(path, f"it holds a {type(value).__name__}")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def copy_small_files(folder: Path, output: Path) -> None:
    """Copy all of a model's files except its main weights and its manifest."""
    for pattern in (*SMALL_FILES, "*.py", f"{TEMPLATES}/*.jinja"):
        for path in folder.glob(pattern):
            if path.name != MANIFEST and path.is_file():
                place = output / path.relative_to(folder)
                place.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, place)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def fingerprint_of(folder: Path | None) -> str | None:
    """Return a digest that changes whenever one of the model's files changes."""
    if folder is None:
        return None
    paths = [*sorted(folder.iterdir()), *sorted(folder.glob(f"{TEMPLATES}/*"))]
    if (folder / MODULES).is_file():
        paths += sorted(folder.glob("[0-9]*/*"))
    files = [(path.name, path.stat()) for path in paths if path.is_file()]
    return digest([(name, status.st_size, status.st_mtime_ns) for name, status in files])


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = read_json(folder / MANIFEST)
    if manifest and not isinstance(manifest.get("format"), int):
        raise damaged(folder / MANIFEST, "it has no format number")
    if manifest.get("format", FORMAT) == FORMAT:
        for name in ("files", "sha256"):
            if not isinstance(manifest.get(name, {}), dict):
                raise damaged(folder / MANIFEST, f"its {name} are not listed by name")
    return manifest


def read_supported_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    if manifest.get("format", FORMAT) > FORMAT:
        raise ModelLoadError(f"{folder} was written by a later ct2stream. Upgrade to open it.")
    return manifest


def vocabulary_file(folder: Path, side: str = "target") -> Path | None:
    names = ("vocabulary", "shared_vocabulary", f"{side}_vocabulary")
    paths = (folder / f"{name}.{suffix}" for name in names for suffix in ("json", "txt"))
    return next((path for path in paths if path.is_file()), None)


def check_access(folder: Path) -> None:
    """Report a folder that this user may not enter, which would otherwise seem empty or missing."""
    try:
        (folder / MANIFEST).stat()
    except PermissionError as error:
        raise unreadable(folder, error) from error
    except (OSError, ValueError):
        pass


def is_converted(folder: Path) -> bool:
    """Whether this is a CTranslate2 model, even a damaged one."""
    check_access(folder)
    has_weights = (folder / WEIGHTS).is_file()
    return (folder / MANIFEST).is_file() or (has_weights and vocabulary_file(folder) is not None)
