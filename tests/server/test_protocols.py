"""What each protocol makes of a request, and of a reply that reasons or calls a tool."""

import json
import re

import httpx
import jsonschema
import pytest

import ct2stream
from ct2stream.server import create_app
from ct2stream.server.app import _POSTS
from ct2stream.server.generation import Generation
from tests.helpers import PATIENCE, serving
from tests.puppet import GREETING, THOUGHT, served_puppet
from tests.wire import ASKS, CHAT, HI, MESSAGES, RESPONSES, TEXT, events, named_events

CITY = {"type": "object", "properties": {"city": {"enum": ["Nice"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"name": "get_weather", "parameters": {"type": "object"}}
MAP = {"name": "get_map", "parameters": CITY, "strict": True}
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def nested(*functions):
    return [{"type": "function", "function": function} for function in functions]


def flat(*functions):
    return [{"type": "function", **function} for function in functions]


def anthropic(*functions):
    return [{**function, "input_schema": function["parameters"]} for function in functions]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with served_puppet(tmp_path_factory.mktemp("puppet")) as served:
        yield served


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served[1], timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def ask(http):
    return lambda path, **fields: http.post(path, json={**ASKS.get(path, {}), **fields})


@pytest.fixture
def chat(ask):
    """A chat's message, which must be the same whole and streamed."""

    def message(**fields):
        response = ask(CHAT, **fields)
        assert response.status_code == 200, response.text
        whole = response.json()["choices"][0]["message"]
        deltas = [e["choices"][0]["delta"] for e in events(ask(CHAT, stream=True, **fields))[:-1]]
        for name in ("content", "reasoning_content"):
            assert "".join(delta.get(name, "") for delta in deltas) == (whole.get(name) or "")
        return whole

    return message


@pytest.fixture
def prompt_of(served, ask, monkeypatch):
    """The text of the prompt that a request makes."""
    real, prompts = ct2stream.Model.chat, []

    def spy(model, messages, *, template_args, tools, **options):
        prompts.append(model.render_prompt(messages, template_args=template_args, tools=tools))
        return real(model, messages, template_args=template_args, tools=tools, **options)

    def prompt(path, **fields):
        response = ask(path, **fields)
        assert response.status_code == 200, response.text
        return prompts.pop()

    monkeypatch.setattr(ct2stream.Model, "chat", spy)
    return prompt


def test_reasoning_is_split_off_only_for_those_who_ask(chat, served):
    split = {"role": "assistant", "content": GREETING, "reasoning_content": THOUGHT}
    joined = {"role": "assistant", "content": f"<think>{THOUGHT}</think>{GREETING}"}
    assert chat(**THINK) == chat(reasoning_effort="high", separate_reasoning=False) == joined
    assert chat(**THINK, separate_reasoning=True) == chat(reasoning_effort="high") == split
    assert chat(reasoning_effort="none") == {"role": "assistant", "content": GREETING}
    with serving(create_app(served[0], separate_reasoning=True)) as url:
        reply = httpx.post(url + CHAT, json={"messages": HI, **THINK}, timeout=PATIENCE).json()
    assert reply["choices"][0]["message"] == split


def test_a_chat_streams_a_call_in_pieces(ask):
    *chunks, _ = events(ask(CHAT, tools=nested(WEATHER), stream=True))
    choices = [chunk["choices"][0] for chunk in chunks]
    first, *rest = [call for one in choices for call in one["delta"].get("tool_calls", ())]
    assert (first["index"], first["type"], first["function"]["name"]) == (
        0,
        "function",
        "get_weather",
    )
    assert rest and all(one.keys() == {"index", "function"} for one in rest) and first["id"]
    assert "".join(one["function"]["arguments"] for one in [first, *rest]) == '{"city": "Lyon"}'
    assert choices[-1]["finish_reason"] == "tool_calls"


def calls(path, reply):
    if path == CHAT:
        made = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls", ())]
    elif path == RESPONSES:
        made = [item for item in reply["output"] if item["type"] == "function_call"]
    else:
        return [(b["name"], b["input"]) for b in reply["content"] if b["type"] == "tool_use"]
    return [(call["name"], json.loads(call["arguments"])) for call in made]


ONLY_MAP = {"mode": "required", "tools": nested({"name": "get_map"})}


@pytest.mark.parametrize(
    ("path", "shape", "choice"),
    [
        (CHAT, nested, nested({"name": "get_map"})[0]),
        (CHAT, nested, {"type": "allowed_tools", "allowed_tools": ONLY_MAP}),
        (CHAT, nested, "none"),
        (RESPONSES, flat, {"type": "function", "name": "get_map"}),
        (RESPONSES, flat, {"type": "allowed_tools", **ONLY_MAP, "tools": flat(MAP)}),
        (RESPONSES, flat, "none"),
        (MESSAGES, anthropic, {"type": "tool", "name": "get_map"}),
        (MESSAGES, anthropic, {"type": "none"}),
    ],
)
def test_tool_choice(ask, path, shape, choice):
    reply = ask(path, tools=shape(WEATHER, MAP), tool_choice=choice, max_tokens=99).json()
    assert calls(path, reply) == ([] if "none" in str(choice) else [("get_map", {"city": "Nice"})])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, "Nice"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, "Nice"),
        ({"response_format": {"type": "json_object"}}, "Lyon"),
        ({"json_schema": CITY}, "Nice"),
        ({"guided_json": json.dumps(CITY)}, "Nice"),
        ({"structured_outputs": {"json": CITY}}, "Nice"),
        ({"guided_choice": ['{"city": "Metz"}']}, "Metz"),
        ({"structured_outputs": {"choice": ['{"city": "Metz"}']}}, "Metz"),
        ({"guided_regex": r'\{"city": "Pau"\}'}, "Pau"),
        ({"grammar": r'start: "{\"city\": \"Agen\"}"'}, "Agen"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_every_spelling_of_a_constraint(chat, ask, fields, expected):
    assert json.loads(chat(**fields)["content"]) == {"city": expected}
    assert json.loads(ask(TEXT, **fields).json()["choices"][0]["text"]) == {"city": expected}


def test_a_constraint_leaves_room_to_reason(chat):
    message = chat(**THINK, guided_choice=["yes"])
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "yes")


def test_one_history_makes_one_prompt_in_every_protocol(prompt_of):
    call = {"name": "get_weather", "arguments": '{"city": "Lyon"}'}
    asking = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."}
    expected = prompt_of(
        CHAT,
        tools=nested(WEATHER),
        messages=[
            {"role": "system", "content": "Be brief."},
            *HI,
            {
                **asking,
                "tool_calls": [{"id": i, "type": "function", "function": call} for i in "ab"],
            },
            {"role": "tool", "tool_call_id": "a", "content": "sunny"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: no data"},
            {"role": "user", "content": "And?"},
        ],
    )
    assert all(part in expected for part in ("Be brief.", "<think>Hm.", "no data", "get_weather:"))
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "id": "m", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": i, **call} for i in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "sunny"},
        {"type": "function_call_output", "call_id": "b", "output": "Error: no data"},
        {"type": "message", "role": "user", "content": "And?"},
    ]
    got = prompt_of(RESPONSES, tools=flat(WEATHER), instructions="Be brief.", input=items)
    assert got == expected
    use = {"type": "tool_use", "name": "get_weather", "input": {"city": "Lyon"}}
    said = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "sunny"}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no data", "is_error": True},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [
        {"role": "assistant", "content": [*said, *({**use, "id": i} for i in "ab")]},
        {"role": "user", "content": results},
    ]
    system = [{"type": "text", "text": "Be brief."}]
    got = prompt_of(MESSAGES, tools=anthropic(WEATHER), system=system, messages=[*HI, *turns])
    assert got == expected


