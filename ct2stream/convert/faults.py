"""Finding where a converted model differs from transformers, and how to patch each difference.

CTranslate2's converter ignores some settings, and writes others in a form that CTranslate2 then
runs wrongly. Some of these faults can be seen in model.bin alone. The rest show only against the
original's config.json, which may or may not have had its defaults filled in by transformers.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ct2stream.convert.variables import (
    ACTIVATIONS,
    ORIGINAL_LENGTH,
    linear_scaling,
    longrope_gain,
)
from ct2stream.convert.weights import Contents
from ct2stream.errors import ModelLoadError

RawConfig = Mapping[str, Any]  # a config.json, as it was parsed

# CTranslate2's tables for RoPE and ALiBi start with this many positions, and grow by as many.
_TABLE = 2048
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
# In these families, the converter raises an error for any kind of RoPE scaling that is not listed.
_SCALINGS = {
    **dict.fromkeys(_LLAMAS, ("linear", "llama3")),
    "phi3": ("linear", "longrope"),
    "gemma3_text": ("linear",),
    "qwen3_5_text": (),
}
# The converter ignores these families' activation. Each value is the setting that names it.
_ACTIVATION_NAMES = {
    **dict.fromkeys(_LLAMAS, "hidden_act"),
    **dict.fromkeys(["gemma2", "gemma3_text", "gemma4_text"], "hidden_activation"),
    "falcon": "activation",
}
# The converter ignores these families' RoPE settings.
_PLAIN_ROPE = ("falcon", "gpt_neox", "gemma", "gemma2", "phi", "t5_gemma_module")


@dataclass(frozen=True, slots=True)
class Fault:
    """A difference from transformers. `patch` holds the variables that would fix it, if any."""

    cause: str
    limit: int  # The longest context that is still exact.
    patch: Mapping[str, Any] = field(default_factory=dict)
    advice: str | None = None  # This replaces the usual advice, which is to use another model.


def exact_context(faults: Iterable[Fault]) -> int | None:
    return min((fault.limit for fault in faults), default=None)


def causes(faults: Iterable[Fault]) -> str:
    return " and ".join(dict.fromkeys(fault.cause for fault in faults))


def patches(faults: Iterable[Fault]) -> dict[str, Any]:
    return {name: value for fault in faults for name, value in fault.patch.items()}


def check_faults(faults: Sequence[Fault], model: str, context_length: int | None) -> None:
    """Refuse a model that is wrong from its first token, or a context that reaches a fault."""
    if fatal := [fault for fault in faults if not fault.limit]:
        raise ModelLoadError(
            f"{model} has {causes(fatal)}, which CTranslate2's converter does not carry over, so "
            f"its output would be wrong. {_advice(fatal)}"
        )
    if reached := [fault for fault in faults if fault.limit < (context_length or 0)]:
        raise ValueError(
            f"context_length can be at most {exact_context(reached)} for this model. It has "
            f"{causes(reached)}, so past that its output would be wrong. {_advice(reached)}"
        )


def _advice(faults: Sequence[Fault]) -> str:
    if all(fault.patch for fault in faults):
        return (
            "ct2stream.load patches that. To wrap it, convert it with ct2stream, and load the "
            "tokenizer from the converted folder."
        )
    usual = "Use less context, or another model." if faults[0].limit else "Use another model."
    return faults[0].advice or usual


def text_config(config: RawConfig, side: str = "decoder") -> RawConfig:
    """Return the part of the configuration that describes one stack of layers."""
    for name in (side, "text_config"):
        if isinstance(config.get(name), dict):
            config = config[name]
    return config


def windows(config: RawConfig) -> list[int]:
    """Return each layer's sliding window, or 0 for a layer that has none."""
    family, count = config.get("model_type", ""), config.get("num_hidden_layers", 0)
    qwen, gemma = family in ("qwen2", "qwen3"), "gemma" in family and family != "gemma"
    if not (gemma or family in ("mistral", "phi3") or (qwen and config.get("use_sliding_window"))):
        return [0] * count
    window = config.get("sliding_window", None if family == "phi3" else 4096) or 0
    if config.get("layer_types") and family != "phi3":
        return [window if kind == "sliding_attention" else 0 for kind in config["layer_types"]]
    if gemma:
        pairs = family in ("gemma2", "t5_gemma_module")
        period = config.get("sliding_window_pattern") or (2 if pairs else 6)
        return [window if (i + 1) % period else 0 for i in range(count)]
    first = config.get("max_window_layers", 28) if qwen else 0
    return [window if i >= first else 0 for i in range(count)]


