"""A model's own defaults, from its generation_config.json, read as transformers reads them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ct2stream.options import check_options

_USUAL = {"temperature": 0.0, "top_p": 1.0, "top_k": 50}
_OPTIONS = (*_USUAL, "min_p", "repetition_penalty", "no_repeat_ngram_size")
# These change transformers' choice of tokens, but have no equivalent here. Each value means off.
_UNSUPPORTED = {
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "sequence_bias": [],
    "top_h": None,
    "typical_p": 1,
}
# These are all the settings that are read. Older models keep them in config.json.
KEYS = (
    *("eos_token_id", "decoder_start_token_id", "forced_bos_token_id", "do_sample"),
    *("suppress_tokens", "bad_words_ids", "min_length", "min_new_tokens"),
    *_OPTIONS,
    *_UNSUPPORTED,
)


@dataclass(frozen=True, slots=True)
class Defaults:
    options: Mapping[str, Any] = field(default_factory=_USUAL.copy)
    suppressed: tuple[int, ...] = ()
    min_tokens: int = 0
    min_length: int = 0  # Unlike min_tokens, this also counts the decoder's earlier tokens.
    unsupported: tuple[str, ...] = ()  # The names of the settings that cannot be applied.


def read_defaults(config: Mapping[str, Any], vocabulary_size: int) -> Defaults:
    """Read a generation_config.json. A bad setting raises TypeError or ValueError."""
    given = {name: value for name, value in config.items() if value is not None}
    options = check_options({name: given.get(name) for name in _OPTIONS}, vocabulary_size)
    temperature = options.get("temperature", 1.0) if given.get("do_sample") else 0.0
    ends = given.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    words = given.get("bad_words_ids", [])
    banned = [word[0] for word in words if len(word) == 1 and word[0] not in ends]
    banned += given.get("suppress_tokens", [])
    unsupported = [name for name, off in _UNSUPPORTED.items() if given.get(name, off) != off]
    if any(len(word) > 1 for word in words):
        unsupported.append("bad_words_ids of several tokens")
    return Defaults(
        {**_USUAL, **options, "temperature": temperature},
        # Marian bans its padding token, which conversion takes out of the vocabulary.
        tuple(int(i) for i in banned if 0 <= i < vocabulary_size),
        max(0, int(given.get("min_new_tokens", 0))),
        0 if "min_new_tokens" in given else int(given.get("min_length", 0)),
        tuple(unsupported),
    )
