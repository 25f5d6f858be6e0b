"""Finding the configuration of the model that a converted one came from."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ct2stream.convert.faults import RawConfig, text_config
from ct2stream.convert.files import read_json
from ct2stream.errors import ModelLoadError

_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def stated_context(config: RawConfig) -> int | None:
    lengths = (text_config(config).get(name) for name in _LENGTHS)
    return next((n for n in lengths if isinstance(n, int) and n > 0), None)


def home_of(
    model: Any, revision: str | None = None, fetch: bool = False, file: str = "config.json"
) -> Path | None:
    """Find the folder of a path, a Hub id or a loaded tokenizer. A Hub model must have `file`."""
    name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", None)
    if not name:
        return None
    if os.path.isabs(name) or os.path.isdir(name):
        return Path(name)
    import huggingface_hub

    with suppress(Exception):  # Loading the tokenizer will report any problem with the name.
        if fetch:
            huggingface_hub.hf_hub_download(str(name), file, revision=revision)
    with suppress(OSError, ValueError):
        found = huggingface_hub.try_to_load_from_cache(str(name), file, revision=revision)
        return Path(found).parent if isinstance(found, str) else None
    return None


def config_at(folder: Path | None) -> RawConfig:
    """Return the folder's config.json if it is in transformers' form, and otherwise {}."""
    with suppress(ModelLoadError):
        config: RawConfig = read_json(folder / "config.json") if folder else {}
        if isinstance(config.get("model_type"), str):
            return config
    return {}
