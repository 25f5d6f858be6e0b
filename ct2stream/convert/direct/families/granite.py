"""Dense Granite: Llama with four multipliers."""

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan, weight
from ct2stream.convert.direct.families.llama import biases, like_llama
from ct2stream.errors import ModelLoadError


def _multiply(config: Config, plan: Plan) -> Plan:
    stack, residual = plan.stack, config.number("residual_multiplier", 1)
    stack.embedding_scale = config.number("embedding_multiplier", 1)
    stack.tensors["norm"] = stack.tensors["norm"].times(1 / config.number("logits_scaling", 1))
    for layer in stack.layers:
        layer.attention_scale = config.number("attention_multiplier", 1)
        for role in layer.tensors.keys() & {"o", "o_bias", "down", "down_bias"}:
            layer.tensors[role] = layer.tensors[role].times(residual)
    return plan


def granite3(config: Config) -> Plan:
    config.defaults(max_position_embeddings=2048)
    return _multiply(config, like_llama(config, biases(config)))


def granite4(config: Config) -> Plan:
    """Models with Mamba layers or experts have the same model_type, and are refused."""
    config.defaults(max_position_embeddings=2048, num_local_experts=8)
    config.defaults(position_embedding_type="nope")
    kinds = config.get("layer_types", ["mamba"])
    mamba = any(kind not in ("attention", "full_attention") for kind in kinds)
    if mamba or config.get("num_local_experts"):
        raise ModelLoadError(
            f"This Granite has {'Mamba layers' if mamba else 'experts'}, which CTranslate2 cannot "
            "run. Use a dense one with attention alone, such as ibm-granite/granite-4.0-350m."
        )
    config.ignore("mamba_.*|time_step_limit|.*router.*|num_experts_per_tok|init_method")
    config.require(normalization_function="rmsnorm")
    plan = like_llama(config, "q k v o" if config.get("attention_bias") else "")
    width, inner = config.size("hidden_size"), config.size("shared_intermediate_size", 1024)
    for i, layer in enumerate(plan.stack.layers):
        at, tensors = f"layers.{i}.shared_mlp", layer.tensors
        fused = weight(f"{at}.input_linear.weight", 2 * inner, width)
        tensors["gate"], tensors["up"] = fused.split(inner, inner)
        tensors["down"] = weight(f"{at}.output_linear.weight", width, inner)
        layer.rope = layer.rope if config.get("position_embedding_type") == "rope" else None
    return _multiply(config, plan)
