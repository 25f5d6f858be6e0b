"""Converting with the caller's tokenizer, for a source that has none.

The conversion keeps no copy of it, only its vocabulary, and a digest to tell when another is given.
"""

import hashlib
import pickle
from typing import Any

from ct2stream.convert.tokenizer import open_given
from ct2stream.errors import ModelLoadError
from ct2stream.text.vocabulary import Vocabulary, backend_of, is_sentencepiece

TOKENIZER = "tokenizer"  # the digest, in the manifest


def digest_of(tokenizer: Any) -> str:
    vocabulary = Vocabulary(tokenizer)
    tokens = [*map(vocabulary.token, range(vocabulary.size))]
    return hashlib.sha256(ascii([tokens, vocabulary.end_id]).encode()).hexdigest()


def unpack(packed: str, config: dict[str, Any], trust_remote_code: bool) -> tuple[Any, str]:
    """Return the tokenizer that `run_job` pickled, in transformers' form, and its digest."""
    tokenizer = open_given(pickle.loads(bytes.fromhex(packed)), trust_remote_code)
    digest = digest_of(tokenizer)
    if is_sentencepiece(tokenizer):
        raise ModelLoadError(
            "A SentencePieceProcessor does not say enough to convert a model with. Give tokenizer= "
            "a Hub id, a folder, or a tokenizer from transformers or tokenizers."
        )
    if backend_of(tokenizer) is tokenizer:
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if tokenizer.eos_token is None and (end := config.get("eos_token_id")) is not None:
        # Otherwise the first token of the vocabulary would stand in, and end replies.
        tokenizer.eos_token_id = end[0] if isinstance(end, list) else end
    return tokenizer, digest
