"""Messages, and chat templates that each have a habit of public ones."""

import tokenizers
import transformers


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments='{"city": "Zürich"}', id="1"):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


ASK, ANSWER = say("user", "Weather?"), say("assistant", "Sunny.")
CALL, RESULT = say("assistant", None, tool_calls=[call()]), say("tool", "Sun", tool_call_id="1")
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tell it."}}

ASSISTANT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOLS = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: "
    "{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
)


def chatml(turn, before=TOOLS, when="true"):
    """A template that writes `turn` for each message `m`."""
    return (
        f"{before}{{% for m in messages %}}{{% if {when} %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{turn}<|im_end|>\n{{% endif %}}{{% endfor %}}{ASSISTANT}"
    )


def with_calls(arguments="{{ c.function.arguments | tojson }}", first="", before=TOOLS):
    call = f'<tool_call>\n{{"name": "{{{{ c.function.name }}}}", "arguments": {arguments}}}\n'
    calls = f"{{% for c in m.tool_calls %}}{call}</tool_call>{{% endfor %}}"
    return chatml(f"{first}{{{{ m.content }}}}{calls}", before)


CALLING = with_calls()
# Keeps the reasoning of the turn in progress only.
THINKING = with_calls(
    first="{% if m.reasoning_content and 'user' not in messages[loop.index0:] | map(attribute="
    "'role') %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
)
ONE_CALL = with_calls(
    first="{% if 'tool_calls' in m and m.tool_calls | length != 1 %}"
    "{{ raise_exception('One call only') }}{% endif %}"
)
KNOWN_ROLES = chatml("{{ m.content }}", "", when="m.role in ['system', 'user', 'assistant']")
# Moves the system message to the last message, and loses it unless that is the user's.
MOVING_SYSTEM = with_calls(
    first="{% if loop.last and m.role == 'user' %}{{ system }}\n\n{% endif %}",
    before="{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set messages = messages[1:] if system else messages %}",
)
# Reads a system message only at the start.
FIRST_SYSTEM = with_calls().replace("{% if true %}", "{% if loop.first or m.role != 'system' %}")
_BY_TURNS = (
    "{% set n = namespace(turn=0) %}{% for m in messages %}"
    "{% if m.role != 'tool' and not m.tool_calls and (m.role != 'system' or not loop.first) %}"
    "{% if m.role != ['user', 'assistant'][n.turn % 2] %}{{ raise_exception('By turns') }}"
    "{% endif %}{% set n.turn = n.turn + 1 %}{% endif %}"
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Id') }}"
    "{% endif %}{% endfor %}"
)
ALTERNATING = _BY_TURNS + with_calls()
NO_SYSTEM = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + ALTERNATING
IN_XML = chatml(
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>{{ '' if loop.last else '\n' }}{% endfor %}"
)
IN_PYTHON = chatml(
    "{{ m.content }}{% if m.tool_calls %}[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for key, value in c.function.arguments | items %}{{ key }}={{ value | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}){{ ']' if loop.last else ', ' }}{% endfor %}"
    "{% endif %}",
    TOOLS.replace("in <tool_call> tags", "as [func_name1(key=value)]"),
)
# Takes its tools from a message, as text, and writes no calls.
TOOLS_IN_SYSTEM = chatml(
    "{{ m.content }}{% set message = m %}"
    "{% if 'tools' in m %}<|tool|>{{ '' + message['tools'] }}<|/tool|>{% endif %}",
    before="",
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)


def tagged(source):
    """The tiny model's tokenizer, in which tags are added tokens but not special ones."""
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.add_special_tokens(["<|tool_call|>", "<|end|>", "<turn>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