def test_every_block_of_a_turns_reasoning_reaches_the_template(prompt_of):
    said, thoughts = {"role": "assistant", "content": "Wait."}, ("First.", "Second.")
    turn = {**said, "reasoning_content": "\n\n".join(thoughts)}
    expected = prompt_of(CHAT, messages=[*HI, turn, *HI])
    assert "First.\n\nSecond." in expected
    items = [{"type": "reasoning", "content": [{"text": text}]} for text in thoughts]
    assert prompt_of(RESPONSES, input=[*HI, items[0], said, items[1], *HI]) == expected
    first, second = ({"type": "thinking", "thinking": text} for text in thoughts)
    turn = {**said, "content": [first, {"type": "text", "text": "Wait."}, second]}
    assert prompt_of(MESSAGES, messages=[*HI, turn, *HI]) == expected


def test_a_reply_can_go_on_from_the_last_message(chat, ask, prompt_of):
    begun = [*HI, {"role": "assistant", "content": "Hello"}]
    rest = GREETING.removeprefix("Hello")
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(messages=begun, **going_on)["content"] == rest
    assert ask(MESSAGES, messages=begun).json()["content"] == [{"type": "text", "text": rest}]
    assert prompt_of(CHAT, add_generation_prompt=False).endswith("Hi<|im_end|>\n")


