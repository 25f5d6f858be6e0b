"""A decoder that embeds, such as Qwen3-Embedding.

CTranslate2 returns a decoder's logits but not its hidden states. So the output matrix is replaced
by the identity, which makes the two equal.
"""

from collections.abc import Callable

import numpy as np

from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.direct.declaration import Plan, weight


def pooled_decoder(declare: Callable[[Config], Plan], config: Config) -> Plan:
    if config.get("auto_map"):
        raise NotUnderstood("it brings its own code, which may let a token see those after it")
    plan = declare(config)
    stack, width = plan.stack, plan.stack.width
    stack.tensors["output"] = weight("", width, width, default=np.eye(width, dtype=np.float32))
    stack.softcap = None
    plan.unused += r"|lm_head\.weight"
    plan.pooled = True
    return plan
