"""Deciding from model.bin's variables whether the accelerator can page a model's KV cache."""

import re

from ct2stream.config import AttentionLayer
from ct2stream.convert.weights import Contents

_SELF_ATTENTION = re.compile(r"decoder/layer_(\d+)/self_attention/(.*)")
# Paging is safe with these variables. Each belongs to an operation that handles one token at a
# time, or to one that the accelerator replaces.
_KNOWN = re.compile(
    r"""decoder/(
        num_heads | pre_norm | activation | alignment_\w+ | scale_(embeddings|outputs)
        | scale_alibi | alibi_use_positive_positions  # These do nothing without alibi.
        | sliding_window | final_logit_softcapping | position_encodings/encodings
        | (embeddings|projection|project_in|project_out|layer_norm|layernorm_embedding)/\w+
        | layer_\d+/(
            layer_scalar | \w+_layer_norm/\w+ | ffn/(layer_norm|linear_(0|0_noact|1))/\w+
            | self_attention/(
                (layer_norm|[qkv]_norm|linear_[01])/\w+
                | rotary_\w+ | (original_)?max_position_embeddings
                | queries_scale | head_dim | num_heads_kv | multi_query
                | sliding_window | absolute_window | attn_logit_softcapping
            )
        )
    )""",
    re.VERBOSE,
)


def paged_layers(contents: Contents) -> list[AttentionLayer]:
    """Return the attention layers, or [] if paging cannot work, as with ALiBi or an encoder."""
    shapes, settings = contents.shapes, contents.settings
    unknown = (name for name in shapes if not _KNOWN.fullmatch(name))
    # The accelerator has no int16, which is the only type whose scale is a scalar.
    if (
        any(settings.get(name, True) for name in unknown)
        or "decoder/projection/weight_scale" in settings
    ):
        return []

    # Describe each layer by its settings and its matrices' shapes. Equal layers have equal RoPE.
    described: list[dict[str, object]] = [{} for _ in range(contents.layers("decoder"))]
    for found in filter(None, map(_SELF_ATTENTION.fullmatch, shapes)):
        described[int(found[1])][found[2]] = settings.get(found[0], shapes[found[0]])
    layers = []
    for index, own in enumerate(described):
        # CTranslate2 would switch every request to the long factors once any was long enough.
        if own.get("rotary_scaling_long_factor") != own.get("rotary_scaling_short_factor"):
            return []
        scope = f"decoder/layer_{index}/self_attention"
        # One matrix makes the queries, the keys and the values.
        queries = shapes[f"{scope}/linear_1/weight"][1]
        width = (shapes[f"{scope}/linear_0/weight"][0] - queries) // 2
        window = settings.get(f"{scope}/sliding_window", 0)
        layers.append(AttentionLayer(width, window, described.index(own)))
    return layers
