"""The model calls a function, and answers from its result. Run: python examples/tool_loop.py"""

import asyncio
import os

import ct2stream

MODEL = os.environ.get("MODEL", "ibm-granite/granite-4.0-350m")


def get_weather(city: str) -> str:
    """Tell the weather in a city.

    Args:
        city: The city's name.
    """
    return {"Lyon": "Sunny, 24 degrees", "Oban": "Rain, 11 degrees"}.get(city, "Unknown")


def run(call: ct2stream.ToolCall) -> str:
    """A call is the model's text: check it, and tell the model what was wrong."""
    match call.name, call.arguments:
        case "get_weather", {"city": str(city)}:
            return get_weather(city)
    return "Error: the only tool is get_weather, and it takes a city."


async def main() -> None:
    history = [{"role": "user", "content": "What is the weather in Lyon?"}]
    async with ct2stream.load(MODEL) as model:
        for _ in range(5):  # a model may never stop calling
            stream = model.chat(history, tools=[get_weather], temperature=0, max_tokens=100)
            async for text in stream:
                print(text, end="", flush=True)
            result = await stream.result()
            history.append(result.message)
            for call in result.tool_calls:
                output = run(call)
                print(f"[{call.name} {call.arguments}: {output}]")
                history.append({"role": "tool", "tool_call_id": call.id, "content": output})
            if not result.tool_calls:
                break
    print()


asyncio.run(main())
