"""Qwen2 and 2.5 have biases on the queries, keys and values. Qwen3 has norms instead."""

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan
from ct2stream.convert.direct.families.llama import add_qk_norms, add_windows, like_llama


def _qwen(config: Config, biased: str) -> Plan:
    config.defaults(max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
    plan = like_llama(config, biased)
    windowed = bool(config.get("use_sliding_window") and config.get("sliding_window"))
    add_windows(config, plan, lambda i: windowed and i >= config.get("max_window_layers", 28))
    return plan


def qwen2(config: Config) -> Plan:
    return _qwen(config, "q k v")


def qwen3(config: Config) -> Plan:
    config.defaults(head_dim=128)
    plan = _qwen(config, "q k v o" if config.get("attention_bias") else "")
    add_qk_norms(plan)
    return plan
