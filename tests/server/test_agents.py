"""The server takes back whatever it said, and what coding agents and front ends send."""

import json
import re
from contextlib import ExitStack, suppress

import httpx
import pytest
import tokenizers

import ct2stream
from ct2stream import sse
from ct2stream.server import create_app
from ct2stream.testing import scripted, scripted_sync
from tests.helpers import PATIENCE, serving
from tests.tiny import VOCABULARY, write_tiny
from tests.wire import ASKS, CHAT, HI, MESSAGES, RESPONSES, TEXT, events

SAVE = {"name": "save", "parameters": {"type": "object"}}
TOOLS = {
    CHAT: [{"type": "function", "function": SAVE}],
    RESPONSES: [{"type": "function", **SAVE}],
    MESSAGES: [{"name": "save", "input_schema": SAVE["parameters"]}],
}
PATCH = {
    "type": "custom",
    "name": "save",
    "format": {"type": "grammar", "definition": "start: /x/"},
}


def calling(arguments, name="save"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def speaking():
    """Makes a function that posts to a server of a script, and the model."""
    with ExitStack() as stack:

        def make(replies, **options):
            model = scripted(replies, **options)
            stack.callback(ct2stream.SyncModel(model._handle).close)
            url = stack.enter_context(serving(create_app(model)))
            http = stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE))

            def post(path, **fields):
                response = http.post(path, json={**ASKS[path], **fields})
                assert response.status_code == 200, response.text
                return response

            return post, model

        yield make


def gathered(path, response):
    """A reply as its client would put it together, and whether it is said to be cut."""
    if response.headers["content-type"] == "application/json":
        reply = response.json()
        if path == CHAT:
            return [reply["choices"][0]["message"]], reply["choices"][0][
                "finish_reason"
            ] == "length"
    elif path == RESPONSES:
        *steps, last = events(response)
        reply = last["response"]
        assert [e["item"] for e in steps if e["type"].endswith("item.done")] == reply["output"]
        said = "".join(e["delta"] for e in steps if e["type"].endswith(".delta"))
        parts = (part for item in reply["output"] for part in item.get("content", [item]))
        assert said == "".join(p.get("text") or p.get("arguments") or p["input"] for p in parts)
    elif path == MESSAGES:
        steps = events(response)
        blocks = [e["content_block"] for e in steps if e["type"] == "content_block_start"]
        for e in (e for e in steps if e["type"] == "content_block_delta"):
            block, (name, piece) = blocks[e["index"]], list(e["delta"].items())[1]
            block[name] = block.get(name, "") + piece
        for block in (block for block in blocks if "partial_json" in block):
            block["input"] = json.loads(block.pop("partial_json"))
        reply = {"content": blocks, **steps[-2]["delta"]}
    else:
        choices = [chunk["choices"][0] for chunk in events(response)[:-1]]
        message, calls = {"role": "assistant"}, {}
        for delta in (choice["delta"] for choice in choices):
            for name in delta.keys() & {"content", "reasoning_content"}:
                message[name] = message.get(name, "") + delta[name]
            for piece in delta.get("tool_calls", ()):
                if calls.setdefault(piece["index"], piece) is not piece:
                    calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        cut = choices[-1]["finish_reason"] == "length"
        return [{**message, "tool_calls": list(calls.values())}], cut
    if path == RESPONSES:
        return reply["output"], reply["status"] == "incomplete"
    cut = reply["stop_reason"] == "max_tokens"
    return [{"role": "assistant", "content": reply["content"]}], cut