def _rope(config: RawConfig) -> dict[str, Any]:
    """Return the RoPE settings, under the names that transformers 5 uses."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta") or config.get("rotary_emb_base") or 1e4)
    if "long_factor" in rope:
        rope["rope_type"] = "longrope"
        rope[ORIGINAL_LENGTH] = config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH)
    return rope


def find_faults(contents: Contents, original: RawConfig) -> list[Fault]:
    """Compare model.bin with the original's configuration, which is empty if it is unknown."""
    faults: list[Fault] = []
    windowed: list[Fault] = []
    settings, is_seq2seq = contents.settings, contents.spec == "TransformerSpec"
    if settings.get("decoder/alibi"):  # A longer prompt would read past the end of the table.
        faults.append(Fault("ALiBi", _TABLE))
    for side in ("encoder", "decoder") if is_seq2seq else ("decoder",):
        config = text_config(original, side)
        wanted = windows(config)
        for index in range(contents.layers(side)):
            layer = _Attention(settings, f"{side}/layer_{index}/self_attention")
            window = layer.get("sliding_window") or 0
            own = wanted[index] if index < len(wanted) else 0
            if not is_seq2seq:
                windowed += _window(layer, window or own)
            else:
                faults += _seq2seq_window(layer, window, own, side)
            faults += _longrope(layer, config)
            faults += _plain_rope(layer, config)
            faults += _scores(layer, config)
            if side == "decoder" and config.get("model_type") == "t5_gemma_module":
                faults += _scores(_Attention(settings, f"{side}/layer_{index}/attention"), config)
        faults += _stack(settings, side, config)
        faults += _gemma4(config) if config.get("model_type") in _GEMMA4 else ()
    # A window that no context can reach is left out, since it would only slow attention down.
    limit = exact_context(fault for fault in faults if not fault.patch)
    return faults + [fault for fault in windowed if limit is None or fault.limit < limit]


@dataclass(frozen=True, slots=True)
class _Attention:
    settings: Mapping[str, Any]
    scope: str

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings.get(f"{self.scope}/{name}", default)

    def patch(self, **values: Any) -> dict[str, Any]:
        return {f"{self.scope}/{name}": value for name, value in values.items()}


def _window(layer: _Attention, window: int) -> Iterator[Fault]:
    """Without absolute_window, CTranslate2 ignores a window in a prompt, and aborts on a prefix."""
    if window and not layer.get("absolute_window"):
        patch = layer.patch(sliding_window=np.int32(window), absolute_window=np.int8(1))
        patch["decoder/sliding_window"] = np.int32(0)
        yield Fault(f"a sliding window of {window}", window, patch)


def _seq2seq_window(layer: _Attention, stored: int, own: int, side: str) -> Iterator[Fault]:
    """CTranslate2 has no sliding window for an encoder-decoder, so the context must end there."""
    merged = layer.settings.get("decoder/layer_0/self_attention/merged_encoder_attention")
    for window in filter(None, [stored, own]):
        # T5Gemma 2 centres it on each token.
        reach = (window + 1) // 2 if merged and side == "encoder" else window
        yield Fault(f"a sliding window of {window} in its {side}", reach)


