"""Phi-3 and Phi-4: Llama with fused matrices, and RoPE that may rotate only part of a head."""

from dataclasses import replace

import numpy as np

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan, weight
from ct2stream.convert.direct.families.llama import head_size, like_llama
from ct2stream.convert.direct.rope import read_rope, rope_settings


def phi3(config: Config) -> Plan:
    config.defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    config.defaults(rms_norm_eps=1e-5)
    config.require(full_attn_mod=1, interpolate_factor=1, lm_head_bias=False)
    settings, size = rope_settings(config), head_size(config)
    turning = int(size * settings.number("partial_rotary_factor", 1))
    renamed = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
    # transformers saves this in both places, whatever the kind of RoPE.
    for part in (config, settings):
        part.ignore("original_max_position_embeddings")
    rope = read_rope(config, settings, turning, "longrope" if renamed else None)
    plan = like_llama(config, rope=replace(rope, gain=1.0))

    stack, width, inner = plan.stack, config.size("hidden_size"), config.size("intermediate_size")
    rows = [count * size for count in (stack.heads, stack.kv_heads, stack.kv_heads)]
    # The gain applies only to the rotated channels, so it goes into the queries' weights.
    gains = np.tile(np.where(np.arange(size) < turning, rope.gain**2, 1), stack.heads)
    for i, layer in enumerate(stack.layers):
        q, k, v = weight(f"layers.{i}.self_attn.qkv_proj.weight", sum(rows), width).split(*rows)
        fused = weight(f"layers.{i}.mlp.gate_up_proj.weight", 2 * inner, width)
        gate, up = fused.split(inner, inner)
        layer.tensors.update(q=q.times(gains[:, None]), k=k, v=v, gate=gate, up=up)
        layer.window = config.size("sliding_window") if config.get("sliding_window") else None
    return plan
