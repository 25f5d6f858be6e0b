"""Tokenizers and chat templates that speak each format of tool calls."""

import functools
import json
import pydoc_data.topics
from types import SimpleNamespace

import tokenizers

from ct2stream.chat.dialect import Dialect
from ct2stream.events import TextDelta
from ct2stream.text.vocabulary import Vocabulary

END = "<|end|>"
MARKERS = "<think> </think> <tool_call> </tool_call> <|python_tag|> <|tool_call|>".split()
MARKERS += ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|/tool_call|>"]
# A marker may be a special token, an added token that is not special, or several ordinary ones.
KINDS = ["special", "added", "spelled"]
# As much of each family's template as its format is known by.
TEMPLATES = {
    "hermes": '<tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>',
    "llama3": '<|start_header_id|> {"name": ..., "parameters": ...}',
    "mistral": "[TOOL_CALLS] name [ARGS]",
    "mistral-ids": "[TOOL_CALLS] name [CALL_ID] id [ARGS]",
    "mistral-array": "[TOOL_CALLS][",
    "granite3": "<|start_of_role|> respond with <|tool_call|>",
    "qwen3_coder": "<tool_call>\n<function=name>\n<parameter=key>",
    "pythonic": "<|start_header_id|> [func_name1(key=value)]",
    "phi4_mini": "<|tool|> tools <|/tool|>",
}


def in_xml(name, arguments):
    """As Qwen's templates write a call: JSON for what nests, and Python's str for the rest."""
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = json.dumps(value) if isinstance(value, dict | list) else str(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def in_python(name, arguments, spell=repr):
    return f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


@functools.cache
def backend(kind):
    trained = tokenizers.ByteLevelBPETokenizer()
    text = [pydoc_data.topics.topics["dict"], '{"name": "a", "arguments": {"b": [1]}}\n' * 9]
    trained.train_from_iterator(text, 400, 2, False, [END])
    if kind != "spelled":
        trained.add_tokens([tokenizers.AddedToken(m, special=kind == "special") for m in MARKERS])
    if kind == "joined":  # as Qwen's tokenizer joins a line feed to the punctuation before it
        trained.add_tokens([".\n"])
    return tokenizers.Tokenizer.from_str(trained.to_str())


def encode(kind, text):
    return backend(kind).encode(text).ids


def dialect(kind, template="", reply_format=None, **attributes):
    tokenizer = SimpleNamespace(chat_template=TEMPLATES.get(str(template), template), **attributes)
    return Dialect(tokenizer, Vocabulary(backend(kind)), reply_format)


def read(dialect, ids, prompt_ids=(), **options):
    """The reply, its pieces of text and its events, as the engine would gather them."""
    defaults = {"stop": (), "boundary": "word", "skip_special_tokens": True, "toolset": None}
    options = {**defaults, "constrained": False, "continues": False, **options}
    reply = dialect.open(prompt_ids=prompt_ids, **options)
    outputs = [reply.push(token) for token in ids if not reply.stopped] + [reply.flush()]
    events = [
        e
        for text, some in outputs
        for e in ([TextDelta(text)] * bool(text) if some is None else some)
    ]
    return reply, [text for text, _ in outputs if text], events
