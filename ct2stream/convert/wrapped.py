"""What can be known of an engine that the caller has opened."""

from collections.abc import Sequence
from typing import Any

from ct2stream.convert.tokenizer import declared_context
from ct2stream.facts import Facts
from ct2stream.options import check_integer
from ct2stream.text.vocabulary import Vocabulary

_WRAPPED_CONTEXT = 1024


def wrapped_facts(
    engine: Any,
    tokenizer: Any,
    context_length: int | None,
    end_tokens: str | int | Sequence[str | int] | None,
) -> Facts:
    encoder_decoder = hasattr(engine, "translate_batch")
    vocabulary = Vocabulary(tokenizer)
    tokens = [vocabulary.token(i) for i in range(vocabulary.size)]
    if context_length is None:
        context_length = declared_context(tokenizer) or _WRAPPED_CONTEXT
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
    context_length = check_integer("context_length", context_length, 1)
    return Facts(tokens, context_length, frozenset(end_ids), encoder_decoder)
