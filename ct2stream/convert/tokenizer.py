"""Opening a model's tokenizer."""

from __future__ import annotations

import copy
import json
import logging
import os
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ct2stream.convert.files import TEMPLATES, WEIGHTS, read_json, unreadable, write_json
from ct2stream.errors import ModelLoadError
from ct2stream.text.encoder import rebuilt
from ct2stream.text.vocabulary import backend_of, is_mistral_common

if TYPE_CHECKING:
    from ct2stream.convert.folder import ModelFolder

_TEKKEN = "tekken.json"
_FILES = (
    "tokenizer*",
    _TEKKEN,
    "vocab.json",
    "spiece.model",
    "sentencepiece*.model",
    "*.spm",
    "*.tiktoken",
)
_SETTINGS = ("tokenizer_config.json", "*_tokens*.json", "chat_template.*", f"{TEMPLATES}/*.jinja")
# transformers imports its parts on first use, and a second thread can find one half made.
_one_at_a_time = threading.RLock()


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _FILES)


def declared_context(tokenizer: Any) -> int | None:
    """The tokenizer's own limit, unless it is the huge number that stands for none."""
    length = getattr(tokenizer, "model_max_length", None)
    return length if isinstance(length, int) and 0 < length < 10**8 else None


@contextmanager
def _unsaid(logger_name: str, words: str) -> Iterator[None]:
    def quiet(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(quiet)
    try:
        yield
    finally:
        logger.removeFilter(quiet)


def _import_transformers() -> Any:
    # Marian's tokenizer asks for it at each load and copy, and never uses it to encode.
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
    # That torch is absent is no news worth printing: it is meant to be.
    with _unsaid("transformers", "PyTorch"):
        import transformers  # noqa: F401
    # It replaces its own module, so a thread that waited for another's import has a stale one.
    return sys.modules["transformers"]


def _for_transformers_4(transformers: Any, folder: Path) -> dict[str, Any]:
    """Version 5 saves a list under a name that 4 takes for a dict, and both share one cache."""
    extra = read_json(folder / "tokenizer_config.json").get("extra_special_tokens")
    if not (transformers.__version__.startswith("4.") and isinstance(extra, list)):
        return {}
    return {"extra_special_tokens": {}, "additional_special_tokens": extra}


def _parse_in_steps(text: str) -> Any:
    """json.loads, with its loops in Python so that other threads get their turns."""
    decoder: Any = json.JSONDecoder()
    scan = decoder.scan_once

    def item(text: str, start: int) -> tuple[Any, int]:
        value, end = scan(text, start)
        # So many lists would also set off the garbage collector, and BPE wants tuples anyway.
        return tuple(value) if isinstance(value, list) else value, end

    array = decoder.parse_array
    decoder.parse_array = lambda place, _, *hooks: array(place, item, *hooks)
    decoder.scan_once = py_make_scanner(decoder)
    return decoder.decode(text)


def _open_saved(transformers: Any, folder: Path) -> Any:
    """The plain class, opened so as to hold the GIL, and so an event loop, only briefly.

    Left to themselves, transformers and tokenizers each parse the whole file in one go. So they
    get the file without its vocabulary, and that is put in afterwards.
    """
    from tokenizers.models import BPE

    options = _for_transformers_4(transformers, folder)
    open_folder = partial(transformers.PreTrainedTokenizerFast.from_pretrained, **options)
    saved = _parse_in_steps((folder / "tokenizer.json").read_text("utf-8"))
    model = saved["model"]
    if model.pop("type", None) != "BPE" or not all(type(m) is tuple for m in model["merges"][:1]):
        return open_folder(folder, fix_mistral_regex=False)
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for path in (path for pattern in _SETTINGS for path in folder.glob(pattern)):
            target = scratch / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        outline = {**saved, "model": {"type": "BPE", "vocab": added, "merges": []}}
        write_json(scratch / "tokenizer.json", outline)
        tokenizer = open_folder(scratch)
    if tokenizer.get_added_vocab() != added:  # the settings name a token that has to be looked up
        return open_folder(folder, fix_mistral_regex=False)
    tokenizer.name_or_path = str(folder)
    tokenizer.backend_tokenizer.model = BPE(**{k: v for k, v in model.items() if v is not None})
    return tokenizer


def _open_tekken(path: Path) -> Any:
    """Mistral's own file, as a tokenizer like any other, with a chat template."""
    try:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    except ImportError as error:
        raise ModelLoadError(
            f"{path} needs a newer transformers: pip install -U transformers"
        ) from error

    template = read_json(path.with_name("tokenizer_config.json")).get("chat_template")
    tokenizer = convert_tekken_tokenizer(str(path), template if isinstance(template, str) else None)
    tokenizer.add_bos_token = True  # as mistral-common does
    return tokenizer


def _is_unnamed_mbart50(folder: Path) -> bool:
    """transformers would take it for the first mBART, which puts the language last."""
    config, settings, special = (
        read_json(folder / f"{name}.json")
        for name in ("config", "tokenizer_config", "special_tokens_map")
    )
    if config.get("model_type") != "mbart" or any(
        file.get("tokenizer_class") for file in (config, settings)
    ):
        return False
    # Only mBART-50 has this many tokens, or Slovene.
    return config.get("vocab_size") == 250_054 or "sl_SI" in str((settings, special))


def _open_any(transformers: Any, name: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    folder = Path(name)
    if (folder / _TEKKEN).is_file() and not (folder / "tokenizer.json").is_file():
        return _open_tekken(folder / _TEKKEN)
    # transformers takes the engine's config.json for a Mistral's, and would warn of its regex.
    options: dict[str, Any] = {"fix_mistral_regex": False} if (folder / WEIGHTS).is_file() else {}
    options |= _for_transformers_4(transformers, folder)
    if _is_unnamed_mbart50(folder):
        options["tokenizer_type"] = "mbart50"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, **options
    )
    return copy_tokenizer(tokenizer) if is_mistral_common(tokenizer) else tokenizer


def copy_tokenizer(tokenizer: Any) -> Any:
    """A copy for another thread to use: a tokenizer that two threads share can fail."""
    if is_mistral_common(tokenizer) and tokenizer._tokenizer_path.suffix == ".json":
        return _open_tekken(tokenizer._tokenizer_path)
    copies = {}
    if (backend := backend_of(tokenizer)) is not None:
        added = backend.get_added_tokens_decoder()
        copies[id(backend)] = rebuilt(backend, map(added.get, sorted(added)))
    return copy.deepcopy(tokenizer, copies)


def with_template(tokenizer: Any, template: str | None) -> Any:
    """Our own tokenizer, with `template`, if there is one, in place of its chat template."""
    if template is None:
        return tokenizer
    if "{{" not in template:
        raise ValueError("chat_template must be the template's Jinja text, not a name or a path")
    if backend_of(tokenizer) is tokenizer:
        with _one_at_a_time:
            tokenizer = _import_transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if not hasattr(tokenizer, "apply_chat_template"):
        raise ValueError("chat_template needs a tokenizer from transformers or tokenizers")
    from jinja2 import TemplateSyntaxError

    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template is not Jinja, at line {error.lineno}: {error}") from None
    except Exception:  # it compiled, and may need tools or variables that a request will give
        pass
    return tokenizer


def open_tokenizer(
    name: str | os.PathLike[str], trust_remote_code: bool, saved: bool = False
) -> Any:
    """`saved` means that transformers wrote the folder's tokenizer.json as it uses it.

    Then the plain class will do. AutoTokenizer takes seconds longer, as it imports torch.
    """
    with _one_at_a_time:
        return _open(_import_transformers(), name, trust_remote_code, saved)


def _open(
    transformers: Any, name: str | os.PathLike[str], trust_remote_code: bool, saved: bool
) -> Any:
    try:
        if saved:
            with _unsaid("transformers.tokenization_utils_base", "not the same type as the class"):
                return _open_saved(transformers, Path(name))
        return _open_any(transformers, name, trust_remote_code)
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
    """Our own tokenizer, from the caller's Hub id, folder or tokenizer."""
    if isinstance(given, str | os.PathLike):
        return open_tokenizer(given, trust_remote_code)
    return copy_tokenizer(given)


def load_tokenizer(folder: ModelFolder, given: Any, trust_remote_code: bool) -> Any:
    if given is not None:
        return open_given(given, trust_remote_code)
    if not has_tokenizer(folder.path):
        raise ModelLoadError(
            f"{folder.path} carries no tokenizer. Name the model that it was converted from with "
            "tokenizer= (--tokenizer on the command line)."
        )
    ours = folder.manifest.get("converter") in ("direct", "official")
    saved = ours and (folder.path / "tokenizer.json").is_file()
    return open_tokenizer(folder.path, trust_remote_code, saved)
