"""Llama, and the layout that most decoders since have taken from it."""

from collections.abc import Callable

from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.direct.declaration import Layer, Plan, Stack, module, weight
from ct2stream.convert.direct.rope import Rope, read_rope, rope_settings


def llama(config: Config) -> Plan:
    config.defaults(max_position_embeddings=2048)
    plan = like_llama(config, biases(config))
    config.ignore("is_llama_config")
    config.each_layer("layer_types", ["full_attention"] * len(plan.stack.layers), "full_attention")
    return plan


def biases(config: Config) -> str:
    attention, mlp = config.get("attention_bias"), config.get("mlp_bias")
    return f"{'q k v o' if attention else ''} {'gate up down' if mlp else ''}"


def head_size(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def like_llama(config: Config, biased: str = "", rope: Rope | None = None) -> Plan:
    """`biased` names the roles that have a bias."""
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, size = config.size("num_attention_heads"), head_size(config)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise NotUnderstood("its num_key_value_heads does not divide its num_attention_heads")
    if rope is None:
        settings = rope_settings(config)
        settings.require(partial_rotary_factor=1)
        rope = read_rope(config, settings, size)
    # Configurations copy these from related models. They matter only in a family that reads them.
    config.ignore("attention_bias|mlp_bias|sliding_window|max_window_layers")
    shapes = {
        "self_attn.q": (heads * size, width),
        "self_attn.k": (kv_heads * size, width),
        "self_attn.v": (kv_heads * size, width),
        "self_attn.o": (width, heads * size),
        "mlp.gate": (inner, width),
        "mlp.up": (inner, width),
        "mlp.down": (width, inner),
    }

    def layer(at: str) -> Layer:
        tensors = module("attention_norm", f"{at}.input_layernorm", width)
        tensors |= module("mlp_norm", f"{at}.post_attention_layernorm", width)
        for path, shape in shapes.items():
            role = path.split(".")[1]
            tensors |= module(role, f"{at}.{path}_proj", *shape, bias=role in biased.split())
        return Layer(tensors, size**-0.5, rope)

    # As in transformers, a stored output matrix is used even if the embeddings are said to be tied.
    tied = "embed_tokens.weight lm_head.weight" if config.get("tie_word_embeddings") else ""
    tensors = {
        "embeddings": weight(f"embed_tokens.weight {tied}", config.size("vocab_size"), width),
        "norm": weight("norm.weight", width),
        "output": weight(f"lm_head.weight {tied}", config.size("vocab_size"), width),
    }
    layers = [layer(f"layers.{i}") for i in range(config.size("num_hidden_layers"))]
    stack = Stack(tensors, layers, heads, kv_heads, size, config.activation("hidden_act", "silu"))
    return Plan(stack, config.number("rms_norm_eps", 1e-6), config.size("max_position_embeddings"))


def add_windows(config: Config, plan: Plan, slides: Callable[[int], bool]) -> None:
    """`slides` says which layers have the window, in a model that lists no layer_types."""
    layers, kinds = plan.stack.layers, ("full_attention", "sliding_attention")
    listed = config.each_layer(
        "layer_types", [kinds[slides(i)] for i in range(len(layers))], *kinds
    )
    for layer, kind in zip(layers, listed, strict=True):
        if kind == "sliding_attention":
            layer.window = config.size("sliding_window")


def add_qk_norms(plan: Plan) -> None:
    for i, layer in enumerate(plan.stack.layers):
        for role in ("q_norm", "k_norm"):
            layer.tensors |= module(role, f"layers.{i}.self_attn.{role}", plan.stack.head_size)
