"""Opening and copying tokenizers."""

import copy
import hashlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ct2stream.convert.files import WEIGHTS, read_json, unreadable
from ct2stream.errors import ModelLoadError
from ct2stream.text.encoder import rebuilt
from ct2stream.text.vocabulary import Vocabulary, backend_of, is_mistral_common, is_sentencepiece

_TEKKEN = "tekken.json"
_FILES = "tokenizer* tekken.json vocab.json spiece.model sentencepiece*.model *.spm *.tiktoken"
# transformers imports its modules on first use, so a second thread could see one half imported.
_one_at_a_time = threading.RLock()


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _FILES.split())


def declared_context(tokenizer: Any) -> int | None:
    """Return the tokenizer's length limit. transformers uses a huge number for "no limit"."""
    length = getattr(tokenizer, "model_max_length", None)
    return length if isinstance(length, int) and 0 < length < 10**8 else None


@contextmanager
def _without_log(logger_name: str, words: str) -> Iterator[None]:
    def quiet(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(quiet)
    try:
        yield
    finally:
        logger.removeFilter(quiet)


def _import_transformers() -> Any:
    # Marian's tokenizer asks for sacremoses at each load and copy, but never uses it to encode.
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
    # transformers warns that torch is absent, but ct2stream does not need it.
    with _without_log("transformers", "PyTorch"):
        import transformers  # noqa: F401
    # transformers replaces its own module, so a thread that waited for the import has a stale one.
    return sys.modules["transformers"]


def _for_transformers_4(transformers: Any, folder: Path) -> dict[str, Any]:
    """Return options with which transformers 4 can open a cached tokenizer that 5 has saved."""
    extra = read_json(folder / "tokenizer_config.json").get("extra_special_tokens")
    if not (transformers.__version__.startswith("4.") and isinstance(extra, list)):
        return {}
    return {"extra_special_tokens": {}, "additional_special_tokens": extra}


def _open_saved(transformers: Any, folder: Path) -> Any:
    with _without_log("transformers.tokenization_utils_base", "not the same type as the class"):
        return transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, fix_mistral_regex=False, **_for_transformers_4(transformers, folder)
        )


def _open_tekken(path: Path) -> Any:
    """Open Mistral's tekken.json as an ordinary tokenizer with a chat template."""
    try:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    except ImportError as error:
        raise ModelLoadError(
            f"{path} needs a newer transformers: pip install -U transformers"
        ) from error

    template = read_json(path.with_name("tokenizer_config.json")).get("chat_template")
    tokenizer = convert_tekken_tokenizer(str(path), template if isinstance(template, str) else None)
    tokenizer.add_bos_token = True  # mistral-common adds it too.
    return tokenizer


def _is_unnamed_mbart50(folder: Path) -> bool:
    """Whether this is an mBART-50 that names no tokenizer class.

    transformers would treat it as the original mBART, which puts the language token last.
    """
    config, settings, special = (
        read_json(folder / f"{name}.json")
        for name in ("config", "tokenizer_config", "special_tokens_map")
    )
    if config.get("model_type") != "mbart" or any(
        file.get("tokenizer_class") for file in (config, settings)
    ):
        return False
    # Only mBART-50 has this vocabulary size, or a token for Slovene.
    return config.get("vocab_size") == 250_054 or "sl_SI" in str((settings, special))


def _open_any(transformers: Any, name: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    folder = Path(name)
    if (folder / _TEKKEN).is_file() and not (folder / "tokenizer.json").is_file():
        return _open_tekken(folder / _TEKKEN)
    # transformers mistakes CTranslate2's config.json for a Mistral's, and warns about its regex.
    options: dict[str, Any] = {"fix_mistral_regex": False} if (folder / WEIGHTS).is_file() else {}
    options |= _for_transformers_4(transformers, folder)
    if _is_unnamed_mbart50(folder):
        options["tokenizer_type"] = "mbart50"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, **options
    )
    return copy_tokenizer(tokenizer) if is_mistral_common(tokenizer) else tokenizer


