"""What a user's type checker must infer. `make lint` checks this file, and nothing runs it."""

import enum
from typing import Any, Literal, assert_type

import pydantic

import ct2stream


class Person(pydantic.BaseModel):
    name: str


class Mood(enum.Enum):
    GOOD = "good"


Answer = Literal["yes", "no"]


async def awaited(model: ct2stream.Model) -> None:
    assert_type((await model.chat("", json_schema=Person).result()).parsed, Person | None)
    assert_type((await model.generate("", choices=Mood).result()).parsed, Mood | None)
    assert_type((await model.chat("", choices=["a"], tools=[]).result()).parsed, str | None)
    assert_type((await model.chat("", json_schema={}).result()).parsed, Any | None)
    assert_type((await model.chat_batch([], json_schema=Person).results())[0].parsed, Person | None)
    assert_type(await model.classify("", Mood), dict[Mood, float])
    # mypy takes a Literal, but infers nothing from one that stands in a union of types.
    answer: Answer | None = (await model.chat("", choices=Answer).result()).parsed
    assert answer in await model.classify("", Answer)
    plain: ct2stream.Stream = model.chat("", json_schema=Person, truncate="oldest")
    plain.cancel()


def blocking(model: ct2stream.SyncModel) -> None:
    assert_type(model.chat("", json_schema=Person).result().parsed, Person | None)
    assert_type(model.generate_batch([], choices=Mood)[0].result().parsed, Mood | None)
    assert_type(model.classify("", ["a"]), dict[str, float])
    model.chat("", temprature=1)  # type: ignore[call-arg]
