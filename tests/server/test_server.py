"""The server over a real socket: completions, limits, and what an operator sees."""

import asyncio
import json
import logging
import re
from contextlib import ExitStack

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.routing import Mount

import ct2stream
from ct2stream import sse
from ct2stream.server import create_app
from tests.helpers import PATIENCE, ids, serving, wait_for
from tests.wire import ASKS, CHAT, HI, MESSAGES, RESPONSES, TEXT, events, send_raw

POSTS = [*ASKS, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def url(shared_model):
    with serving(create_app(shared_model, name="org/tiny")) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(url):
    openai = pytest.importorskip("openai")
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def reply(shared_model):
    return asyncio.run(shared_model.chat(HI, max_tokens=40, logprobs=True).result())


@pytest.fixture
def held(spied):
    """Makes a client of a server whose engine can be held."""
    with ExitStack() as stack:

        def make(app_options=None, **options):
            model, spy = spied(**options)
            url = stack.enter_context(serving(create_app(model, **(app_options or {}))))
            return stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE)), model, spy

        yield make


@pytest.fixture
def log(caplog):
    """Waits for the line that holds some text."""
    caplog.set_level(logging.INFO, "ct2stream.server")
    return lambda text: wait_for(lambda: next((m for m in caplog.messages if text in m), None))


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {
        " ".join([s.name.removeprefix("ct2stream:"), *labels]): s.value
        for s in samples
        for labels in [[value for name, value in s.labels.items() if name != "model_name"]]
    }


def test_chat_with_the_sdk(sdk, reply):
    options = {
        "model": "any",
        "messages": HI,
        "max_completion_tokens": 40,
        "logprobs": True,
        "n": 2,
    }
    whole = sdk.chat.completions.create(**options)
    with sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for completion in (whole, streamed):
        assert [choice.index for choice in completion.choices] == [0, 1]
        for choice in completion.choices:
            assert (choice.message.content, choice.finish_reason) == (reply.text, "length")
            items = choice.logprobs.content
            assert [item.logprob for item in items] == pytest.approx(reply.logprobs, abs=1e-3)
            assert (
                bytes(b for item in items for b in item.bytes).decode(errors="replace")
                == reply.text
            )
        usage = completion.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (reply.usage.prompt_tokens, 80)
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("org/tiny").id]


def test_completions_with_the_sdk(sdk, alone, tokenizer):
    prompts = [tokenizer.encode(text) for text in ("The type", "An object is")]
    expected = [tokenizer.decode(alone(prompt, 9)) for prompt in prompts]
    options = {"model": "any", "max_tokens": 9, "temperature": 0}
    for prompt in (prompts, ["The type", "An object is"]):
        choices = sdk.completions.create(prompt=prompt, n=2, **options).choices
        assert [choice.text for choice in choices] == [text for text in expected for _ in range(2)]
    chunks = list(sdk.completions.create(prompt=prompts[0], stream=True, logprobs=1, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    described = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert sum(len(one.top_logprobs) for one in described) == 9
    stop = expected[0][9:12]
    (choice,) = sdk.completions.create(prompt="The type", stop=[stop], **options).choices
    assert (choice.text, choice.finish_reason) == (expected[0].partition(stop)[0], "stop")


def test_a_seed_repeats_each_of_n_different_choices(http):
    def texts(seed):
        body = {"prompt": "a", "max_tokens": 9, "temperature": 1, "n": 3, "seed": seed}
        return [choice["text"] for choice in http.post(TEXT, json=body).json()["choices"]]

    assert texts(-2) == texts(-2) and len(set(texts(7))) == 3
    assert texts(-1) != texts(-1)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"logit_bias": {"500": 100}}, {"logit_bias": {500: 100}}),
        ({"frequency_penalty": -2}, None),
        ({"presence_penalty": -2}, None),
        ({"min_p": 0.5, "temperature": 1, "seed": 3}, None),
    ],
    ids=str,
)
def test_options_reach_the_model(http, shared_model, reply, fields, options):
    got = http.post(CHAT, json={"messages": HI, "max_tokens": 40, **fields}).json()
    stream = shared_model.chat(HI, **{"max_tokens": 40, **(options or fields)})
    text = got["choices"][0]["message"]["content"]
    assert text == asyncio.run(stream.result()).text
    assert text != reply.text


