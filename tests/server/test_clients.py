"""Each common client, on its default settings: a streamed chat, a tool and a structured reply."""

import asyncio
import json
import socket
from contextlib import ExitStack

import pydantic
import pytest

from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.helpers import serving

HI = [{"role": "user", "content": "Hi"}]
LYON = {"city": "Lyon"}
GREETING, THOUGHT, FORECAST = "Hello there, wörld.", "Let me see.", "It is sunny."
PONDERED, PLACE = f"<think>{THOUGHT}</think>{GREETING}", json.dumps(LYON)
CALL = {"name": "get_weather", "arguments": LYON}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tell the weather.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
# Nothing may be reported or looked up anywhere.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture
def say(monkeypatch):
    """Serves a script. Clients are pointed at it by their environment, and can reach no other."""
    look_up, elsewhere = socket.getaddrinfo, []

    def only_here(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(host)
            raise OSError(f"{host} is not the server under test")
        return look_up(host, *rest, **options)

    def serve(*replies):
        models.append(scripted(replies))
        url = stack.enter_context(serving(create_app(models[-1])))
        here = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
        here |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
        for name, value in (OFFLINE | here).items():
            monkeypatch.setenv(name, value)
        return url

    for name in ("OPENAI_API_BASE", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", only_here)
    models = []
    with ExitStack() as stack:
        yield serve
    assert not elsewhere
    # What a script cannot show: that each result of a tool has reached the model.
    asked = [m for request in models[0].requests for m in request.messages or ()]
    results = [m["content"] for m in asked if m["role"] == "tool"]
    assert all("sunny" in str(result) for result in results)
    assert results or not any(request.tools for request in models[0].requests)


@pytest.fixture
def weather():
    """A tool, which notes the cities that it is asked about."""

    def get_weather(city: str) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return "sunny"

    asked = get_weather.asked = []
    return get_weather


def test_openai_chat(say):
    say(GREETING, CALL, CALL, FORECAST, FORECAST, PLACE)
    openai = pytest.importorskip("openai")
    chat = openai.OpenAI().chat.completions
    with chat.stream(model="m", messages=HI) as stream:
        assert stream.get_final_completion().choices[0].message.content == GREETING

    whole = chat.create(model="m", messages=HI, tools=TOOLS)
    with chat.stream(model="m", messages=HI, tools=TOOLS) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for completion in (whole, streamed):
        (choice,) = completion.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == LYON
        told = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
        reply = chat.create(model="m", messages=told, tools=TOOLS)
        assert reply.choices[0].message.content == FORECAST

    parsed = chat.parse(model="m", messages=HI, response_format=Place)
    assert parsed.choices[0].message.parsed == Place(**LYON)


def test_openai_responses(say):
    say(PONDERED, CALL, FORECAST, PLACE)
    openai = pytest.importorskip("openai")
    responses = openai.OpenAI().responses
    with responses.stream(model="m", input="Hi", reasoning={"effort": "low"}) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert "".join(pieces) == final.output_text == GREETING and len(pieces) > 1
    assert final.output[0].content[0].text == THOUGHT

    tools = [{"type": "function", **FUNCTION}]
    with responses.stream(model="m", input=HI, tools=tools) as stream:
        output = (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", LYON)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    told = responses.create(model="m", input=[*HI, *output, result], tools=tools)
    assert told.output_text == FORECAST

    assert responses.parse(model="m", input="Hi", text_format=Place).output_parsed == Place(**LYON)


def test_anthropic(say):
    say(PONDERED, CALL, CALL, FORECAST, FORECAST, PLACE, "Refused")
    anthropic = pytest.importorskip("anthropic")
    messages, asked = anthropic.Anthropic().messages, {"model": "m", "max_tokens": 2048}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    with messages.stream(**asked, messages=HI, thinking=thinking) as stream:
        assert "".join(stream.text_stream) == GREETING
        final = stream.get_final_message()
    assert (final.content[0].thinking, final.stop_reason) == (THOUGHT, "end_turn")
    counted = messages.count_tokens(model="m", messages=HI, thinking=thinking).input_tokens
    assert final.usage.input_tokens + final.usage.cache_read_input_tokens == counted

    tools = [{"name": "get_weather", "input_schema": SCHEMA}]
    whole = messages.create(**asked, messages=HI, tools=tools)
    with messages.stream(**asked, messages=HI, tools=tools) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "get_weather", LYON)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        told = messages.create(**asked, messages=[*HI, *turns], tools=tools)
        assert told.content[0].text == FORECAST

    parsed = messages.parse(**asked, messages=HI, output_format=Place)
    assert parsed.parsed_output == Place(**LYON)
    with pytest.raises(anthropic.BadRequestError, match="messages") as caught:
        messages.create(**asked, messages=[])
    assert caught.value.request_id


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(say, weather, options):
    say(GREETING, CALL, FORECAST, PLACE)
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model="m", **options)
    from langchain_core.tools import tool

    assert "".join(chunk.text for chunk in chat.stream("Hi")) == GREETING

    with_tools = chat.bind_tools([weather])
    first, *rest = with_tools.stream(HI)
    asking = sum(rest, first)
    results = [tool(weather).invoke(call) for call in asking.tool_calls]
    assert with_tools.invoke([*HI, asking, *results]).text == FORECAST
    assert weather.asked == ["Lyon"]

    assert chat.with_structured_output(Place).invoke("Hi") == Place(**LYON)


def test_langchain_completions(say):
    say(" there, wörld.", " there, wörld.", " sunny.")
    text = pytest.importorskip("langchain_openai").OpenAI(model="m", temperature=0)
    assert "".join(text.stream("Hello")) == text.batch(["Hello", "It is"])[0] == " there, wörld."


@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about its own types
def test_litellm(say):
    url = say(GREETING, CALL, FORECAST, PLACE)
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    where = {"model": "openai/m", "api_base": f"{url}/v1"}
    chunks = litellm.completion(**where, messages=HI, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == GREETING

    asking = litellm.completion(**where, messages=HI, tools=TOOLS).choices[0].message
    (call,) = asking.tool_calls
    assert json.loads(call.function.arguments) == LYON
    told = [*HI, asking, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    reply = litellm.completion(**where, messages=told, tools=TOOLS)
    assert reply.choices[0].message.content == FORECAST

    reply = litellm.completion(**where, messages=HI, response_format=Place)
    assert json.loads(reply.choices[0].message.content) == LYON


@pytest.mark.parametrize("model", ["openai:m", "openai-chat:m", "anthropic:m"])
def test_pydantic_ai(say, weather, model):
    say(GREETING, CALL, FORECAST, {**CALL, "name": "final_result"})
    agent = pytest.importorskip("pydantic_ai").Agent

    async def use():
        async with agent(model).run_stream("Hi") as run:
            assert "".join([piece async for piece in run.stream_text(delta=True)]) == GREETING
        assert (await agent(model, tools=[weather]).run("Hi")).output == FORECAST
        assert weather.asked == ["Lyon"]
        assert (await agent(model, output_type=Place).run("Hi")).output == Place(**LYON)

    asyncio.run(use())


def test_openai_agents(say, weather):
    say(GREETING, CALL, FORECAST, PLACE)
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    def agent(**options):
        return agents.Agent(name="a", model="m", **options)

    async def use():
        run = agents.Runner.run_streamed(agent(), "Hi")
        raw = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
        pieces = [event.delta for event in raw if event.type == "response.output_text.delta"]
        assert "".join(pieces) == run.final_output == GREETING
        run = await agents.Runner.run(agent(tools=[agents.function_tool(weather)]), "Hi")
        assert (run.final_output, weather.asked) == (FORECAST, ["Lyon"])
        run = await agents.Runner.run(agent(output_type=Place), "Hi")
        assert run.final_output == Place(**LYON)

    asyncio.run(use())
