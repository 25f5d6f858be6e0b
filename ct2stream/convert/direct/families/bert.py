"""BERT-style encoders, which have a norm after the embeddings and after each residual sum."""

from dataclasses import replace

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Layer, Plan, Stack, Weight, module, weight

# The pre-training heads, and the classifiers, which modules.py reads.
_UNUSED = r"(cls|lm_head|vocab_\w+|pooler|(pre_)?classifier)\..*|embeddings\.\w+_ids"
# Each role's name, for the layer whose number fills the braces.
_BERT = {
    "q": "encoder.layer.{}.attention.self.query",
    "k": "encoder.layer.{}.attention.self.key",
    "v": "encoder.layer.{}.attention.self.value",
    "o": "encoder.layer.{}.attention.output.dense",
    "attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "mlp_norm": "encoder.layer.{}.output.LayerNorm",
}
_MPNET = _BERT | {
    **{role: "encoder.layer.{}.attention.attn." + role for role in "qkvo"},
    "attention_norm": "encoder.layer.{}.attention.LayerNorm",
}
_DISTILBERT = {
    **{role: "layer.{}.attention." + f"{role}_lin" for role in "qkv"},
    "o": "layer.{}.attention.out_lin",
    "attention_norm": "layer.{}.sa_layer_norm",
    "up": "layer.{}.ffn.lin1",
    "down": "layer.{}.ffn.lin2",
    "mlp_norm": "layer.{}.output_layer_norm",
}


def _norm(role: str, name: str, width: int) -> dict[str, Weight]:
    """Checkpoints that came from TensorFlow name these gamma and beta."""
    return {
        role: weight(f"{name}.weight {name}.gamma", width),
        f"{role}_bias": weight(f"{name}.bias {name}.beta", width),
    }


def _table(config: Config, name: str, rows: int) -> Weight:
    return weight(f"embeddings.{name}_embeddings.weight", rows, config.size("hidden_size"))


def _like_bert(config: Config, names: dict[str, str], first_position: int) -> Plan:
    config.require(position_embedding_type="absolute")
    config.ignore("directionality|pooler_.*|tie_word_embeddings|sbert_ce_.*|sentence_transformers")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    inner, count = config.size("intermediate_size"), config.size("max_position_embeddings", 512)
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (inner, width), "down": (width, inner)}

    def layer(index: int) -> Layer:
        tensors: dict[str, Weight] = {}
        for role, shape in shapes.items():
            tensors |= module(role, names[role].format(index), *shape, bias=True)
        for role in ("attention_norm", "mlp_norm"):
            tensors |= _norm(role, names[role].format(index), width)
        return Layer(tensors, (width // heads) ** -0.5)

    tensors = {
        "embeddings": _table(config, "word", config.size("vocab_size")),
        "positions": replace(_table(config, "position", count), rows=slice(first_position, None)),
        **_norm("embeddings_norm", "embeddings.LayerNorm", width),
    }
    layers = [layer(i) for i in range(config.size("num_hidden_layers"))]
    activation = config.activation("hidden_act", "gelu")
    stack = Stack(tensors, layers, heads, heads, width // heads, activation, pre_norm=False)
    epsilon = config.number("layer_norm_eps", 1e-12)
    return Plan(stack, epsilon, count - first_position, unused=_UNUSED, smoothed=False, pooled=True)


def bert(config: Config, first_position: int = 0) -> Plan:
    plan = _like_bert(config, _BERT, first_position)
    types = config.size("type_vocab_size", 2)
    plan.stack.tensors["token_types"] = _table(config, "token_type", types)
    return plan


def roberta(config: Config) -> Plan:
    return bert(config, first_position=config.get("pad_token_id", 1) + 1)


def mpnet(config: Config) -> Plan:
    """MPNet adds T5's relative positions to learned ones. transformers hard-codes these numbers."""
    config.require(relative_attention_num_buckets=32)
    plan = _like_bert(config, _MPNET, first_position=2)
    tensors = plan.stack.tensors
    tensors["pad_position"] = replace(tensors["positions"], rows=slice(1, 2))
    plan.stack.max_distance = 128
    table = weight("encoder.relative_attention_bias.weight", 32, plan.stack.heads)
    for layer in plan.stack.layers:
        layer.tensors["relative_positions"] = table
    return plan


def distilbert(config: Config) -> Plan:
    # Sinusoidal positions are stored in the checkpoint, just like learned ones.
    config.ignore("sinusoidal_pos_embds|tie_weights_")
    config.require(layer_norm_eps=1e-12, hidden_act=config.activation("activation", "gelu"))
    config.defaults(
        hidden_size=config.size("dim", 768),
        intermediate_size=config.size("hidden_dim", 3072),
        num_attention_heads=config.size("n_heads", 12),
        num_hidden_layers=config.size("n_layers", 6),
        hidden_act=config.activation("activation", "gelu"),
    )
    return _like_bert(config, _DISTILBERT, first_position=0)