def test_top_log_probs(http, reply):
    body = {"messages": HI, "max_tokens": 40, "top_logprobs": 3}
    whole = http.post(CHAT, json=body).json()["choices"][0]["logprobs"]["content"]
    *chunks, _ = events(http.post(CHAT, json={**body, "stream": True}))
    pieces = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    for items in (whole, [item for piece in pieces if piece for item in piece["content"]]):
        tops = [[one["logprob"] for one in item["top_logprobs"]] for item in items]
        assert [first for first, _, _ in tops] == pytest.approx(reply.logprobs, abs=1e-3)
        assert all(top == sorted(top, reverse=True) for top in tops)


def test_the_servers_defaults(held):
    defaults = {"max_tokens": 5, "temperature": 1, "seed": 3}
    http, model, _ = held({"defaults": defaults, "system": "Be brief."})

    def expected(system, **options):
        stream = model.chat([{"role": "system", "content": system}, *HI], **options)
        return asyncio.run(stream.result()).text

    def chat(**fields):
        reply = http.post(CHAT, json={"messages": HI, **fields}).json()
        return reply["choices"][0]["message"]["content"]

    assert chat() == expected("Be brief.", **defaults)
    assert chat(temperature=0, min_tokens=7) == expected("Be brief.", max_tokens=7)
    own = http.post(MESSAGES, json={"messages": HI, "system": "Be kind."}).json()
    assert own["content"][0]["text"] == expected("Be kind.", **defaults)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": ""},
        {"api_key": 1234},
        {"api_key": []},
        {"api_key": ["good", None]},
        {"name": None},
        {"separate_reasoning": "false"},
        {"cors_origins": [None]},
        {"defaults": {"max_tokens": "9"}},
        {"defaults": {"regex": "a"}},
    ],
    ids=str,
)
def test_bad_options_of_the_app(shared_model, options):
    with pytest.raises((TypeError, ValueError), match=r"empty|must be|cannot set"):
        create_app(shared_model, **options)


def test_a_cut_prompt_is_reported(http, shared_model):
    url, body = "/v1/completions", {"prompt": [70] * 5000, "max_tokens": 3, "truncate": "end"}
    *_, last, _ = events(http.post(url, json={**body, "stream": True}))
    for reply in (http.post(url, json=body).json(), last):
        assert reply["choices"][0]["dropped_tokens"] == 5003 - shared_model.context_length
    assert "dropped" not in http.post(url, json={"prompt": "Hi", "max_tokens": 1}).text


def test_truncation_is_reported(http):
    old = [{"role": "user", "content": "a b " * 600}, {"role": "assistant", "content": "Yes."}]
    body = {"messages": [*old, *HI], "max_tokens": 3, "truncate": "oldest", "n": 2}
    *chunks, _ = events(http.post(CHAT, json={**body, "stream": True, "separate_reasoning": True}))
    ends = [one for chunk in chunks for one in chunk["choices"] if one["finish_reason"]]
    assert [(e["dropped_messages"], e["usage"]["completion_tokens"]) for e in ends] == [(2, 3)] * 2
    firsts = [one for chunk in chunks for one in chunk["choices"] if "role" in one["delta"]]
    assert [one["dropped_messages"] for one in firsts] == [2, 2]
    assert "dropped" not in http.post(CHAT, json={"messages": HI, "stream": True}).text
    fitted = {"input": body["messages"], "max_output_tokens": 3, "truncation": "auto"}
    assert http.post(RESPONSES, json=fitted).json()["usage"]["input_tokens"] < 50


