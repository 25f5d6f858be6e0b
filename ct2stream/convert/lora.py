"""Reading how a PEFT LoRA adapter changes each tensor of its base. Other features are refused."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ct2stream.convert.direct.checkpoint import Checkpoint, short_name
from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.direct.place import Place, Update

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These settings matter only in training, or select layers, which the tensors' names also show.
# peft itself overrides fan_in_fan_out according to the class of each layer.
_IRRELEVANT = """
    base_model_name_or_path revision auto_mapping peft_version inference_mode runtime_config
    lora_dropout eva_config megatron_core qalora_group_size target_modules exclude_modules
    layers_to_transform layers_pattern bias ensure_weight_tying fan_in_fan_out
""".split()
_ONE_OF = {
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", "SEQ_CLS"),
    # The others, such as PiSSA and LoftQ, change the base's weights before training.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
_WHOLE = re.compile(r"(.+?)(\.base_layer|\.original_module|\.modules_to_save)?\.(weight|bias)")
_TABLE = re.compile(r"(.*\.)?(embed_(tokens|in|out)|wte|shared|word_embeddings|lm_head)\.weight")
# Only the text part of a model is converted.
_NOT_TEXT = re.compile(
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


def _take(unread: dict[str, Any], name: str, kind: type) -> Any:
    """Remove and return a setting. One of the wrong type stays, so that it is refused later."""
    return unread.pop(name) if isinstance(unread.get(name), kind) else kind()


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))
    except re.error:
        raise NotUnderstood(f"its pattern {pattern!r} is not a regular expression") from None


class LoraSettings:
    """The contents of adapter_config.json. Any unknown setting raises NotUnderstood."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        # peft writes all of its settings, with empty values for the features that are off.
        unread = {name: value for name, value in given.items() if value}
        if (kind := unread.pop("peft_type", None)) != "LORA":
            raise NotUnderstood(f"its peft_type is {kind!r}, and only LoRA is merged")
        self.classifies = unread.get("task_type") == "SEQ_CLS"
        self._stabilized = bool(unread.pop("use_rslora", False))
        self._saved = _take(unread, "modules_to_save", list)
        self._defaults = {"r": 8, "lora_alpha": 8} | dict(given)
        self._patterns = {
            "r": _take(unread, "rank_pattern", dict),
            "lora_alpha": _take(unread, "alpha_pattern", dict),
        }
        for name, value in unread.items():
            if name not in (*_IRRELEVANT, *self._patterns) and value not in _ONE_OF.get(name, ()):
                raise NotUnderstood(f"its configuration sets {name} to {value!r:.80}")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        values = dict(self._defaults)
        for name, patterns in self._patterns.items():
            found = (value for key, value in patterns.items() if _matches(key, module))
            values[name] = next(found, values[name])
        config = Config(values)
        rank = config.size("r")
        return rank, config.number("lora_alpha") / (math.sqrt(rank) if self._stabilized else rank)

    def is_copied(self, module: str) -> bool:
        """Whether peft trained a copy of the module, which is then tied to no other."""
        return any(f".{name}." in f".{module}." for name in self._saved)


class Lora:
    """An adapter's tensors, named as in the base's Checkpoint. Unknown ones raise NotUnderstood."""

    def __init__(self, settings: LoraSettings, folder: Path) -> None:
        # Each update was trained on one layer, so it unties that layer's tensor from any other.
        # peft's merge would instead add it to all the tied tensors.
        self.updates: dict[str, Update] = {}
        self._copies: dict[str, Place] = {}
        self._overwritten: dict[str, Place] = {}
        file = Checkpoint(folder, ADAPTER_WEIGHTS)
        places = {n.removeprefix("base_model.model."): p for n, p in file.places.items()}
        for name, place in places.items():
            if not place.is_float:
                raise NotUnderstood(f"its tensor {name} is of the type {place.kind}")
            if _NOT_TEXT.match(short_name(name)):
                continue
            if found := _FACTOR.fullmatch(name):
                update = _update(settings, places, found[1], "embedding" in found[2])
                self.updates[f"{short_name(found[1])}.weight"] = update
            elif (found := _WHOLE.fullmatch(name)) and ".lora_" not in name:
                module, wrapper, tensor = found.groups()
                copied = wrapper == ".modules_to_save" if wrapper else settings.is_copied(module)
                whole = self._copies if copied else self._overwritten
                whole[f"{short_name(module)}.{tensor}"] = place
            else:
                raise NotUnderstood(f"it has the tensor {name}")
        self.replacements = self._overwritten | self._copies
        self.names = [*self.updates, *self.replacements]
        if not self.names:
            raise NotUnderstood("it has no tensors for a text model")
        tables = (place for name, place in self.replacements.items() if _TABLE.fullmatch(name))
        self.vocabulary_size = next((place.shape[0] for place in tables), None)

    def replacement(self, name: str, tied: Collection[str]) -> Place | None:
        """Tensors that are `tied` are replaced together, unless peft trained a copy of one."""
        if name in self._copies:
            return self._copies[name]
        names = [name, *tied] if name in tied else [name]
        return next((self._overwritten[n] for n in names if n in self._overwritten), None)


def _update(
    settings: LoraSettings, places: Mapping[str, Place], module: str, embedding: bool
) -> Update:
    names = [f"{module}.lora_{f'embedding_{x}' if embedding else f'{x}.weight'}" for x in "AB"]
    rank, scale = settings.rank_and_scale(module)
    for name, axis in zip(names, (0, 1), strict=True):
        if name not in places:
            raise NotUnderstood(f"it has no tensor {name}")
        if len(places[name].shape) != 2 or places[name].shape[axis] != rank:
            raise NotUnderstood(f"its tensor {name} is not a matrix of its stated rank, {rank}")
    a, b = (places[name] for name in names)
    return Update(a.transposed, b.transposed, scale) if embedding else Update(b, a, scale)
