"""Gemma scales its embeddings, and adds 1 to its norms' weights. Since Gemma 2, it also has a norm
after each block, and a sliding window in some layers."""

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan, module
from ct2stream.convert.direct.families.llama import add_qk_norms, add_windows, head_size, like_llama
from ct2stream.convert.direct.rope import Rope, read_rope


def _gemma(config: Config, rope: Rope | None = None) -> Plan:
    config.defaults(max_position_embeddings=8192, head_dim=256, tie_word_embeddings=True)
    plan = like_llama(config, "q k v o" if config.get("attention_bias") else "", rope)
    plan.stack.embedding_scale = config.size("hidden_size") ** 0.5
    return plan


def _sandwich(config: Config, plan: Plan) -> Plan:
    stack, width = plan.stack, config.size("hidden_size")
    stack.activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    stack.softcap = config.optional("final_logit_softcapping")
    for i, layer in enumerate(stack.layers):
        layer.attention_scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        layer.tensors["after_attention_norm"] = layer.tensors["mlp_norm"]
        layer.tensors |= module("mlp_norm", f"layers.{i}.pre_feedforward_layernorm", width)
        layer.tensors |= module("after_mlp_norm", f"layers.{i}.post_feedforward_layernorm", width)
    return plan


def _add_one_to_norms(plan: Plan) -> Plan:
    for tensors in (plan.stack.tensors, *(layer.tensors for layer in plan.stack.layers)):
        tensors |= {role: w.plus(1) for role, w in tensors.items() if role.endswith("norm")}
    return plan


def gemma(config: Config) -> Plan:
    config.defaults(num_key_value_heads=16, hidden_act="gelu")
    config.require(hidden_activation="gelu_pytorch_tanh")
    plan = _gemma(config)
    if plan.stack.activation == "gelu":  # which the first releases wrote by mistake
        plan.stack.activation = "gelu_pytorch_tanh"
    return _add_one_to_norms(plan)


def gemma2(config: Config) -> Plan:
    config.defaults(num_key_value_heads=4, sliding_window=4096)
    config.defaults(final_logit_softcapping=30, attn_logit_softcapping=50)
    config.ignore("sliding_window_size")
    plan = _sandwich(config, _gemma(config))
    add_windows(config, plan, lambda i: i % 2 == 0)
    for layer in plan.stack.layers:
        layer.softcap = config.optional("attn_logit_softcapping")
    return _add_one_to_norms(plan)


def gemma3(config: Config) -> Plan:
    # The image models leave out every field that is at its default.
    config.defaults(vocab_size=262208, hidden_size=2304, intermediate_size=9216, head_dim=256)
    config.defaults(num_hidden_layers=26, num_attention_heads=8, num_key_value_heads=4)
    config.defaults(max_position_embeddings=131072, sliding_window=4096)
    both = config.section("rope_parameters")
    far, near = both.section("full_attention"), both.section("sliding_attention")
    both.check_all_read()
    if config.get("rope_scaling"):
        theta, far = far.get("rope_theta"), config.section("rope_scaling")
        far.defaults(**{"rope_theta": theta} if theta else {})
    far.defaults(rope_theta=config.number("rope_theta", 1e6))
    near.defaults(rope_theta=config.number("rope_local_base_freq", 1e4))
    plan = _sandwich(config, _gemma(config, read_rope(config, far, head_size(config))))
    pattern = config.size("sliding_window_pattern", 6)
    add_windows(config, plan, lambda i: (i + 1) % pattern != 0)
    add_qk_norms(plan)
    for layer in plan.stack.layers:
        layer.rope = read_rope(config, near, head_size(config)) if layer.window else layer.rope
    return _add_one_to_norms(plan)


def gemma3_with_images(config: Config) -> Plan:
    """Only the text part is converted."""
    config.ignore("vision_config|mm_tokens_per_image")
    text = config.section("text_config")
    text.defaults(tie_word_embeddings=config.get("tie_word_embeddings", True))
    text.require(final_logit_softcapping=None)  # transformers would ignore it
    plan = gemma3(text)
    text.check_all_read()
    plan.unused += r"|(vision_tower|multi_modal_projector)\..*"
    return plan