def without_ids(response):
    return [{k: v for k, v in item.items() if not k.endswith("id")} for item in response["output"]]


@pytest.mark.parametrize(
    ("fields", "status", "kinds"),
    [
        ({"reasoning": {"effort": "low"}}, "completed", ["reasoning_text", "output_text"]),
        ({"tools": flat(WEATHER)}, "completed", ["function_call_arguments"]),
        ({"max_output_tokens": 2, "top_logprobs": 2}, "incomplete", ["output_text"]),
        ({"max_output_tokens": 3, "tools": flat(WEATHER)}, "incomplete", None),
    ],
)
def test_a_response_streams_in_order_and_ends_as_the_whole_one(ask, fields, status, kinds):
    whole = ask(RESPONSES, store=True, **fields).json()
    named = named_events(ask(RESPONSES, stream=True, **fields))
    assert [(e["type"], e["sequence_number"]) for _, e in named] == [
        (name, number) for number, (name, _) in enumerate(named)
    ]
    last = named[-1][1]["response"]
    assert without_ids(last) == without_ids(whole) and whole["output"][-1]["status"] == status
    assert (whole["status"], whole["store"], last["status"]) == (status, False, status)
    if kinds:
        expected = ["created", "in_progress"]
        for kind in kinds:
            inner = [f"{kind}.delta", f"{kind}.done"]
            if kind.endswith("text"):
                inner = ["content_part.added", *inner, "content_part.done"]
            expected += ["output_item.added", *inner, "output_item.done"]
        names = [name.removeprefix("response.") for name, _ in named]
        assert [a for a, b in zip(names, [*names[1:], ""], strict=True) if a != b] == [
            *expected,
            status,
        ]
    assert bool(whole["usage"]["output_tokens_details"]["reasoning_tokens"]) == (
        "reasoning" in fields
    )
    if "top_logprobs" in fields:
        scores = whole["output"][0]["content"][0]["logprobs"]
        assert [(s["token"], len(s["top_logprobs"])) for s in scores] == [
            ("Hello", 2),
            (" there,", 2),
        ]

    types = pytest.importorskip("openai.types.responses")
    types.Response.model_validate(whole)
    adapter = pytest.importorskip("pydantic").TypeAdapter(types.ResponseStreamEvent)
    assert all(adapter.validate_python(event) for _, event in named)


def test_messages_say_why_they_stopped(ask):
    def stop(**fields):
        whole = ask(MESSAGES, **fields).json()
        *_, last, _ = events(ask(MESSAGES, stream=True, **fields))
        assert last["delta"].items() <= whole.items()
        return whole["stop_reason"], whole["stop_sequence"], whole["content"][0]["text"]

    assert stop() == ("end_turn", None, GREETING)
    assert stop(max_tokens=1) == ("max_tokens", None, "Hello")
    assert stop(stop_sequences=[","]) == ("stop_sequence", ",", "Hello there")
    cut = ask(MESSAGES, tools=anthropic(WEATHER), max_tokens=3).json()
    assert (cut["stop_reason"], calls(MESSAGES, cut)) == ("max_tokens", [])


def test_log_probs_beside_reasoning_are_those_of_the_content(ask):
    fields = {"reasoning_effort": "low", "logprobs": True}
    whole = ask(CHAT, **fields).json()["choices"][0]["logprobs"]["content"]
    chunks = [e["choices"][0]["logprobs"] for e in events(ask(CHAT, stream=True, **fields))[:-1]]
    assert [item for chunk in chunks if chunk for item in chunk["content"]] == whole
    assert GREETING in "".join(item["token"] for item in whole)


