"""Each common client, on its default settings: a streamed chat, a tool and a structured reply."""

import asyncio
import json
import socket

import pydantic
import pytest

from tests.puppet import FORECAST, GREETING, THOUGHT, served_puppet

HI = [{"role": "user", "content": "Hi"}]
LYON = {"city": "Lyon"}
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


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Every client is pointed here by its environment too, so none can fall back on its maker."""
    look_up, elsewhere = socket.getaddrinfo, []

    def only_here(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(host)
            raise OSError(f"{host} is not the server under test")
        return look_up(host, *rest, **options)

    with (
        served_puppet(tmp_path_factory.mktemp("puppet")) as (_, url),
        pytest.MonkeyPatch.context() as patch,
    ):
        here = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
        here |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
        for name, value in (OFFLINE | here).items():
            patch.setenv(name, value)
        for name in ("OPENAI_API_BASE", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"):
            patch.delenv(name, raising=False)
        patch.setenv("no_proxy", "*")
        patch.setattr(socket, "getaddrinfo", only_here)
        yield url
    assert not elsewhere


@pytest.fixture
def weather():
    """A tool, which notes the cities that it is asked about."""

    def get_weather(city: str) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return "sunny"

    asked = get_weather.asked = []
    return get_weather


def test_openai_chat(url):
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


def test_openai_responses(url):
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


def test_anthropic(url):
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
def test_langchain(url, weather, options):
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


def test_langchain_completions(url):
    text = pytest.importorskip("langchain_openai").OpenAI(model="m", temperature=0)
    assert "".join(text.stream("Hello")) == text.batch(["Hello", "It is"])[0] == " there, wörld."


@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about its own types
def test_litellm(url):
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
def test_pydantic_ai(url, weather, model):
    agent = pytest.importorskip("pydantic_ai").Agent

    async def use():
        async with agent(model).run_stream("Hi") as run:
            assert "".join([piece async for piece in run.stream_text(delta=True)]) == GREETING
        assert (await agent(model, tools=[weather]).run("Hi")).output == FORECAST
        assert weather.asked == ["Lyon"]
        assert (await agent(model, output_type=Place).run("Hi")).output == Place(**LYON)

    asyncio.run(use())


def test_openai_agents(url, weather):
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
