"""The architectures that can be converted, by `model_type`. Checked before any weights come."""

from pathlib import Path
from typing import Any

from ct2stream.convert import direct
from ct2stream.convert.files import ENCODER, MODULES, vocabulary_file
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError, wrong_kind

_OFFICIAL = (
    "bloom codegen falcon gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified "
    "gemma4_unified_text gpt2 gpt_bigcode gpt_neox gptj llama mistral opt phi phi3 qwen2 qwen3 "
    "bart m2m_100 marian mbart mt5 pegasus t5 t5gemma t5gemma2 umt5"
).split()
DIRECT_ONLY = direct.FAMILIES.keys() - _OFFICIAL
_BEYOND_THE_ENGINE = {
    "olmo2": "it normalizes queries and keys across all heads, and the engine only head by head",
    **dict.fromkeys(["granitemoe", "granitemoeshared"], "it is a mixture of experts"),
}
# The official converter knows these only as their authors' own code defines them.
REMOTE_CODE = "RefinedWeb RefinedWebModel mixformer-sequential mpt".split()
_OTHER_HEADS = ("Classification", "QuestionAnswering", "EncoderModel", "RewardModel")


def is_encoder(source: Source, folder: Path, config: dict[str, Any]) -> bool:
    """It raises ModelKindError if the caller wants the other kind."""
    family, wanted = str(config.get("model_type")), source.kind == "encoder"
    pools = (folder / MODULES).is_file() or (folder / ENCODER).is_file()
    if family in [*_OFFICIAL, *DIRECT_ONLY, *REMOTE_CODE]:
        encoder = pools and wanted  # some generate too
    else:
        encoder = pools or family in direct.ENCODERS or (wanted and not vocabulary_file(folder))
    if source.kind and encoder != wanted:
        raise wrong_kind(source.name, "encoder" if encoder else "generator")
    return encoder


def check(source: Source, folder: Path, config: dict[str, Any], encoder: bool) -> str:
    """Return the model's family, or say why it cannot be converted."""
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ModelLoadError(
            f"{source.name} has no config.json with a model_type, so it is not a transformers "
            "model. Give the original model, not a GGUF, ONNX or other export."
        )
    if encoder:
        if family not in direct.ENCODERS:
            raise ModelLoadError(
                f"{source.name} is a {family} model, which ct2stream cannot embed or rerank with. "
                f"These work: {', '.join(direct.ENCODERS)}."
            )
        return family
    if family in REMOTE_CODE and not source.trust_remote_code:
        raise ModelLoadError(
            f"{source.name} runs code from its own repository. Read that code, then pass "
            "trust_remote_code=True (--trust-remote-code on the command line)."
        )
    heads = [a for a in config.get("architectures") or () if str(a).endswith(_OTHER_HEADS)]
    known = sorted([*_OFFICIAL, *DIRECT_ONLY])
    if heads or family not in known + REMOTE_CODE:
        why = f": {_BEYOND_THE_ENGINE[family]}" if family in _BEYOND_THE_ENGINE else ""
        raise ModelLoadError(
            f"{source.name} is a {[*heads, family][0]} model, which CTranslate2 cannot generate "
            f"text with{why}. These work: {', '.join(known)}; and to embed or rerank, "
            f"{', '.join(direct.ENCODERS)}."
        )
    return family