def test_what_clients_send_is_accepted(http):
    plain = {"messages": [{"role": "system", "content": "Be brief."}, *HI], "max_tokens": 9}
    messages = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    extras = dict.fromkeys(["stop", "n", "seed", "stream", "temperature", "stream_options"])
    extras |= {"logit_bias": {}, "presence_penalty": 0, "frequency_penalty": 0.0, "tools": []}
    extras |= {"user": "u", "unknown": {"a": 1}, "response_format": {"type": "text"}, "top_k": -1}
    extras |= {"tool_choice": "auto", "parallel_tool_calls": True, "grammar": "", "mirostat": 0}
    extras |= {"structured_outputs": {}, "reasoning_effort": "none", "min_p": 0, "store": False}
    extras |= {"prediction": {"type": "content", "content": [{"type": "text", "text": "Hello"}]}}
    got = http.post(CHAT, json={**plain, **extras, "messages": messages}).json()
    assert got["choices"] == http.post(CHAT, json=plain).json()["choices"]
    assert got["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 0


@pytest.mark.parametrize(
    "extra",
    [
        {"logit_bias": {"five": 1}},
        {"logit_bias": {"5000": 1}},
        {"presence_penalty": 50},
        {"tools": [{"type": "function"}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "yaml"}},
        {"top_logprobs": 5000},
        {"bad_words": ["a"]},
        {"allowed_token_ids": [5]},
        {"truncate_prompt_tokens": 5},
        {"mirostat": 2},
        {"moderation": {"model": "m"}},
        {"functions": [{"name": "f"}]},
        {"n_predict": "many"},
        {"best_of": 4},
        {"n": 17},
        {"n": True},
        {"stream": "yes"},
        {"temperature": "hot"},
        {"temperature": -1},
        {"max_tokens": 0},
        {"max_completion_tokens": 0},
        {"priority": -1},
        {"prediction": 3},
        {"stop": ["a"] * 65},
        {"stop": "a" * 1025},
        {"target_lang": "de"},
        {"tool_choice": "required"},
        {"chat_template": "x"},
        {"messages": []},
        {"messages": "Hi"},
        {"messages": [{"role": "user\n", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
    ids=lambda extra: str(extra)[:40],
)
def test_a_refusal_names_its_option(http, extra):
    response = http.post(CHAT, json={"messages": HI, "stream": True, **extra})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, *extra)
    assert error["type"] == "invalid_request_error" and next(iter(extra))[:7] in error["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"repeat_penalty": 0}),
        (CHAT, {"guided_choice": []}),
        (CHAT, {"min_tokens": 9, "max_tokens": 2}),
        (TEXT, {"suffix": "a"}),
        (TEXT, {"suffix": "a", "truncate": "end"}),
    ],
    ids=str,
)
def test_the_librarys_refusal_is_traced_to_the_field_that_was_sent(http, path, fields):
    response = http.post(path, json=ASKS[path] | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(
    ("template", "args"),
    [
        ("{{ enable_thinking }}", [{"enable_thinking": False}, {"enable_thinking": True}]),
        ("{{ thinking }}", [{"thinking": False}, {"thinking": True}]),
        ("{{ reasoning_effort }}", [{"reasoning_effort": "low"}, {"reasoning_effort": "medium"}]),
        ("<think>", [{}, {}]),
        ("", [{}, {}]),
    ],
)
def test_effort_sets_what_the_template_has(held, template, args, caplog):
    http, model, _ = held(chat_template="{{ messages[0].content }}" + template)
    for effort, expected in zip(["none", "medium"], args, strict=True):
        reply = http.post("/tokenize", json={"messages": HI, "reasoning_effort": effort}).json()
        assert reply["tokens"] == model.tokenize(HI, template_args=expected)
    for kind in ("adaptive", "enabled"):
        body = {"messages": HI, "max_tokens": 1, "thinking": {"type": kind}}
        assert http.post(MESSAGES, json=body).status_code == 200
    assert sum("no reasoning to turn on" in m for m in caplog.messages) == (0 if template else 2)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"{}", 400),
        (b'{"prompt": "\\ud83d"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "echo": 1}', 400),
        (b'{"prompt": [1000]}', 400),
        (b'{"prompt": "a", "x": %s}' % (b"[" * 65 + b"]" * 65), 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": %s}' % json.dumps(["a"] * 129).encode(), 400),
        (b" " * (2**21 + 1), 413),
        ([b" " * 2**20] * 3, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body(http, body, status):
    response = http.post(TEXT, content=body)
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize("path", POSTS)
def test_the_limits_cover_every_route(http, path):
    assert http.post(path, content=b" " * (2**21 + 1)).status_code == 413
    deep = http.post(path, content=b'{"x": %s}' % (b"[" * 65 + b"]" * 65))
    assert "nests" in deep.json()["error"]["message"]
    assert http.post(path, content=b"{}", headers={"Origin": "null"}).status_code == 415


@pytest.mark.parametrize("stream", [False, True])
def test_overflow(http, stream):
    response = http.post(TEXT, json={"prompt": ["fits", ids(2000)], "stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith("This model's maximum context length is")


@pytest.mark.parametrize("usage", [False, True])
def test_the_wire_format(http, reply, usage):
    body = {"messages": HI, "max_tokens": 40, "stream": True}
    response = http.post(CHAT, json={**body, "stream_options": {"include_usage": usage}})
    *chunks, done = events(response)
    assert done == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    if usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 40)
    choices = [choice for chunk in chunks for (choice,) in [chunk["choices"]]]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert "".join(c["delta"].get("content", "") for c in choices) == reply.text
    assert not reply.text.isascii()


@pytest.mark.parametrize("path", ASKS)
def test_a_failure_is_an_error_event_or_a_500(held, log, path):
    http, _, spy = held()
    spy.before_step = lambda step: 1 / (spy.steps < 20)
    *chunks, last = events(http.post(path, json={**ASKS[path], "stream": True}))
    if path == RESPONSES:
        assert last["response"]["status"] == "failed"
        last = chunks.pop()
    assert len(chunks) > 1
    assert last["error"]["type"] == ("api_error" if path == MESSAGES else "server_error")
    assert http.post(path, json=ASKS[path]).status_code == 500
    assert log("status=200 error_event=500") and log("status=500")
    values = metrics(http)
    assert values["http_errors_total 500"] == values["request_failure_total GenerationError"] == 2


def test_a_crash_is_a_500_with_an_id(held, log, monkeypatch):
    http, *_ = held()
    monkeypatch.setattr(ct2stream.Model, "stats", lambda _: 1 / 0)
    response = http.get("/metrics")
    assert response.status_code == 500 and "status=500" in log(response.headers["x-request-id"])


def test_overload_and_closing(held):
    http, model, spy = held(max_queue=1)
    spy.allow(0)
    with send_raw(http, {"prompt": "a"}):
        wait_for(lambda: spy.calls)
        with send_raw(http, {"prompt": "a"}):
            wait_for(lambda: model.stats().waiting)
            refused = http.post(TEXT, json={"prompt": "a", "stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert http.get("/health").status_code == 200
    spy.allow()
    asyncio.run(model.aclose())
    for response in (http.get("/health"), http.post(TEXT, json={"prompt": "a"})):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ASKS)
def test_a_disconnect_frees_running_and_queued_rows(held, log, path, stream):
    http, model, spy = held()
    spy.allow(2)
    with send_raw(http, {**ASKS[path], "stream": stream}, path):
        wait_for(spy.holds)
        with send_raw(http, {"prompt": "c d", "stream": stream, "n": 2}):
            wait_for(lambda: model.stats().waiting == 2)
        wait_for(lambda: model.stats().waiting == 0)
    wait_for(lambda: metrics(http).get("request_success_total abort") == 3)
    spy.allow()
    wait_for(spy.idle)
    assert spy.steps == 3
    assert log(f"status={200 if stream else 499} cut_off=disconnected finish=cancelled")


def test_a_client_that_reads_nothing_is_dropped(spied, log, caplog, monkeypatch):
    monkeypatch.setattr(sse, "STALL_SECONDS", 0.2)
    model, _ = spied(context_length=600_000)
    mounted = Starlette(routes=[Mount("/llm", create_app(model, name="m" * 50_000))])
    with serving(mounted) as url:
        monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
        body = {"prompt": "a", "max_tokens": 500_000, "stream": True}
        with send_raw(httpx.Client(base_url=url), body, f"/llm{TEXT}") as connection:
            assert log("cut_off=stalled finish=cancelled")
            ours = connection.getsockname()
            assert not [c for c in psutil.Process().net_connections() if c.raddr == ours]
    assert "ASGI" not in caplog.text


def test_metrics_count_every_request_of_the_model(held):
    http, model, _ = held()
    http.post(TEXT, json={"prompt": ids(9), "max_tokens": 5, "n": 2})
    asyncio.run(model.generate(ids(9), max_tokens=5).result())
    http.post(TEXT, json={})
    wait_for(lambda: metrics(http).get("request_generation_tokens_count") == 3)
    values = metrics(http)
    assert (values["prompt_tokens_total"], values["generation_tokens_total"]) == (27, 15)
    assert values["num_requests_waiting"] == 0 and values["http_errors_total 400"] == 1
    assert values["time_to_first_token_seconds_count"] == 3
    assert values["request_success_total length"] == 3


def test_the_log_has_a_line_a_request_and_no_text(http, log, caplog):
    body = {"messages": [{"role": "user", "content": "secret"}], "max_tokens": 4, "odd\n": "secret"}
    first = http.post(CHAT, json=body)
    assert re.fullmatch(
        r"POST /v1/chat/completions id=req_\w{24} status=200 finish=length prompt_tokens=\d+ "
        r"cached_tokens=\d+ completion_tokens=4 queued=\S+s first_token=\S+s total=\S+s",
        log(first.headers["x-request-id"]),
    )
    second = http.post(CHAT, json={**body, "n": "secret"}, headers={"X-Request-Id": "mine-1"})
    assert second.headers["x-request-id"] == "mine-1" and "status=400" in log("mine-1")
    http.post(CHAT, json=body)
    http.get("/health")
    odd = http.get("/a%0Ab%1B?q=secret", headers={"X-Request-Id": "a status=200"})
    assert log(odd.headers["x-request-id"]).startswith("GET /a%0Ab%1B id=req_")
    assert caplog.text.count(r"Ignoring the field 'odd\n'") == 1
    assert "secret" not in caplog.text and "/health" not in caplog.text


def test_each_api_key_and_each_salt_has_a_cache_of_its_own(held):
    http, *_ = held({"api_key": ["one", "two"]}, prefix_cache_mb=10**4)
    talk = [{"role": "user", "content": "The PIN is 1234. " * 20}]

    def cached(key, **salt):
        """Before and after the prompt is cached."""
        counts, headers = [], {"x-api-key": key}
        for _ in range(2):
            reply = http.post(
                CHAT, json={"messages": talk, "max_tokens": 1, **salt}, headers=headers
            )
            counts.append(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
            http.post(MESSAGES, json={"messages": talk, "max_tokens": 0, **salt}, headers=headers)
        return counts

    for key, salt in [
        ("one", None),
        ("two", None),
        ("two", "x"),
        ("two", "[0, null]"),
        ("one", "x"),
    ]:
        assert cached(key, cache_salt=salt) == [False, True]
    assert cached("one") == [True, True]
    assert http.get("/v1/models", headers={"x-api-key": "three"}).status_code == 401


def test_many_seeded_choices_hold_up_no_other_client(runner, load):
    model = ct2stream.Model(load(max_batch_size=4, context_length=30_000)._handle)
    endless = {"max_tokens": 20_000, "ignore_eos": True, "temperature": 1, "seed": 1}
    with (
        serving(create_app(model)) as url,
        httpx.Client(base_url=url, timeout=PATIENCE) as http,
        send_raw(http, {"prompt": "a", "n": 16, "request_id": "", **endless}),
    ):
        wait_for(lambda: model.stats().generated_tokens > 9)
        assert http.post(CHAT, json={"messages": HI, "max_tokens": 5}).status_code == 200
        assert model.stats().running + model.stats().waiting >= 16


def test_the_api_key(held):
    http, *_ = held({"api_key": "sesame"})
    wrong = [{"Authorization": key} for key in (b"Bearer sesam", b"Basic sesame", b"Bearer \xe9")]
    for headers in [{}, {"x-api-key": "sesam"}, *wrong]:
        assert {http.post(path, headers=headers).status_code for path in POSTS} == {401}
        assert http.get("/v1/models", headers=headers).status_code == 401
        assert http.get("/metrics", headers=headers).status_code == 401
    assert http.post(MESSAGES).json()["error"]["type"] == "authentication_error"
    for headers in [{"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}]:
        assert http.get("/v1/models", headers=headers).status_code == 200
    assert http.get("/health").status_code == http.get("/").status_code == 200


def test_cors_is_off_unless_asked_for(http, held):
    asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in http.options(CHAT, headers=asking).headers
    assert http.post(TEXT, headers=asking, content='{"prompt": "a"}').status_code == 415
    allowing, *_ = held({"cors_origins": ["https://app.example"]})
    granted = allowing.options(CHAT, headers=asking).headers
    assert granted["access-control-allow-origin"] == "https://app.example"


def test_unknown_routes(http):
    for path, status in [("/v1/images", 404), ("/v1/models/other", 404), (CHAT, 405)]:
        response = http.get(path)
        assert response.status_code == status and "message" in response.json()["error"]
    assert http.get(f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"
