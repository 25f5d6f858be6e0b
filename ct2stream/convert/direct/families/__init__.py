"""For each `model_type`, a function that turns a `Config` into a `Plan`, and reads no weights.

To add a family:

1. Write its file here, and list it in `FAMILIES`. Most decoders are `like_llama` with changes, as
   in granite.py; for any other, start from gpt2.py or t5.py. Read each field of the `Config`,
   `ignore` it or `require` one value of it: a field that nothing has read is refused by name.
   Tensors are named without a leading `model.` or `transformer.`, and one that plays no part goes
   in `Plan.unused`. Quantizing and smoothing follow from their roles, which writer.py lists.
2. Add a tiny configuration to `CASES` in tests/convert/test_direct.py, with no setting at its
   default.
3. Add a row to converters/tiny_families.py, and run `python converters/check_families.py --write`.
"""

from collections.abc import Callable
from functools import partial

from ct2stream.convert.direct.config import Config
from ct2stream.convert.direct.declaration import Plan
from ct2stream.convert.direct.families import (
    bert,
    gemma,
    gpt2,
    granite,
    llama,
    mistral,
    phi3,
    qwen,
    smollm3,
    t5,
    translation,
)
from ct2stream.convert.direct.families.pooled import pooled_decoder

FAMILIES: dict[str, Callable[[Config], Plan]] = {
    "bart": translation.bart,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3_with_images,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "granite": granite.granite3,
    "granitemoehybrid": granite.granite4,
    "llama": llama.llama,
    "m2m_100": translation.m2m100,
    "marian": translation.marian,
    "mistral": mistral.mistral,
    "mt5": t5.mt5,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "smollm3": smollm3.smollm3,
    "t5": t5.t5,
}
ENCODERS: dict[str, Callable[[Config], Plan]] = {
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "mpnet": bert.mpnet,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    **{
        name: partial(pooled_decoder, FAMILIES[name])
        for name in ("gemma2", "gemma3_text", "llama", "mistral", "qwen2", "qwen3")
    },
}