def runnable(path, said):
    """The arguments of each call that looks whole, and a result for every call."""
    if path == MESSAGES:
        calls = [block for block in said[0]["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call["id"]} for call in calls]
        return [call["input"] for call in calls], [{"role": "user", "content": results}]
    if path == RESPONSES:
        calls = [item for item in said if "call_id" in item]
        results = [{**item, "type": item["type"] + "_output", "output": "?"} for item in calls]
        whole = [item for item in calls if item["status"] == "completed"]
        return [
            {"input": c["input"]} if "input" in c else json.loads(c["arguments"]) for c in whole
        ], results
    whole, calls = [], said[0].get("tool_calls", [])
    for call in calls:
        with suppress(ValueError):
            whole.append(json.loads(call["function"]["arguments"]))
    return whole, [{"role": "tool", "tool_call_id": call["id"], "content": "?"} for call in calls]


ALPHA, BRAVO = {"input": "Alpha"}, {"input": "Bravo"}
SCRIPT = (
    f"<think>Hmm</think>Wait {calling(json.dumps(ALPHA))}"
    + calling('{"input": "the "Big" one"}')
    + calling("""{"input": 'Single'}""")
    + calling('{"input": "Extra"}, "Key": 1')
    + calling(json.dumps(BRAVO))
)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "tools"), [*TOOLS.items(), (RESPONSES, [PATCH])])
def test_a_reply_cut_at_any_token_is_taken_back(speaking, path, tools, stream):
    post, model = speaking([SCRIPT, "Next"] * 200)
    ids = model.tokenize(SCRIPT)
    for count in range(1, len(ids) + 2):
        written = model.detokenize(ids[:count])
        said, cut = gathered(path, post(path, tools=tools, stream=stream, max_tokens=count))
        assert cut == (count <= len(ids))
        whole, results = runnable(path, said)
        # Until what follows it shows otherwise, Extra's is a whole call too.
        expected = [one for one in (ALPHA, BRAVO) if json.dumps(one) in written]
        assert [one for one in whole if one != {"input": "Extra"}] == expected
        assert "Key" not in written or {"input": "Extra"} not in whole
        history = [*HI, *said, *results, *HI]
        post(path, tools=tools, **{"input" if path == RESPONSES else "messages": history})
        shown = re.sub(r'id": "\w+', "", json.dumps(model.requests[-1].messages))  # ids are random
        for word in ("Hmm", "Wait", "Alpha", "Big", "Single", "Extra", "Key", "Bravo"):
            assert shown.count(word) == written.count(word), (word, written)


def test_the_sdks_run_no_cut_call(speaking):
    anthropic = pytest.importorskip("anthropic")
    post, _ = speaking(["Ready", calling('{"a": "the "big" one"}'), calling('{"a": "x y z"}')])
    url = str(post(CHAT).url).removesuffix(CHAT)
    messages = anthropic.Anthropic(base_url=url, api_key="none").messages
    for limit in (99, 17):
        with messages.stream(model="m", messages=HI, tools=TOOLS[MESSAGES], max_tokens=limit) as s:
            (block,) = s.get_final_message().content
        assert block.text.startswith('{"name": "save", "arguments": {"a": "')


def test_a_call_in_unclosed_reasoning_counts_unless_the_reply_is_cut(speaking):
    thought = f"<think>Hm.{calling('{}')}"
    post, model = speaking([thought] * 2)
    for limit, calls in [(99, [{}]), (len(model.tokenize(thought)), [])]:
        said, _ = gathered(CHAT, post(CHAT, tools=TOOLS[CHAT], max_tokens=limit))
        assert runnable(CHAT, said)[0] == calls


def test_one_broken_call_is_all_of_a_reply_without_parallel_calls(speaking):
    post, _ = speaking([calling("{'a': 1}") + calling("{}")])
    (message,), _ = gathered(CHAT, post(CHAT, tools=TOOLS[CHAT], parallel_tool_calls=False))
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ["{'a': 1}}"]


@pytest.mark.parametrize("stream", [False, True])
def test_what_codex_sends(speaking, caplog, stream):
    goals = {"type": "namespace", "name": "goals", "description": "Aims."}
    goals["tools"] = [{"type": "function", "name": name} for name in ("get", "set")]
    script = calling('{"input": "*** x"}') + calling("{}", "goals.get") + calling("{}", "set")
    post, model = speaking([script, "Done", calling("{}", "goals.set")])
    fields = {
        "tools": [PATCH, {"type": "web_search"}, {"type": "tool_search", "execution": "client"}],
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "stream": stream,
    }
    start = [{"type": "additional_tools", "role": "developer", "tools": [goals]}, *HI]
    response = post(RESPONSES, input=start, **fields)
    said, _ = gathered(RESPONSES, response)
    assert [(item["type"], item.get("namespace"), item["name"]) for item in said] == [
        ("custom_tool_call", None, "save"),
        ("function_call", "goals", "get"),
        ("function_call", "goals", "set"),
    ]
    assert said[0]["input"] == "*** x"
    post(RESPONSES, input=[*start, *said, *runnable(RESPONSES, said)[1]], **fields)
    asked = model.requests[-1]
    names = ["save", "goals.get", "goals.set"]
    assert [tool["function"]["name"] for tool in asked.tools] == names
    assert [call["function"]["name"] for call in asked.messages[1]["tool_calls"]] == names
    assert all(words in str(asked.tools) for words in ("Aims.", "start: /x/"))
    for name in ("web_search", "tool_search", "text.verbosity"):
        assert sum(repr(name) in line for line in caplog.messages) == 1
    choice = {"type": "function", "namespace": "goals", "name": "set"}
    assert (
        gathered(RESPONSES, post(RESPONSES, input=start, tool_choice=choice))[0][0]["name"] == "set"
    )