def copy_tokenizer(tokenizer: Any) -> Any:
    """Make a copy for another thread, because a tokenizer that two threads share can fail."""
    if is_mistral_common(tokenizer) and tokenizer._tokenizer_path.suffix == ".json":
        return _open_tekken(tokenizer._tokenizer_path)
    copies = {}
    if (backend := backend_of(tokenizer)) is not None:
        added = backend.get_added_tokens_decoder()
        copies[id(backend)] = rebuilt(backend, map(added.get, sorted(added)))
    return copy.deepcopy(tokenizer, copies)


def _wrap_bare(tokenizer: Any) -> Any:
    """Wrap a `tokenizers.Tokenizer` in transformers' class. Any other is returned as it is."""
    if backend_of(tokenizer) is not tokenizer:
        return tokenizer
    with _one_at_a_time:
        return _import_transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def with_template(tokenizer: Any, template: str | None) -> Any:
    """Replace the chat template, if one is given. The tokenizer must be our own copy."""
    if template is None:
        return tokenizer
    if "{{" not in template:
        raise ValueError("chat_template must be the template's Jinja text, not a name or a path")
    tokenizer = _wrap_bare(tokenizer)
    if not hasattr(tokenizer, "apply_chat_template"):
        raise ValueError("chat_template needs a tokenizer from transformers or tokenizers")
    from jinja2 import TemplateSyntaxError

    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template is not Jinja, at line {error.lineno}: {error}") from None
    except Exception:  # It compiled, and may need tools or variables that a request will give.
        pass
    return tokenizer


def open_tokenizer(
    name: str | os.PathLike[str], trust_remote_code: bool, saved: bool = False
) -> Any:
    """Open the tokenizer of a folder or a Hub id.

    `saved` means that conversion wrote the folder's tokenizer.json, which is then complete. That
    avoids AutoTokenizer, which takes seconds longer because it imports torch.
    """
    try:
        with _one_at_a_time:
            if saved:
                return _open_saved(_import_transformers(), Path(name))
            return _open_any(_import_transformers(), name, trust_remote_code)
    except ModelLoadError:
        raise
    except PermissionError as error:
        raise unreadable(Path(error.filename or name), error) from error
    except Exception as error:
        raise ModelLoadError(
            f"Cannot load the tokenizer of {name}: {' '.join(str(error).split())[:400]} "
            "Check that its files are all there and whole."
        ) from error


def open_given(given: Any, trust_remote_code: bool) -> Any:
    """Open the caller's `tokenizer=`, which is a Hub id, a folder, or a tokenizer to copy."""
    if isinstance(given, str | os.PathLike):
        return open_tokenizer(given, trust_remote_code)
    return copy_tokenizer(given)


def vocabulary_digest(tokenizer: Any) -> str:
    """Identify the caller's tokenizer. A conversion that uses it stores this in place of a copy."""
    vocabulary = Vocabulary(tokenizer)
    tokens = [*map(vocabulary.token, range(vocabulary.size))]
    return hashlib.sha256(ascii([tokens, vocabulary.end_id]).encode()).hexdigest()


def for_conversion(tokenizer: Any, config: dict[str, Any]) -> Any:
    """Return the caller's tokenizer as one of transformers' classes, which the converters need."""
    if is_sentencepiece(tokenizer):
        raise ModelLoadError(
            "A model cannot be converted with only a SentencePieceProcessor. Give tokenizer= a Hub "
            "id, a folder, or a tokenizer from transformers or tokenizers."
        )
    tokenizer = _wrap_bare(tokenizer)
    if tokenizer.eos_token is None and (end := config.get("eos_token_id")) is not None:
        # Otherwise the first token of the vocabulary would become the end token.
        tokenizer.eos_token_id = end[0] if isinstance(end, list) else end
    return tokenizer
