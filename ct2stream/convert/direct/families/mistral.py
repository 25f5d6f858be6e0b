"""Mistral: Llama with a sliding window."""

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan
from ct2stream.convert.direct.families.llama import add_windows, like_llama


def mistral(config: Config) -> Plan:
    config.defaults(max_position_embeddings=131072, sliding_window=4096, num_key_value_heads=8)
    plan = like_llama(config)
    add_windows(config, plan, lambda _: config.get("sliding_window") is not None)
    return plan
