"""What OpenAI's completions and chat completions share: numbered choices, in one envelope."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import anyio

import ct2stream
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.exchange import Exchange
from ct2stream.server.protocols.choice_requests import ChoicesBody
from ct2stream.sse import event, to_json

B = TypeVar("B", bound=ChoicesBody)


class Choices(Exchange[B]):
    """A protocol calls `open`, and gives `whole_choice` and `send_choice`."""

    def open(self, id_prefix: str, kind: str) -> None:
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

    async def whole_choice(self, index: int, result: ct2stream.Result) -> Json:
        raise NotImplementedError

    async def send_choice(self, index: int) -> None:
        raise NotImplementedError

    async def send_chunk(self, choice: Json) -> None:
        await self.write(self._head + to_json(choice) + self._tail)

    async def reply(self, results: list[ct2stream.Result]) -> Json:
        choices = [await self.whole_choice(*numbered) for numbered in enumerate(results)]
        return {**self._envelope, "choices": choices, "usage": usage(results, self.asked.n)}

    async def send_events(self) -> None:
        async def send(index: int) -> None:
            with suppress(ct2stream.ConstraintError):  # it is raised below, so the others can end
                await self.send_choice(index)

        async with anyio.create_task_group() as tasks:
            for index in range(len(self.call.prompts) * self.call.n):
                tasks.start_soon(send, index)
        results = await self.results()
        last = b"data: [DONE]\n\n"
        if self.asked.stream_options.include_usage:
            counts = usage(results, self.asked.n)
            last = event({**self._envelope, "choices": [], "usage": counts}) + last
        await self.write(last)

    def error_events(self, error: ApiError) -> bytes:
        return event(error.for_openai())


def choice(index: int, content: Json, logprobs: Any = None, finish: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def usage(results: Sequence[ct2stream.Result], n: int = 1) -> Json:
    choices = [result.usage for result in results]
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
