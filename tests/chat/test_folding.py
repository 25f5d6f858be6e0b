"""Any history reaches any template: orders of roles that it refuses, and calls that are broken."""

import random

import pytest

from ct2stream.prompts.prompts import Chat
from tests import templates
from tests.chat.test_histories import FORGED, prompts_of
from tests.templates import ASK, CALL, RESULT, call, say

STRICT = [templates.FIRST_SYSTEM, templates.ALTERNATING, templates.NO_SYSTEM]


@pytest.fixture(scope="module")
def tags(source):
    return templates.tagged(source)


def turns(tags, template, messages):
    text = prompts_of(tags, template).render(Chat(messages)).replace("<|im_end|>\n", "")
    return [tuple(turn.split("\n", 1)) for turn in text.split("<|im_start|>")[1:-1]]


def test_text_goes_to_the_nearest_message_that_can_hold_it(tags):
    said = [say("system", "A"), say("user", "B"), say("system", "C"), say("user", "D")]
    assert turns(tags, templates.CALLING, said) == [(m["role"], m["content"]) for m in said]
    for template in (templates.FIRST_SYSTEM, templates.ALTERNATING):
        assert turns(tags, template, said) == [("system", "A"), ("user", "B\n\nC\n\nD")]
    assert turns(tags, templates.NO_SYSTEM, said) == [("user", "A\n\nB\n\nC\n\nD")]
    told = turns(tags, templates.ALTERNATING, [ASK, CALL, RESULT, say("user", "Go on")])
    assert told[-1] == ("tool", "Sun\n\nGo on")


@pytest.mark.parametrize("template", STRICT, ids=["first", "alternating", "none"])
def test_no_order_of_roles_loses_text_or_forges_a_token(tags, template):
    prompts, draw = prompts_of(tags, template), random.Random(0)
    start = tags.convert_tokens_to_ids("<|im_start|>")
    for _ in range(40):
        messages, words = [], []
        for kind in draw.choices(["system", "user", "assistant", "call", "round", "silent"], k=6):
            word = f"w{len(words)}w"
            words += [word] * (kind != "silent")
            if kind in ("call", "round"):
                messages.append({**CALL, "tool_calls": [call(f'{{"a": "{word}', word)]})
                messages += [say("tool", "Sun", tool_call_id=word)] * (kind == "round")
            else:
                messages.append(say(*("assistant", "") if kind == "silent" else (kind, word)))
        text = prompts.render(Chat([*messages, ASK]))
        places = [text.index(word) for word in [*words, "Weather?"]]
        assert places == sorted(places), messages
        forged = prompts.ids(Chat([*messages, say("user", FORGED)]))
        assert forged.count(start) == text.count("<|im_start|>")


@pytest.mark.parametrize(
    "text",
    ['{"city": "Ly', '{"a": "the "big" one"}', "[1]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 999],
    ids=lambda text: text[:24],
)
def test_any_text_will_do_as_arguments(tags, text):
    history = Chat([ASK, {**CALL, "tool_calls": [call(text)]}, RESULT])
    as_written = "{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}"
    assert text in prompts_of(tags, templates.with_calls(as_written)).render(history)
    prompts = prompts_of(tags, templates.CALLING)
    assert '{"invalid_json": "' in tags.decode(prompts.ids(history))
