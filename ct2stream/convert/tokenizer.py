"""Opening a model's tokenizer."""

from __future__ import annotations

import copy
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ct2stream.errors import ModelLoadError

if TYPE_CHECKING:
    from ct2stream.convert.folder import ModelFolder

_FILES = ("tokenizer*", "vocab.json", "spiece.model", "sentencepiece*.model", "*.spm", "*.tiktoken")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _FILES)


def declared_context(tokenizer: Any) -> int | None:
    """The tokenizer's own limit, unless it is the huge number that stands for none."""
    length = getattr(tokenizer, "model_max_length", None)
    return length if isinstance(length, int) and 0 < length < 10**8 else None


def _import_transformers() -> Any:
    # That torch is absent is no news worth printing: it is meant to be.
    def quiet(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(quiet)
    try:
        import transformers
    finally:
        logger.removeFilter(quiet)
    return transformers


def open_tokenizer(
    name: str | os.PathLike[str], trust_remote_code: bool, saved: bool = False
) -> Any:
    """`saved` means that transformers wrote the folder's tokenizer.json as it uses it.

    Then the plain class will do. AutoTokenizer takes seconds longer, as it imports torch.
    """
    transformers = _import_transformers()
    try:
        if saved:
            return transformers.PreTrainedTokenizerFast.from_pretrained(name)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ModelLoadError(
            f"Cannot load the tokenizer of {name}: {' '.join(str(error).split())[:400]} "
            "Check that its files are all there and whole."
        ) from error


def load_tokenizer(folder: ModelFolder, given: Any, trust_remote_code: bool) -> Any:
    if isinstance(given, str | os.PathLike):
        return open_tokenizer(given, trust_remote_code)
    if given is not None:
        return copy.deepcopy(given)  # one that two threads share can fail
    if not has_tokenizer(folder.path):
        raise ModelLoadError(
            f"{folder.path} carries no tokenizer. Name the model that it was converted from with "
            "tokenizer= (--tokenizer on the command line)."
        )
    ours = folder.manifest.get("converter") in ("direct", "official")
    saved = ours and (folder.path / "tokenizer.json").is_file()
    return open_tokenizer(folder.path, trust_remote_code, saved)