def test_what_claude_code_sends(speaking):
    post, model = speaking(["Yes"] * 4)
    use = {"type": "tool_use", "id": "a", "name": "save", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "save"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found, "status": "failed"}
    turns = [
        *HI,
        {"role": "system", "content": "Mind."},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
    ]
    tools = [*TOOLS[MESSAGES], {"type": "web_search_20250305", "name": "web_search"}]
    for cch in ("1a2b3", "4c5d6"):
        header = f"x-anthropic-billing-header: cc_version=2.1.0.b5; cc_entrypoint=cli; cch={cch};"
        system = [{"type": "text", "text": text} for text in (header, "Be brief.")]
        post(
            MESSAGES, system=system, messages=turns, tools=tools, thinking={"type": "between_tools"}
        )
        post(CHAT, messages=[{"role": "system", "content": system}, *HI])  # through a gateway
    first, relayed, second, again = model.requests
    assert len({one.options.pop("request_id") for one in (first, second, relayed, again)}) == 4
    assert first == second and relayed == again and len(first.tools) == 1
    contents = ["Be brief.", "Hi", "Mind.", "", "Error: The tool save is available.", "And?"]
    assert [message["content"] for message in first.messages] == contents


def test_hints_that_nothing_requires_are_skipped(speaking):
    post, model = speaking(["Yes"] * 3)
    header = {"role": "system", "content": "x-anthropic-billing-header: cch=1;"}
    post(CHAT, reasoning_effort="default", messages=[header] * 1500 + HI, web_search_options={})
    search = [{"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": search}
    post(RESPONSES, tools=[*search, {**PATCH, "strict": False}], tool_choice=choice)
    assert [(len(asked.messages), asked.tools) for asked in model.requests] == [(1, [])] * 2


def test_a_cancelled_reply_has_no_call_that_awaited_validation():
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [
        {"type": "function", "function": {"name": "save", "strict": True, "parameters": unique}}
    ]
    with scripted_sync([calling('{"a": [1, 1]}') + " So" * 500], delay=0.02) as model:
        stream = model.chat("Hi", tools=tools, max_tokens=999)
        assert next(stream)
        stream.cancel()
        assert not stream.result().tool_calls and "tool_calls" not in stream.result().message


def test_no_tokens_caches_the_prompt(shared_model):
    long = [{"role": "user", "content": "the value of a type " * 30}]
    with serving(create_app(shared_model)) as url:
        warm, used = (
            httpx.post(
                url + MESSAGES, json={"messages": long, "max_tokens": n}, timeout=PATIENCE
            ).json()
            for n in (0, 1)
        )
        cut = {"messages": long, "max_tokens": 0, "truncate": "oldest"}
        assert "truncate is not supported" in httpx.post(url + MESSAGES, json=cut).text
    assert (warm["content"], warm["stop_reason"]) == ([], "max_tokens")
    assert warm["usage"]["cache_creation_input_tokens"] == shared_model.count_tokens(long)
    assert used["usage"]["cache_read_input_tokens"] > shared_model.count_tokens(long) / 2


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_minus_one_is_no_limit(speaking, name):
    post, _ = speaking(["a " * 600])
    assert post(TEXT, **{name: -1}).json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_filling_in_the_middle(tokenizer, tmp_path, anyio_backend):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    source = write_tiny(tmp_path, vocab_size=VOCABULARY + len(markers))
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_tokens(markers)
    backend.save(str(source / "tokenizer.json"))
    first, second, third, pad = map(backend.token_to_id, markers)
    before, after = "def f(<|fim_middle|>", "):\n"
    plain = tokenizer.backend_tokenizer.encode
    ids = [first, *plain(before).ids, second, *plain(after).ids, third]
    async with ct2stream.load(source, quantization="float32", progress=False) as model:
        expected = await model.generate(ids, max_tokens=5).result()
        transport = httpx.ASGITransport(create_app(model))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            body = {"prompt": before, "suffix": after, "max_tokens": 5}
            reply = (await http.post(TEXT, json=body)).json()
        assert reply["choices"][0]["text"] == expected.text
        assert reply["usage"]["prompt_tokens"] == len(ids)
        padded = await model.generate(before, suffix=after, logit_bias={pad: 100}).result()
        assert (padded.token_ids, padded.finish_reason, padded.text) == ([pad], "stop", "")


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")],
)
def test_a_silent_stream_is_kept_alive(spied, monkeypatch, path, sign):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.01)
    model, spy = spied()
    spy.allow(0)
    body = {**ASKS[path], "stream": True, "max_tokens": 3}
    with (
        serving(create_app(model)) as url,
        httpx.stream("POST", url + path, json=body, timeout=PATIENCE) as response,
    ):
        lines = response.iter_lines()
        for _ in range(3):
            assert sign in lines
        spy.allow()
        assert re.search('reason":"(length|max_)', "".join(lines))
