"""The base of OpenAI's completions and chat completions, whose replies are numbered choices."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import ct2stream
from ct2stream.server.errors import Json
from ct2stream.server.exchange import Exchange
from ct2stream.server.protocols.choice_requests import ChoicesBody
from ct2stream.server.site import Site
from ct2stream.sse import event, task_group, to_json

B = TypeVar("B", bound=ChoicesBody)


class Choices(Exchange[B]):
    """A protocol implements `whole_choice` and `send_choice`."""

    def __init__(self, site: Site, body: B, id_prefix: str, kind: str) -> None:
        super().__init__(site, body)
        self.indexes = range(len(self.call.prompts) * self.call.n)
        self._envelope = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.site.name,
        }
        # Every chunk is the same except for its choice, so the rest is encoded once.
        no_usage = b',"usage":null' if self.asked.stream_options.include_usage else b""
        self._head = b'data: %s,"choices":[' % to_json(self._envelope)[:-1]
        self._tail = b"]%s}\n\n" % no_usage

    async def whole_choice(self, index: int) -> Json:
        raise NotImplementedError

    async def send_choice(self, index: int) -> None:
        raise NotImplementedError

    async def send_chunk(self, choice: Json) -> None:
        await self.write(self._head + to_json(choice) + self._tail)

    async def usages(self) -> list[ct2stream.Usage]:
        return [(await stream.result()).usage for stream in self.streams]

    async def reply(self) -> Json:
        counts = usage(await self.usages(), self.call.n)
        choices = [await self.whole_choice(index) for index in self.indexes]
        return {**self._envelope, "choices": choices, "usage": counts}

    async def send_events(self) -> None:
        async def send(index: int) -> None:
            # Let the other choices finish. `usages` then raises the same error.
            with suppress(ct2stream.ConstraintError):
                await self.send_choice(index)

        async with task_group() as tasks:
            for index in self.indexes:
                tasks.start_soon(send, index)
        counts = usage(await self.usages(), self.call.n)
        last = b"data: [DONE]\n\n"
        if self.asked.stream_options.include_usage:
            last = event({**self._envelope, "choices": [], "usage": counts}) + last
        await self.write(last)


def choice(index: int, content: Json, logprobs: Any = None, finish: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def usage(choices: Sequence[ct2stream.Usage], n: int = 1) -> Json:
    prompts = choices[::n]  # a prompt counts once, however many choices it has
    prompt_tokens = sum(one.prompt_tokens for one in prompts)
    completion_tokens = sum(one.completion_tokens for one in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in prompts)},
        "completion_tokens_details": {
            name: sum(getattr(one, name) for one in choices)
            for name in ("accepted_prediction_tokens", "rejected_prediction_tokens")
        },
    }
