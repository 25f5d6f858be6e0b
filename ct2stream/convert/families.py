"""Which architectures can be converted. This is checked before any weights are downloaded."""

import re
from pathlib import Path
from typing import Any

from ct2stream.convert import direct
from ct2stream.convert.faults import text_config
from ct2stream.convert.files import ENCODER, MODULES, read_json, vocabulary_file
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError, wrong_kind

# The official converter supports these only through the code in the model's own repository.
REMOTE_CODE = "RefinedWeb RefinedWebModel mixformer-sequential mpt".split()
# These are the other generators in the official converter's registry, which cannot be imported
# without torch. A test compares this list with the registry.
_OFFICIAL = """
    bart bloom codegen falcon gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified
    gemma4_unified_text gpt2 gpt_bigcode gpt_neox gptj llama m2m_100 marian mbart mistral mt5 opt
    pegasus phi phi3 qwen2 qwen3 qwen3_5 qwen3_5_text t5 t5gemma t5gemma2 umt5
""".split()
_OBSTACLES = {
    **dict.fromkeys(["wav2vec2", "wav2vec2-bert", "whisper"], "its input is audio, not text"),
    "camembert": "it is an encoder",
    "olmo2": "it normalizes queries and keys across all heads, which CTranslate2 cannot do",
}
_OTHER_HEADS = ("Classification", "QuestionAnswering", "EncoderModel", "RewardModel")


def is_official(family: str) -> bool:
    """Whether the official converter can make a generator from this model_type."""
    return family in _OFFICIAL or family in REMOTE_CODE


def is_encoder(source: Source, folder: Path, config: dict[str, Any]) -> bool:
    """Whether the model embeds or reranks. Raises ModelKindError if the other kind is wanted."""
    family, wanted = str(config.get("model_type")), source.kind == "encoder"
    pools = (folder / MODULES).is_file() or (folder / ENCODER).is_file()
    if family in direct.FAMILIES or is_official(family):
        # A decoder with no Pooling module, such as Qwen3-Reranker, is used as a generator.
        kinds = [str(module.get("type")) for module in read_json(folder / MODULES, list)]
        encoder = (pools and wanted) or any(kind.endswith(".Pooling") for kind in kinds)
    else:
        encoder = pools or family in direct.ENCODERS or (wanted and not vocabulary_file(folder))
    if source.kind and encoder != wanted:
        raise wrong_kind(source.name, "encoder" if encoder else "generator")
    return encoder


def check(source: Source, folder: Path, config: dict[str, Any], encoder: bool) -> str:
    """Return the model's family, or raise an error that says why it cannot be converted."""
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ModelLoadError(
            f"{source.name} has no config.json with a model_type, so it is not a transformers "
            "model. Give the original model, not a GGUF, ONNX or other export."
        )
    if encoder:
        if family not in direct.ENCODERS:
            raise ModelLoadError(
                f"{source.name} has the model_type {family}, which ct2stream cannot embed or "
                f"rerank with. These work: {', '.join(direct.ENCODERS)}.{generating_hint(config)}"
            )
        return family
    if family in REMOTE_CODE and not source.trust_remote_code:
        raise ModelLoadError(
            f"{source.name} runs code from its own repository. Read that code, then pass "
            "trust_remote_code=True (--trust-remote-code on the command line)."
        )
    if obstacle := _obstacle(config):
        listed = sorted(n for n in {*_OFFICIAL, *direct.FAMILIES} if not n.endswith("text"))
        raise ModelLoadError(
            f"{source.name} has the model_type {family}, and ct2stream cannot generate text with "
            f"it: {obstacle}. These work: {', '.join(listed)}; and to embed or rerank, "
            f"{', '.join(direct.ENCODERS)}."
        )
    return family


def _obstacle(config: dict[str, Any]) -> str | None:
    """Return why the model cannot generate text, or None if it can."""
    family = config["model_type"]
    for architecture in config.get("architectures") or ():
        if str(architecture).endswith(_OTHER_HEADS):
            return f"its architecture, {architecture}, has no head that predicts tokens"
    if family in direct.FAMILIES or is_official(family):
        return None
    settings = [name for name, value in text_config(config).items() if value]
    if re.search("moe|mixtral|_experts", " ".join([family, *settings])):
        return "it is a mixture of experts"
    return _OBSTACLES.get(family, "there is no converter to CTranslate2 for that family")


def generating_hint(config: dict[str, Any]) -> str:
    """Advise on a decoder that cannot embed, and that `load` refuses because it has pooling."""
    if _obstacle(config):
        return ""
    return f" To generate text with it, load a copy of its folder without {MODULES}."