PICTURE = [{"role": "user", "content": [{"type": "input_image"}]}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def answered(**fields):
    result = {"type": "tool_result", "tool_use_id": "a", **fields}
    return {"messages": [{"role": "user", "content": [result]}]}


@pytest.mark.parametrize(
    ("path", "fields", "reason"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"conversation": "conv_1"}, "stores nothing"),
        (RESPONSES, {"background": True}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "store: false"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "web_search, and this server runs no"),
        (RESPONSES, {"tool_choice": "required", "tools": [{"type": "mcp"}]}, "requires mcp"),
        (RESPONSES, {"tools": [{"type": "local_shell"}]}, "'local_shell' is not supported"),
        (CHAT, {"num_beams": 4}, "beam search"),
        (TEXT, {"beam_size": 2}, "beam search"),
        (TEXT, {"suffix": "end"}, "fill-in-the-middle tokens"),
        (CHAT, {"suffix": "end"}, "/v1/completions"),
        (RESPONSES, {"input": PICTURE}, "input.0.content.0: The type 'input_image'"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input.0.call_id: Field required"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "type"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"tools": flat(WEATHER, WEATHER)}, "Two tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs json_schema"),
        (CHAT, {"guided_regex": "("}, "regex"),
        (CHAT, {"guided_choice": ["a"], "regex": "a"}, "guided_choice and regex"),
        (CHAT, {"tool_choice": nested(MAP)[0], "tools": nested(WEATHER)}, "not among the tools"),
        (TEXT, {"tools": nested(WEATHER)}, "/v1/chat/completions"),
        (MESSAGES, {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "requires web_search"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "an input_schema"),
        (MESSAGES, answered(content=[{"type": "image"}]), "content.0: The type 'image' is not"),
        (MESSAGES, answered(status="running"), "status: A call cannot be kept running"),
        (MESSAGES, {"max_tokens": 0}, "no reply to stream"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty: repetition_penalty must be"),
        (MESSAGES, {"messages": PICTURE}, "messages.0.content.0: The type 'input_image'"),
        (MESSAGES, {"stop_sequences": "x"}, "stop_sequences: Input should be a valid list"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "either"),
        ("/tokenize", {"tools": nested(WEATHER), "prompt": "a"}, "only to messages"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_says_why(ask, path, fields, reason):
    response = ask(path, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert reason in error["message"]
    if path == MESSAGES:
        assert response.json() == {"type": "error", "error": error} and len(error) == 2
    else:
        assert error["param"] == next(iter(fields))


def test_tokens(ask, served):
    model = served[0]
    plain = ask("/tokenize", prompt="Hello there,", return_token_strs=True).json()
    assert plain == {
        "count": 2,
        "max_model_len": model.context_length,
        "tokens": model.tokenize("Hello there,"),
        "token_strs": ["Hello", " there,"],
    }
    assert ask("/tokenize", prompt="").json()["tokens"] == []
    assert ask("/tokenize", prompt="Hello there,", add_special_tokens=False).json()["count"] == 2
    fields = {"messages": HI, "tools": nested(WEATHER)}
    tokens = ask("/tokenize", **fields).json()["tokens"]
    assert len(tokens) == ask(CHAT, **fields).json()["usage"]["prompt_tokens"]
    text = ask("/detokenize", tokens=tokens).json()["prompt"]
    assert text == model.render_prompt(HI, tools=nested(WEATHER))
    counted = ask(f"{MESSAGES}/count_tokens", messages=HI, tools=anthropic(WEATHER)).json()
    assert counted == {"input_tokens": len(tokens)}


def test_the_openapi_document_describes_what_is_taken(http):
    document = http.get("/openapi.json").json()
    for path, body in ASKS.items():
        content = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schema = {**content["schema"], "components": document["components"]}
        jsonschema.validate({**body, "logit_bias": {"5": 1}, "stop": "x"}, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({**body, "temperature": "hot"}, schema)
    fields = document["components"]["schemas"]["ChatRequest"]["properties"]
    assert ct2stream.Options.__annotations__.keys() <= fields.keys()
    assert {"/tokenize", "/health", "/v1/models"} <= document["paths"].keys()


@pytest.mark.parametrize(
    ("path", "fields", "cure"),
    [
        (CHAT, {"max_token": 1}, "Did you mean max_tokens?"),
        (CHAT, {"maxTokens": 1}, "Did you mean max_tokens?"),
        (TEXT, {"temprature": 1}, "Did you mean temperature?"),
        (CHAT, {"stream_options": {"includeUsage": True}}, "stream_options.include_usage?"),
        (CHAT, {"instructions": "Be brief."}, "the role system"),
        (CHAT, {"response_schema": CITY}, "Send response_format"),
        (CHAT, {"random_seed": 1}, "Send seed"),
        (CHAT, {"tools": [{"type": "custom", "function": {"name": "a"}}]}, "/v1/responses"),
        (CHAT, {"extra_body": {"top_k": 1}}, "at the top"),
        (RESPONSES, {"n": 2}, "/v1/chat/completions"),
        (MESSAGES, {"response_format": {"type": "json_object"}}, "output_config.format"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": CITY}}, "as 'schema'"),
        (CHAT, {"response_format": {**CITY, "type": "json_object"}}, "as 'schema'"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "json_schema": {}}}},
            "as 'schema'",
        ),
        (CHAT, {"tools": nested({"name": "a", "input_schema": CITY})}, "as parameters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_near_miss_is_refused_by_name(ask, path, fields, cure):
    response = ask(path, **fields)
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and message.startswith(*fields) and cure in message


def test_no_protocol_drops_a_field_of_another():
    kinds = [kind for kind, _ in _POSTS.values() if issubclass(kind, Generation)]
    labels = {"cache_control", "include", "separate_reasoning", "stream_options"}
    fields = {name for kind in kinds for name in kind.model_fields} - labels
    for kind in kinds:
        assert not fields - kind.model_fields.keys() - kind.refused.keys(), kind


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_protocols_way_to_ask_for_reasoning_or_a_limit_works_in_all(ask, path):
    for fields in [
        {"enable_thinking": True},
        {"thinking": {"type": "enabled"}},
        {"reasoning": {"effort": "low"}},
        {"reasoning_effort": "low"},
        {"template_args": {"enable_thinking": True}},
    ]:
        assert THOUGHT in ask(path, **fields).text
    assert THOUGHT not in ask(path, enable_thinking=False, reasoning_effort="low").text
    for name in ("max_tokens", "max_output_tokens", "max_completion_tokens"):
        text = ask(path, **{name: 1}).text
        assert "Hello" in text and "there" not in text


def test_a_chats_system_field_is_its_system_message(prompt_of):
    wanted = prompt_of(CHAT, messages=[{"role": "system", "content": "Be brief."}, *HI])
    assert prompt_of(CHAT, system="Be brief.") == wanted


def test_stops_spare_reasoning_wherever_it_is_set_apart(ask, chat):
    stops = [" see", "wörld"]
    content = ask(MESSAGES, stop_sequences=stops, **THINK).json()["content"]
    assert [content[0]["thinking"], content[1]["text"]] == [THOUGHT, "Hello there, "]
    output = ask(RESPONSES, stop=stops, **THINK).json()["output"]
    assert [item["content"][0]["text"] for item in output] == [THOUGHT, "Hello there, "]
    assert chat(stop=stops, separate_reasoning=True, **THINK)["content"] == "Hello there, "
    assert chat(stop=stops, **THINK)["content"] == "<think>Let me"


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'"[0-9]{3}"\n'), ("lark", r'start: /"[0-9]{3}"/ "\n"')]
)
def test_a_required_custom_tool_keeps_to_its_grammar(ask, syntax, definition):
    def answer(definition):
        format = {"type": "grammar", "syntax": syntax, "definition": definition}
        tools = [{"type": "custom", "name": "dial", "format": format}]
        return ask(RESPONSES, tools=tools, tool_choice="required", parallel_tool_calls=False)

    (call,) = answer(definition).json()["output"]
    assert call["type"] == "custom_tool_call" and re.fullmatch(r'"\d{3}"\n', call["input"])
    error = answer("(").json()["error"]
    assert error["param"] == "tools" and error["message"].startswith("Tool 'dial'")


@pytest.mark.parametrize("path", ASKS)
def test_on_result_is_told_the_requests_id(served, http, path):
    heard = []
    stop = served[0].on_result(heard.append)
    made = http.post(path, json=ASKS[path] | {"max_tokens": 1}).headers["x-request-id"]
    http.post(path, json=ASKS[path] | {"max_tokens": 1}, headers={"x-request-id": "mine"})
    http.post(path, json=ASKS[path] | {"regex": "("}, headers={"x-request-id": "bad"})
    stop()
    assert [end.request_id for end in heard] == [made, "mine", "bad"]
