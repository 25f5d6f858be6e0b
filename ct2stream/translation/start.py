"""Checking a request to translate a document, and starting it."""

from dataclasses import replace
from typing import Any

from ct2stream.core.engine import Engine
from ct2stream.options import Options, check_integer, check_text
from ct2stream.text import encoder
from ct2stream.translation.document import Document
from ct2stream.translation.job import TranslationJob
from ct2stream.translation.languages import Languages

_MOST_BEAMS = 16
_WITH_BEAMS = {
    *("max_tokens", "min_tokens", "repetition_penalty", "no_repeat_ngram_size"),
    *("priority", "cache_salt", "request_id"),
}
_WITHOUT_BEAMS = _WITH_BEAMS | {
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("logit_bias", "frequency_penalty", "presence_penalty"),
}
# A sentence may fill only a third of the context, because its translation may be longer.
_SHARE = 3


def start_translation(
    engine: Engine,
    text: str,
    prefix: str | None,
    format: Any,
    beam_size: int,
    options: Options,
) -> TranslationJob:
    inputs = engine.inputs
    if engine.config.kind == "decoder":
        raise ValueError(
            "translate needs an encoder-decoder model, such as T5, Marian or NLLB, and this one is "
            "decoder-only. Load one of those, or ask this one for a translation with chat."
        )
    if format not in ("text", "markdown"):
        raise ValueError(f"format must be 'text' or 'markdown', not {format!r}")
    given: Any = {name: value for name, value in options.items() if value is not None}
    languages = {name: given.pop(name, None) for name in ("source_lang", "target_lang")}
    for name, value in {**languages, "prefix": prefix}.items():
        check_text(name, "" if value is None else value)
    encoder.check_text(check_text("text", text))
    beam_size = check_integer("beam_size", beam_size, 1, _MOST_BEAMS)
    if beam_size > 1 and given.get("temperature") == 0:
        del given["temperature"]  # Beam search is never sampled, so this asks for nothing.
    usable = _WITH_BEAMS if beam_size > 1 else _WITHOUT_BEAMS
    if unusable := given.keys() & Options.__annotations__.keys() - usable:
        how = "beam_size" if min(unusable) in _WITHOUT_BEAMS else "translate"
        raise ValueError(f"{min(unusable)} cannot be used with {how}. Leave it out.")

    prefix, chosen = Languages(engine).resolve(
        languages["source_lang"], languages["target_lang"], prefix
    )
    given |= chosen
    given.setdefault("min_tokens", 1)  # This is CTranslate2's default for translation.
    if beam_size > 1:
        given["temperature"] = 0
    settings = engine.settings(given)
    sampling = replace(settings.sampling, beam_size=beam_size)
    settings = replace(settings, sampling=sampling, boundary="token")

    encode = inputs.prompts.encoder.encode
    limit = engine.config.context_length // _SHARE
    if len(prefix) > engine.config.context_length or len(encode(prefix)) > limit:
        raise ValueError(f"prefix may take at most {limit} tokens. Shorten it.")
    special = {
        i for i in (*inputs.vocabulary.special, inputs.vocabulary.unknown_id) if i is not None
    }
    document = Document(text, format, encode, special, limit)
    job = TranslationJob(engine, document, prefix, settings, sized="max_tokens" not in given)
    if engine.admit(job):
        job.wake()
    return job
