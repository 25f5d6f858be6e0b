"""The server, over a real socket, with real clients."""

import asyncio
import json
import signal
import socket
from contextlib import ExitStack

import httpx
import openai
import pytest
from langchain_openai import ChatOpenAI
from langchain_openai import OpenAI as LangChainOpenAI
from prometheus_client.parser import text_string_to_metric_families

from ct2stream.server import create_app, exchange
from tests.helpers import COMMAND, PATIENCE, address, ids, run, serving, started, wait_for

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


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


def events(response):
    assert (
        response.content.isascii() and response.text.endswith("\n\n") and "\r" not in response.text
    )
    data = [block.removeprefix("data: ") for block in response.text.split("\n\n")[:-1]]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def send_raw(http, body):
    """A connection that has sent a request, and reads nothing."""
    data = json.dumps(body).encode()
    connection = socket.create_connection((http.base_url.host, http.base_url.port))
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
    connection.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
    return connection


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


def test_a_seed_repeats_each_of_n_different_choices(sdk):
    options = {"model": "x", "prompt": "a", "max_tokens": 9, "temperature": 1, "n": 3, "seed": -1}
    first, second = ([c.text for c in sdk.completions.create(**options).choices] for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_langchain(url, reply):
    options = {"base_url": f"{url}/v1", "api_key": "none", "model": "tiny", "max_tokens": 40}
    chat = ChatOpenAI(**options, stream_usage=True)
    assert chat.invoke("Hi").content == reply.text
    first, *rest = chat.stream("Hi")
    merged = sum(rest, first)
    assert (merged.content, merged.usage_metadata["output_tokens"]) == (reply.text, 40)
    text = LangChainOpenAI(**options, temperature=0)
    assert "".join(text.stream("Hi")) == text.batch(["Hi", "Ho"])[0]


def test_what_clients_send_is_accepted(http):
    plain = {"messages": [{"role": "system", "content": "Be brief."}, *HI], "max_tokens": 9}
    messages = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    extras = dict.fromkeys(["stop", "n", "seed", "stream", "temperature", "stream_options"])
    extras |= {"logit_bias": {}, "presence_penalty": 0, "frequency_penalty": 0.0, "tools": []}
    extras |= {"user": "u", "unknown": {"a": 1}, "response_format": {"type": "text"}, "top_k": -1}
    extras |= {"prediction": {"type": "content", "content": [{"type": "text", "text": "Hello"}]}}
    got = http.post(CHAT, json={**plain, **extras, "messages": messages}).json()
    assert got["choices"] == http.post(CHAT, json=plain).json()["choices"]
    assert got["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 0


@pytest.mark.parametrize(
    "extra",
    [
        {"logit_bias": {"5": 1}},
        {"presence_penalty": 0.5},
        {"tools": [{"type": "function"}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"top_logprobs": 3},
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
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"{}", 400),
        (b'{"prompt": "\\ud83d"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "echo": true}', 400),
        (b'{"prompt": [1000]}', 400),
        (b'{"prompt": "a", "x": %s}' % (b"[" * 17 + b"]" * 17), 400),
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


def test_a_failure_is_an_error_event_or_a_500(held):
    http, _, spy = held()
    spy.before_step = lambda step: 1 / (step.step < 20)
    *chunks, last = events(http.post(CHAT, json={"messages": HI, "stream": True}))
    assert len(chunks) > 1 and last["error"]["type"] == "server_error"
    assert http.post(CHAT, json={"messages": HI}).status_code == 500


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
def test_a_disconnect_frees_running_and_queued_rows(held, stream):
    http, model, spy = held()
    spy.allow(2)
    with send_raw(http, {"prompt": "a b", "stream": stream}):
        wait_for(lambda: spy.steps == 2)
        with send_raw(http, {"prompt": "c d", "stream": stream, "n": 2}):
            wait_for(lambda: model.stats().waiting == 2)
        wait_for(lambda: model.stats().waiting == 0)
    wait_for(lambda: model.stats().running == 0)
    spy.allow()
    wait_for(spy.idle)
    assert (len(spy.calls), spy.steps) == (1, 3)
    wait_for(
        lambda: 'finished_reason="abort",model_name="ct2stream"} 3' in http.get("/metrics").text
    )


def test_a_client_that_takes_nothing_is_dropped(spied, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.01)
    model, spy = spied()
    spy.allow(1)
    body = [{"type": "http.request", "body": b'{"prompt": "a", "stream": true}'}]

    async def stall(*_):
        return body.pop() if body else await asyncio.Event().wait()

    scope = {"type": "http", "method": "POST", "path": TEXT, "headers": []}
    asyncio.run(create_app(model)(scope, stall, stall))
    assert model.stats().running == model.stats().waiting == 0


def test_metrics(held):
    http, *_ = held()
    http.post(TEXT, json={"prompt": ids(9), "max_tokens": 5, "n": 2})
    wait_for(lambda: '"length",model_name="ct2stream"} 2' in http.get("/metrics").text)
    families = text_string_to_metric_families(http.get("/metrics").text)
    values = {s.name.removeprefix("ct2stream:"): s.value for f in families for s in f.samples}
    assert (values["prompt_tokens_total"], values["generation_tokens_total"]) == (18, 10)
    assert values["num_requests_running"] == values["num_requests_waiting"] == 0
    assert values["time_to_first_token_seconds_count"] == values["request_success_total"] == 2


def test_the_api_key(held, shared_model):
    http, *_ = held({"api_key": "sesame"})
    for given in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
        for method, path in [
            ("POST", CHAT),
            ("POST", TEXT),
            ("GET", "/v1/models"),
            ("GET", "/metrics"),
        ]:
            assert http.request(method, path, headers={"Authorization": given}).status_code == 401
    assert http.get("/v1/models", headers={"Authorization": "Bearer sesame"}).status_code == 200
    assert http.get("/health").status_code == http.get("/").status_code == 200
    with pytest.raises(ValueError, match="empty"):
        create_app(shared_model, api_key="")


def test_cors_is_off_unless_asked_for(http, held):
    asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in http.options(CHAT, headers=asking).headers
    assert http.post(TEXT, headers=asking, content='{"prompt": "a"}').status_code == 415
    allowing, *_ = held({"cors_origins": ["https://app.example"]})
    granted = allowing.options(CHAT, headers=asking).headers
    assert granted["access-control-allow-origin"] == "https://app.example"


def test_unknown_routes(http):
    for path, status in [("/v1/embeddings", 404), ("/v1/models/other", 404), (CHAT, 405)]:
        response = http.get(path)
        assert response.status_code == status and "message" in response.json()["error"]


@pytest.mark.parametrize(("drain", "tokens"), [(PATIENCE, 1500), (0.2, 500_000)])
def test_sigterm_drains_up_to_a_limit(tiny, tmp_path, drain, tokens):
    (tmp_path / "corpus.txt").write_text("Some text that replies may repeat.")
    flags = ["--port", 0, "--drain", drain, "--context-length", 600_000]
    flags += ["--corpus", tmp_path / "corpus.txt"]
    with started(*COMMAND, "serve", tiny, *flags, env={"CT2STREAM_API_KEY": "k"}) as process:
        url = address(process.stderr)
        assert (
            url.startswith("http://127.0.0.1:") and httpx.get(f"{url}/metrics").status_code == 401
        )
        taken = run(*COMMAND, "serve", tiny, "--port", url.split(":")[-1])
        assert taken.returncode == 1 and "Change --host or --port" in taken.stderr
        body = {"prompt": "a", "max_tokens": tokens, "stream": True}
        with httpx.stream(
            "POST", url + TEXT, json=body, headers={"Authorization": "Bearer k"}
        ) as response:
            lines = response.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            last = list(lines)[-2]
        assert (last == "data: [DONE]") if drain > 1 else ('"shutting_down"' in last)
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
