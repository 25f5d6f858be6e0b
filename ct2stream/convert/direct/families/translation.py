"""BART, Marian (Opus-MT), and M2M100 with NLLB: the original transformer, with shared names."""

from dataclasses import replace

import numpy as np

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Layer, Plan, Stack, Weight, module, weight

_TIED = "shared.weight decoder.embed_tokens.weight encoder.embed_tokens.weight lm_head.weight"
_POSITIONS = "embed_positions.weight"
_NEVER = -1e4  # a logit that bans a token, and still fits in float16


def _sinusoids(first: int, count: int, width: int, steps: int) -> Weight:
    """Make a table of positions, whose frequencies fall to 1/10,000 over `steps` channels."""
    angles = np.outer(np.arange(first, first + count), 1e4 ** -(np.arange(width // 2) / steps))
    table: Array = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
    return weight(_POSITIONS, *table.shape, default=table)


def _stack(config: Config, side: str, positions: Weight, pre_norm: bool) -> Stack:
    width, inner = config.size("d_model"), config.size(f"{side}_ffn_dim")
    heads = config.size(f"{side}_attention_heads")
    attentions = [("attention", "", "self_attn"), ("cross", "cross_", "encoder_attn")]

    def layer(at: str) -> Layer:
        tensors = module("mlp_norm", f"{at}.final_layer_norm", width, bias=True)
        tensors |= module("up", f"{at}.fc1", inner, width, bias=True)
        tensors |= module("down", f"{at}.fc2", width, inner, bias=True)
        for norm, prefix, name in attentions if side == "decoder" else attentions[:1]:
            tensors |= module(f"{norm}_norm", f"{at}.{name}_layer_norm", width, bias=True)
            for role, part in zip("qkvo", ("q", "k", "v", "out"), strict=True):
                tensors |= module(
                    prefix + role, f"{at}.{name}.{part}_proj", width, width, bias=True
                )
        return Layer(tensors, (width // heads) ** -0.5)

    table = (config.size("vocab_size"), width)
    tied = _TIED if config.get("tie_word_embeddings", True) else ""
    tensors = {
        "embeddings": weight(f"{side}.embed_tokens.weight {tied}", *table),
        "positions": replace(positions, names=(f"{side}.{_POSITIONS}",)),
    }
    if pre_norm:
        tensors |= module("norm", f"{side}.layer_norm", width, bias=True)
    if side == "decoder":
        tensors["output"] = weight(f"lm_head.weight {tied}", *table)
    layers = [layer(f"{side}.layers.{i}") for i in range(config.size(f"{side}_layers"))]
    activation = config.activation("activation_function", "relu" if pre_norm else "gelu")
    scale = width**0.5 if config.get("scale_embedding", pre_norm) else 1.0
    return Stack(tensors, layers, heads, heads, width // heads, activation, scale, pre_norm)


def _plan(config: Config, positions: Weight, pre_norm: bool) -> Plan:
    config.require(is_encoder_decoder=True)
    config.ignore("num_hidden_layers")
    encoder, decoder = (
        _stack(config, side, positions, pre_norm) for side in ("encoder", "decoder")
    )
    start = config.get("decoder_start_token_id")
    unused = r"shared\.weight|.*\.embed_positions\.weights"
    return Plan(decoder, 1e-5, positions.count, encoder, start, unused, smoothed=False)


def _logits_bias(config: Config) -> Weight:
    size = config.size("vocab_size")
    return weight("final_logits_bias", 1, size, default=np.zeros((1, size), np.float32))


def _older_fields(config: Config, is_bart: bool) -> None:
    """Check the fields that remain from when transformers had one class for BART and Marian."""
    config.require(normalize_embedding=is_bart, static_position_embeddings=not is_bart)
    config.require(normalize_before=False, add_final_layer_norm=False)
    config.require(do_blenderbot_90_layernorm=False)
    config.ignore("add_bias_logits|extra_pos_embeddings|force_bos_token_to_be_generated")


def bart(config: Config) -> Plan:
    config.defaults(decoder_start_token_id=2)
    _older_fields(config, is_bart=True)
    config.ignore("eos_token_ids|replacing_rate|student_.*_layers")
    count, width = config.size("max_position_embeddings", 1024), config.size("d_model")
    positions = replace(weight(_POSITIONS, count + 2, width), rows=slice(2, None))
    plan = _plan(config, positions, pre_norm=False)
    for side, stack in (("encoder", plan.encoder), ("decoder", plan.stack)):
        if stack:
            name = f"{side}.layernorm_embedding"
            stack.tensors |= module("embeddings_norm", name, width, bias=True)
    plan.stack.tensors["output_bias"] = _logits_bias(config)
    return replace(plan, unused=rf"{plan.unused}|(en|de)coder\.version")


def marian(config: Config) -> Plan:
    size, width = config.size("vocab_size"), config.size("d_model")
    config.defaults(pad_token_id=size - 1, decoder_start_token_id=size - 1)
    config.require(share_encoder_decoder_embeddings=True, decoder_vocab_size=size)
    _older_fields(config, is_bart=False)
    positions = _sinusoids(0, config.size("max_position_embeddings", 1024), width, width // 2)
    plan = _plan(config, positions, pre_norm=False)
    # The model was trained without the padding token, and transformers never generates it.
    ban = np.where(np.arange(size) == config.get("pad_token_id"), _NEVER, 0)
    plan.stack.tensors["output_bias"] = _logits_bias(config).plus(ban)
    return plan


def m2m100(config: Config) -> Plan:
    config.defaults(decoder_start_token_id=2)
    count, width = config.size("max_position_embeddings", 1024), config.size("d_model")
    positions = _sinusoids(config.get("pad_token_id", 1) + 1, count, width, width // 2 - 1)
    return _plan(config, positions, pre_norm=True)
