"""The architectures that can be converted, by `model_type`. Checked before any weights come."""

import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import Any

from ct2stream.convert import direct
from ct2stream.convert.faults import text_config
from ct2stream.convert.files import ENCODER, MODULES, read_json, vocabulary_file
from ct2stream.convert.job import Source
from ct2stream.errors import ModelLoadError, wrong_kind

# The official converter has loaders for these too, but they do not write text from text.
_SPEECH = ["wav2vec2", "wav2vec2bert", "whisper"]
_ENCODERS = ["bert", "camembert", "distilbert", "roberta", "xlmroberta"]
_OBSTACLES = {
    **dict.fromkeys(_SPEECH, "it takes sound, not text"),
    **dict.fromkeys(_ENCODERS, "it is an encoder"),
    "olmo2": "it normalizes queries and keys across all heads, and the engine only head by head",
}
# The official converter knows these only as their authors' own code defines them.
REMOTE_CODE = "RefinedWeb RefinedWebModel mixformer-sequential mpt".split()
# The model_type of each official family whose configuration's class is spelled differently.
_MODEL_TYPES = {
    "gemma4unified": "gemma4_unified",
    "gptbigcode": "gpt_bigcode",
    "gptneox": "gpt_neox",
    "m2m100": "m2m_100",
    "mixformersequential": "mixformer-sequential",
    "rw": "RefinedWeb",
}
_OTHER_HEADS = ("Classification", "QuestionAnswering", "EncoderModel", "RewardModel")


def _key(name: str) -> str:
    """A model_type and the name of its configuration's class differ only in case and separators."""
    return re.sub("[-_]", "", name.lower())


@cache
def _official_families() -> tuple[str, ...]:
    """The generators in the official converter's registry, by their configurations' names.

    Its source is read, since to import it would import torch.
    """
    engine = importlib.util.find_spec("ctranslate2")
    assert engine and engine.origin
    code = (Path(engine.origin).parent / "converters" / "transformers.py").read_text("utf-8")
    names = re.findall(r'@register_loader\("(\w+)Config"\)', code)
    return tuple(name.lower() for name in names if _key(name) not in _SPEECH + _ENCODERS)


def is_official(family: str) -> bool:
    """Whether the official converter makes a generator of it."""
    return family in REMOTE_CODE or _key(family) in map(_key, _official_families())


def is_encoder(source: Source, folder: Path, config: dict[str, Any]) -> bool:
    """Whether the model embeds or reranks. Raise ModelKindError if the other kind is wanted."""
    family, wanted = str(config.get("model_type")), source.kind == "encoder"
    pools = (folder / MODULES).is_file() or (folder / ENCODER).is_file()
    if family in direct.FAMILIES or is_official(family):
        # One with no Pooling module, such as Qwen3-Reranker, is used by generating.
        kinds = [str(module.get("type")) for module in read_json(folder / MODULES, list)]
        encoder = (pools and wanted) or any(kind.endswith(".Pooling") for kind in kinds)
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
        official = (_MODEL_TYPES.get(name, name) for name in _official_families())
        listed = sorted(name for name in {*official, *direct.FAMILIES} if not name.endswith("text"))
        raise ModelLoadError(
            f"{source.name} has the model_type {family}, and ct2stream cannot generate text with "
            f"it: {obstacle}. These work: {', '.join(listed)}; and to embed or rerank, "
            f"{', '.join(direct.ENCODERS)}."
        )
    return family


def _obstacle(config: dict[str, Any]) -> str | None:
    """Why the model cannot generate text, or None if it can."""
    family = config["model_type"]
    for architecture in config.get("architectures") or ():
        if str(architecture).endswith(_OTHER_HEADS):
            return f"its architecture, {architecture}, has no head that predicts tokens"
    if family in direct.FAMILIES or is_official(family):
        return None
    settings = [name for name, value in text_config(config).items() if value]
    if re.search("moe|mixtral|_experts", " ".join([family, *settings])):
        return "it is a mixture of experts"
    return _OBSTACLES.get(_key(family), "there is no converter to CTranslate2 for that family")


def generating_hint(config: dict[str, Any]) -> str:
    """`load` refuses any decoder that pools, so one that cannot embed needs another way in."""
    if _obstacle(config):
        return ""
    return f" To generate text with it, load a copy of its folder without {MODULES}."
