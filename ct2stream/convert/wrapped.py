"""The configuration of a Generator or Translator that the caller has opened, for `wrap`.

CTranslate2 reveals nothing about its model, so everything is inferred from the tokenizer and from
where it was loaded. If that is a converted folder, we assume that the model came from there too.
If it is an original model, we assume that ct2-transformers-converter converted it. Otherwise the
model is unknown, and cannot be checked.

The context ends at the first fault, and a model that is wrong from its first token is refused. No
prefix is cached for an unknown model, or for one with a window shorter than its context. With a
window as the official converter writes it, a cached prefix would abort the process.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ct2stream.config import ModelConfig, ModelKind
from ct2stream.convert.faults import (
    Fault,
    check_faults,
    exact_context,
    likely_faults,
    text_config,
    windows,
)
from ct2stream.convert.files import is_converted
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.original import config_at, home_of
from ct2stream.convert.tokenizer import declared_context
from ct2stream.errors import ModelLoadError
from ct2stream.options import check_integer
from ct2stream.text.vocabulary import Vocabulary

_WRAPPED_CONTEXT = 1024


def _faults_and_windows(tokenizer: Any) -> tuple[list[Fault], list[int]] | None:
    home = home_of(tokenizer)
    if home is not None and is_converted(home):
        with suppress(ModelLoadError):
            folder = ModelFolder(home)
            folder.review.consult_original(None)
            settings = folder.contents.settings.items()
            return folder.review.faults, [v for n, v in settings if n.endswith("/sliding_window")]
    if config := config_at(home):
        return likely_faults(config), windows(text_config(config))
    return None


def wrapped_config(
    engine: Any,
    tokenizer: Any,
    context_length: int | None,
    end_tokens: str | int | Sequence[str | int] | None,
) -> ModelConfig:
    kind: ModelKind = "encoder-decoder" if hasattr(engine, "translate_batch") else "decoder"
    vocabulary = Vocabulary(tokenizer)
    tokens = [vocabulary.token(i) for i in range(vocabulary.size)]
    if end_tokens is None:
        if vocabulary.end_id is None:
            raise ValueError("This tokenizer names no end token. Pass end_tokens, or [] for none.")
        end_tokens = vocabulary.end_id
    end_ids = set()
    for token in [end_tokens] if isinstance(end_tokens, str | int) else end_tokens:
        if isinstance(token, str) and token not in tokens:
            raise ValueError(f"The end token {token!r} is not in the tokenizer's vocabulary")
        index = tokens.index(token) if isinstance(token, str) else token
        end_ids.add(check_integer("end_tokens", index, 0, len(tokens) - 1))
    if context_length is not None:
        context_length = check_integer("context_length", context_length, 1)
    known = _faults_and_windows(tokenizer)
    if known is None and kind == "decoder":
        logging.getLogger("ct2stream").info(
            "This tokenizer was not loaded from its model's folder or Hub id, so the model cannot "
            "be checked for a sliding window, and no prefix is cached. Load it from there."
        )
    faults, window_sizes = known or ([], [])
    check_faults(faults, f"The model of {getattr(tokenizer, 'name_or_path', '')}", context_length)
    length = context_length or declared_context(tokenizer) or _WRAPPED_CONTEXT
    length = min(length, exact_context(faults) or length)
    # Even a patched window counts, since the model may not really be from the tokenizer's folder.
    safe = known is not None and not any(0 < window < length for window in window_sizes)
    caches = safe and kind == "decoder"
    return ModelConfig(tokens, length, frozenset(end_ids), kind, caches_prefixes=caches)