def _longrope(layer: _Attention, config: RawConfig) -> Iterator[Fault]:
    """Once its table outgrows the original length, CTranslate2 keeps using the long factors."""
    short, original = layer.get("rotary_scaling_short_factor"), layer.get(ORIGINAL_LENGTH)
    if short != layer.get("rotary_scaling_long_factor"):
        # Keep these names and their order, since a patched copy's fingerprint includes them.
        factors = np.array(short, np.float32)
        patch = layer.patch(rotary_scaling_long_factor=factors, rotary_scaling_short_factor=factors)
        yield Fault("LongRoPE", _TABLE if original >= _TABLE else 0, patch)
        yield Fault("LongRoPE", original)
    # If both lengths are set, CTranslate2 also scales the rotated channels by its own formula.
    if original and (longest := layer.get("max_position_embeddings")):
        gain, rope = longrope_gain(longest // original, original), _rope(config)
        wanted = gain if short else 1.0
        if rope["rope_type"] == "longrope":
            factor = rope.get("factor") or longest / original
            wanted = rope.get("attention_factor") or longrope_gain(factor, original)
        if abs(gain - wanted) > 1e-4:
            patch = layer.patch(max_position_embeddings=np.int32(0))
            if short:
                patch |= layer.patch(
                    queries_scale=np.float32(wanted**2 / math.sqrt(2 * len(short)))
                )
            partial = short and layer.get("rotary_dim")
            yield Fault("a custom attention factor", 0, {} if partial else patch)


def _plain_rope(layer: _Attention, config: RawConfig) -> Iterator[Fault]:
    if config.get("model_type") not in _PLAIN_ROPE or layer.get("rotary_dim") is None:
        return
    rope = _rope(config)
    kind, theta = rope["rope_type"], rope["rope_theta"]
    if layer.get("rotary_base", 1e4) == 1e4 != theta:
        yield Fault(f"a rope_theta of {theta:g}", 0, layer.patch(rotary_base=np.float32(theta)))
    if kind not in ("default", "dynamic") and layer.get("rotary_scaling_type") is None:
        patch = layer.patch(**linear_scaling(rope.get("factor") or 1))
        yield Fault(f"{kind} RoPE scaling", 0, patch if kind == "linear" else {})


def _scores(layer: _Attention, config: RawConfig) -> Iterator[Fault]:
    scalar = config.get("query_pre_attn_scalar")
    if scalar not in (None, config.get("head_dim", 256)) and layer.get("queries_scale") is None:
        yield Fault("query_pre_attn_scalar", 0, layer.patch(queries_scale=np.float32(scalar**-0.5)))
    cap = config.get("attn_logit_softcapping")
    if cap and config.get("model_type") == "gemma2" and not layer.get("attn_logit_softcapping"):
        yield Fault("soft-capping", 0, layer.patch(attn_logit_softcapping=np.float32(cap)))


def _stack(settings: Mapping[str, Any], side: str, config: RawConfig) -> Iterator[Fault]:
    family, rope = config.get("model_type", ""), _rope(config)
    name = config.get(_ACTIVATION_NAMES.get(family, ""))
    if name and (number := ACTIVATIONS.get(name)) != settings.get(f"{side}/activation", number):
        patch = {} if number is None else {f"{side}/activation": np.int8(number)}
        yield Fault(f"the activation {name}", 0, patch)
    cap = config.get("final_logit_softcapping")
    if cap and family == "gemma2" and not settings.get("decoder/final_logit_softcapping"):
        yield Fault("soft-capping", 0, {"decoder/final_logit_softcapping": np.float32(cap)})
    # Past these lengths, the frequencies depend on how long the text is.
    if rope["rope_type"] == "dynamic":
        yield Fault("dynamic RoPE", config.get("max_position_embeddings", _TABLE))
    elif rope["rope_type"] == "longrope" and rope[ORIGINAL_LENGTH]:
        yield Fault("LongRoPE", rope[ORIGINAL_LENGTH])


def _gemma4(config: RawConfig) -> Iterator[Fault]:
    """CTranslate2 supports none of these. E2B and E4B have the first two, and 26B-A4B the last."""
    default = 256 if config.get("model_type") == "gemma4_text" else 0
    advice = "Of the Gemma 4 models, use 12B or 31B, which work."
    if config.get("hidden_size_per_layer_input", default):
        yield Fault("embeddings for each layer", 0, advice=advice)
    if config.get("num_kv_shared_layers"):
        yield Fault("layers that share keys and values", 0, advice=advice)
    if config.get("enable_moe_block"):
        yield Fault("a mixture of experts", 0, advice=advice)


def unconvertible(original: RawConfig) -> str | None:
    """Name what CTranslate2's converter lacks for this model, to follow the words `has no`."""
    config = text_config(original)
    family, kind = config.get("model_type"), _rope(config)["rope_type"]
    if family in _SCALINGS and kind not in ("default", *_SCALINGS[family]):
        return f"{kind} RoPE scaling"
    if family == "qwen3_5_text" and original.get("quantization_config"):
        return "way to read its quantized weights"
    return None


def likely_faults(original: RawConfig) -> list[Fault]:
    """Predict from the configuration alone what faults CTranslate2's converter would leave."""
    config = text_config(original)
    family, rope = config.get("model_type", ""), _rope(config)
    settings: dict[str, Any] = {"decoder/alibi": family in ("bloom", "mpt") or config.get("alibi")}
    if family in _LLAMAS:
        settings["decoder/activation"] = ACTIVATIONS["silu"]
    layer: dict[str, Any] = {
        "rotary_dim": 0,
        "merged_encoder_attention": original.get("model_type") == "t5gemma2",
    }
    if family in ("gemma2", "gemma3_text"):  # The converter handles their special settings.
        layer |= dict.fromkeys(["absolute_window", "queries_scale", "attn_logit_softcapping"], 1)
        settings["decoder/final_logit_softcapping"] = 1
    if family == "phi3" and rope["rope_type"] == "longrope":
        layer |= {f"rotary_scaling_{n}_factor": rope[f"{n}_factor"] for n in ("short", "long")}
        layer[ORIGINAL_LENGTH] = rope[ORIGINAL_LENGTH]
    shapes: dict[str, tuple[int, ...]] = {}
    for side in ("encoder", "decoder"):
        for index in range(text_config(original, side).get("num_hidden_layers", 1)):
            scope = f"{side}/layer_{index}/self_attention"
            settings |= {f"{scope}/{name}": value for name, value in layer.items()}
            shapes[f"{scope}/linear_0/weight"] = ()
    spec = "TransformerSpec" if "encoder" in original else "TransformerDecoderSpec"
    return find_faults(Contents(spec, shapes, settings), original)
