"""GPT-2: learned positions, biases everywhere, and matrices that are stored transposed."""

from dataclasses import replace

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Layer, Plan, Stack, Weight, module, weight


def _linears(name: str, inputs: int, outputs: int, *roles: str) -> dict[str, Weight]:
    """One matrix may hold several roles, with this many outputs each."""
    counts, names = [outputs] * len(roles), [*roles, *(f"{role}_bias" for role in roles)]
    matrix = replace(weight(f"{name}.weight", inputs, sum(counts)), transposed=True)
    parts = matrix.split(*counts) + weight(f"{name}.bias", sum(counts)).split(*counts)
    return dict(zip(names, parts, strict=True))


def gpt2(config: Config) -> Plan:
    config.ignore("n_ctx|n_special|predict_special_tokens|summary_.*|reorder_and_upcast_attn")
    width, heads = config.size("n_embd"), config.size("n_head")
    inner, positions = config.size("n_inner", 4 * width), config.size("n_positions", 1024)
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0

    def layer(i: int) -> Layer:
        tensors = module("attention_norm", f"h.{i}.ln_1", width, bias=True)
        tensors |= _linears(f"h.{i}.attn.c_attn", width, width, "q", "k", "v")
        tensors |= _linears(f"h.{i}.attn.c_proj", width, width, "o")
        tensors |= module("mlp_norm", f"h.{i}.ln_2", width, bias=True)
        tensors |= _linears(f"h.{i}.mlp.c_fc", width, inner, "up")
        tensors |= _linears(f"h.{i}.mlp.c_proj", inner, width, "down")
        return Layer(
            tensors, scale / (i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1)
        )

    tied = "wte.weight" if config.get("tie_word_embeddings", True) else ""
    tensors = {
        "embeddings": weight("wte.weight", config.size("vocab_size"), width),
        "positions": weight("wpe.weight", positions, width),
        "output": weight(f"lm_head.weight {tied}", config.size("vocab_size"), width),
        **module("norm", "ln_f", width, bias=True),
    }
    layers = [layer(i) for i in range(config.size("n_layer"))]
    activation = config.activation("activation_function", "gelu_new")
    stack = Stack(tensors, layers, heads, heads, width // heads, activation)
    masks = r"h\.\d+\.attn\.(masked_)?bias"
    return Plan(stack, config.number("layer_norm_epsilon", 1e-5), positions, unused=masks)
