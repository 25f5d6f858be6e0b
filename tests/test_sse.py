"""`EventStreamResponse`, in a Starlette app on a real socket."""

import threading
from contextlib import ExitStack, suppress

import anyio
import httpx
import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.routing import Route

import ct2stream
from ct2stream.sse import EventStreamResponse
from ct2stream.testing import scripted
from tests.helpers import PATIENCE, serving, wait_for
from tests.wire import named_events, send_raw

TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
CALL = {"name": "get_weather", "arguments": {"city": "Lyon"}}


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


def test_the_events(client_of, afterwards):
    http = client_of(scripted(["<think>Let me see.</think>Hello, wörld.", CALL]))
    response = http.post("/", json={"messages": "Hi"})
    called = named_events(http.post("/", json={"messages": "Hi", "tools": TOOLS}))
    *pieces, (last, end) = named_events(response)
    assert "".join(text for name, text in pieces if name is None) == "Hello, wörld."
    assert "".join(text for name, text in pieces if name == "reasoning") == "Let me see."
    assert (last, end["finish_reason"], end["usage"]["completion_tokens"]) == ("end", "stop", 11)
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
        wait_for(spy.holds)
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


def answer_with(items):
    app = Starlette(routes=[Route("/", lambda _: EventStreamResponse(items()))])
    with serving(app) as url, httpx.stream("GET", url, timeout=PATIENCE) as response:
        received = b""
        with suppress(httpx.RemoteProtocolError):  # a server drops the connection of a crash
            for piece in response.iter_bytes():
                received += piece
        return httpx.Response(response.status_code, headers=response.headers, content=received)


def test_several_streams_and_the_apps_own_events_end_once():
    model = scripted([CALL, "Sunny.", "Weather"])

    async def items():
        yield "sources", [ct2stream.ReasoningDelta("a\n\nb")]
        yield (stream := model.chat("Hi", tools=TOOLS))
        assert (await stream.result()).tool_calls
        yield model.chat("And?")
        yield "title", (await model.chat("A title?").result()).text

    sources, call, *rest, (last, end) = named_events(answer_with(items))
    assert (sources, call[0]) == (("sources", [{"text": "a\n\nb"}]), "tool_call")
    assert (rest, last) == ([(None, "Sunny."), ("title", "Weather")], "end")
    assert end["usage"]["completion_tokens"] == model.stats().generated_tokens - 2


@pytest.mark.parametrize(
    ("error", "status", "told"),
    [
        (ct2stream.OverloadedError("Busy"), 429, "Busy"),
        (ExceptionGroup("", [ct2stream.OverloadedError("Busy")]), 429, "Busy"),
        (HTTPException(403, "Secret"), 403, "log"),
    ],
)
def test_an_error_is_a_status_until_the_first_item(error, status, told):
    async def items(first=()):
        for item in first:
            yield item
        raise error

    assert answer_with(items).status_code == status
    _, (name, described) = named_events(answer_with(lambda: items([("a", np.int64(1))])))
    assert name == "error" and told in described["message"]


@pytest.mark.anyio
@pytest.mark.parametrize("item", ["text", ("end", 1), ("a\ndata: b", 1)])
async def test_an_item_that_is_no_event_is_refused(item):
    async def items():
        yield item

    with pytest.raises((TypeError, ValueError), match=r"named|pair"):
        await EventStreamResponse(items())({}, anyio.sleep_forever, None)


@pytest.mark.anyio
async def test_leaving_cancels_the_stream_and_closes_the_generator():
    begun, reasons = anyio.Event(), []

    async def items():
        try:
            yield (stream := model.chat("Hi"))
        finally:
            reasons.append((await stream.result()).finish_reason)

    async def send(_):
        begun.set()

    async def leave():
        await begun.wait()
        return {"type": "http.disconnect"}

    async with scripted(["word " * 500], delay=0.5) as model:
        await EventStreamResponse(items())({}, leave, send)
    assert reasons == ["cancelled"]
