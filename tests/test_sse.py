"""`EventStreamResponse`, in a Starlette app on a real socket."""

import threading
from contextlib import ExitStack

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.routing import Route

from ct2stream.sse import EventStreamResponse
from tests.helpers import PATIENCE, serving, wait_for
from tests.puppet import GREETING, THOUGHT, served_puppet
from tests.wire import named_events, send_raw


@pytest.fixture
def afterwards():
    return threading.Event()


@pytest.fixture
def client_of(afterwards):
    with ExitStack() as stack:

        def make(model):
            async def ask(request):
                stream = model.chat(**await request.json())
                response = EventStreamResponse(stream, headers={"X-Mine": "1"})
                response.background = BackgroundTask(afterwards.set)
                return response

            app = Starlette(routes=[Route("/", ask, methods=["POST"])])
            url = stack.enter_context(serving(app))
            return stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE))

        yield make


def test_the_events(client_of, tmp_path, afterwards):
    with served_puppet(tmp_path) as (model, _):
        http = client_of(model)
        response = http.post("/", json={"messages": "Hi", "template_args": {"enable_thinking": 1}})
        tools = [{"type": "function", "function": {"name": "get_weather"}}]
        called = named_events(http.post("/", json={"messages": "Hi", "tools": tools}))
    *pieces, (last, end) = named_events(response)
    assert "".join(text for name, text in pieces if name is None) == GREETING
    assert "".join(text for name, text in pieces if name == "reasoning") == THOUGHT
    assert (last, end["finish_reason"], end["usage"]["completion_tokens"]) == ("end", "stop", 8)
    assert response.headers["x-mine"] == "1" and afterwards.wait(PATIENCE)
    assert [name for name, _ in called] == ["tool_call", "end"]
    assert (called[0][1]["name"], called[0][1]["arguments"]) == ("get_weather", {"city": "Lyon"})


def test_errors_before_and_after_the_headers(client_of, spied):
    model, spy = spied()
    http = client_of(model)
    refused = http.post("/", json={"messages": "a b " * 2000})
    assert (refused.status_code, refused.json()["error"]["type"]) == (400, "ContextLengthError")
    spy.before_step = lambda step: 1 / (spy.steps < 20)
    *pieces, (name, error) = named_events(http.post("/", json={"messages": "Hi"}))
    assert pieces and (name, error["type"]) == ("error", "GenerationError")


def test_a_client_that_leaves_cancels(client_of, spied, afterwards):
    model, spy = spied()
    spy.allow(2)
    with send_raw(client_of(model), {"messages": "Hi"}, "/"):
        wait_for(lambda: spy.steps == 2)
    assert afterwards.wait(PATIENCE)
    spy.allow()
    wait_for(spy.idle)
    assert spy.steps == 3


@pytest.mark.anyio
async def test_it_needs_no_particular_server(model):
    sent = []

    async def send(message):
        sent.append(message)

    await EventStreamResponse(model.chat("Hi", max_tokens=5))({}, anyio.sleep_forever, send)
    assert sent[-2]["body"].startswith(b"event: end") and not sent[-1].get("more_body")


def test_a_sync_stream_is_refused(load):
    with pytest.raises(TypeError, match="SyncStream"):
        EventStreamResponse(load().chat("Hi"))
