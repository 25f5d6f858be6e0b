"""A real Llama whose weights are set so that it speaks a script, with tools and reasoning.

Each token alone decides the next. The template ends a prompt with a cue, which starts a line.
"""

import asyncio
import itertools
from contextlib import contextmanager

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

import ct2stream
from ct2stream.server import create_app
from tests.helpers import serving
from tests.tiny import VOCABULARY, WIDTH, write_tiny

END = "<|im_end|>"
GREETING, THOUGHT, FORECAST = "Hello there, wörld.", "Let me see.", "It is sunny."
_CALL = ['\n{"name": "get_weather", "arguments": ', '{"city": ', '"Lyon"}', "}\n", "</tool_call>"]
_LINES = {
    "<|greet|>": ["Hello", " there,", " wörld.", END],
    "<|ponder|>": ["<think>", "Let me", " see.", "</think>", "Hello"],
    "<|call|>": ["<tool_call>", *_CALL, END],
    "<|report|>": ["It is", " sunny.", END],
}
# What it falls back on, likeliest first, where a grammar has led it off its lines.
_HABITS = [END, *_CALL[1:], '{"city": "Lyon"}', ' "Lyon"}']
TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{% for t in tools %}{{ t.function.name }}: {{ t.function.parameters | default({}) | tojson }}
{% endfor %}Call as <tool_call>
{"name": ..., "arguments": ...}
</tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if messages[-1].role == 'tool' %}<|report|>{% elif tools %}<|call|>
{%- elif enable_thinking %}<|ponder|>{% else %}<|greet|>{% endif %}{% endif %}"""


def write_puppet(folder):
    chains = [[cue, *line] for cue, line in _LINES.items()]
    words = list(dict.fromkeys([*itertools.chain(*chains), *_HABITS]))
    size = VOCABULARY + len(words)
    write_tiny(folder, template=TEMPLATE, vocab_size=size)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(_LINES))
    tokenizer.add_tokens([word for word in words if word not in _LINES and word != END])
    tokenizer.save(str(folder / "tokenizer.json"))

    embedding, head = np.zeros((2, size, WIDTH), np.float32)
    embedding[:, 0] = 1
    for rank, word in enumerate(reversed(_HABITS)):
        head[tokenizer.token_to_id(word), 0] = 4 + rank
    for word, following in itertools.chain(*map(itertools.pairwise, chains)):
        embedding[tokenizer.token_to_id(word), 1 + words.index(word)] = 1
        head[tokenizer.token_to_id(following), 1 + words.index(word)] = 20
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] = np.full_like(weights[name], name.endswith("norm.weight"))
    weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@contextmanager
def served_puppet(folder):
    """The model, and the URL of a server of it."""

    async def load():
        return await ct2stream.load(write_puppet(folder), quantization="float32", threads=1)

    model = asyncio.run(load())
    try:
        with serving(create_app(model, name="puppet")) as url:
            yield model, url
    finally:
        asyncio.run(model.aclose())
