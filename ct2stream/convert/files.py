"""The names of a model's files, and reading those that hold JSON."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from ct2stream.errors import ModelLoadError

MANIFEST = "ct2stream.json"
FORMAT = 1  # of the manifest and the folder around it
WEIGHTS = "model.bin"
CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")  # the forms of an original's weights
TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"  # sentence-transformers' list of what follows the layers
ENCODER, HEAD = "encoder.json", "head.safetensors"  # the same, once it is converted
ENCODER_SPEC = "TransformerEncoderSpec"
# Everything but the layers' weights and code.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", HEAD)


def damaged(path: Path, reason: object) -> ModelLoadError:
    return ModelLoadError(
        f"{path} is damaged or incomplete ({reason}). Restore it from a backup, or download the "
        "model again (`hf download --force-download`), or convert the model again (--force)."
    )


def unreadable(path: Path, error: OSError) -> ModelLoadError:
    """Only a file that is missing counts as damage."""
    if isinstance(error, FileNotFoundError):
        return damaged(path, error.strerror)
    message = f"Cannot read {path}: {error.strerror or error}."
    if isinstance(error, PermissionError):
        message += " Let this user read it, and the folders above it."
    return ModelLoadError(message)


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's value, or an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return kind()
    except ValueError as error:
        raise damaged(path, error) from error
    except OSError as error:
        raise unreadable(path, error) from error
    if not isinstance(value, kind):
        raise damaged(path, f"it holds a {type(value).__name__}")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def copy_small_files(folder: Path, output: Path) -> None:
    """All of a converted model but its weights and its manifest."""
    for pattern in (*SMALL_FILES, "*.py", f"{TEMPLATES}/*.jinja"):
        for path in folder.glob(pattern):
            if path.name != MANIFEST and path.is_file():
                place = output / path.relative_to(folder)
                place.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, place)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def fingerprint_of(folder: Path | None) -> str | None:
    """A digest that changes whenever one of the model's files changes."""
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


def compute_type(manifest: dict[str, Any], quantization: str | None) -> str:
    """The compute_type with which CTranslate2 runs a stored model as `quantization`."""
    stored = quantization in (None, manifest.get("quantization"))
    return "default" if stored else str(quantization)


def vocabulary_file(folder: Path, side: str = "target") -> Path | None:
    names = ("vocabulary", "shared_vocabulary", f"{side}_vocabulary")
    paths = (folder / f"{name}.{suffix}" for name in names for suffix in ("json", "txt"))
    return next((path for path in paths if path.is_file()), None)


def check_access(folder: Path) -> None:
    """A folder that this user may not enter must not pass for an empty or a missing one."""
    try:
        (folder / MANIFEST).stat()
    except PermissionError as error:
        raise unreadable(folder, error) from error
    except (OSError, ValueError):
        pass


def is_converted(folder: Path) -> bool:
    """Whether this is a CTranslate2 model, whole or not."""
    check_access(folder)
    has_weights = (folder / WEIGHTS).is_file()
    return (folder / MANIFEST).is_file() or (has_weights and vocabulary_file(folder) is not None)
