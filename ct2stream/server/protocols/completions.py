"""OpenAI's completions, including those that echo or score their prompts."""

from typing import Any

import anyio

import ct2stream
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.logprobs import Describer
from ct2stream.server.protocols.choice_requests import CompletionRequest
from ct2stream.server.protocols.choices import Choices, choice
from ct2stream.server.site import Site, blaming
from ct2stream.sse import task_group

_SCORING_OPTIONS = ("priority", "cache_salt", "request_id")
_MOST_CHARACTERS = 64  # for each token of the context


def create(site: Site, body: CompletionRequest) -> "Completion":
    return (Echo if body.about_prompt else Completion)(site, body)


class Completion(Choices[CompletionRequest]):
    def __init__(self, site: Site, body: CompletionRequest) -> None:
        super().__init__(site, body, "cmpl", "text_completion")

    def echoed(self, index: int) -> str:
        """The text that comes before the reply in a choice."""
        return ""

    async def whole_choice(self, index: int) -> Json:
        result = await self.streams[index].result()
        tokens = Describer(self.site.model, len(self.echoed(index)))
        logprobs = tokens.as_columns(result) if result.logprobs else None
        return self._last_choice(index, result.text, logprobs, result)

    async def send_choice(self, index: int) -> None:
        stream, tokens = self.streams[index], Describer(self.site.model, len(self.echoed(index)))
        async for chunk in stream.chunks():
            logprobs = tokens.as_columns(chunk) if chunk.logprobs else None
            await self.send_chunk(choice(index, {"text": chunk.text}, logprobs))
        # The last chunk has the log-probs of any final tokens that produced no text.
        result = await stream.result()
        left = len(result.logprobs or ()) > tokens.described
        logprobs = tokens.as_columns(result, tokens.described) if left else None
        await self.send_chunk(self._last_choice(index, "", logprobs, result))

    def _last_choice(self, index: int, text: str, logprobs: Any, result: ct2stream.Result) -> Json:
        dropped = {"dropped_tokens": result.dropped_tokens} if self.asked.truncate else {}
        return choice(index, {"text": text}, logprobs, result.finish_reason) | dropped


class Echo(Completion):
    """A completion with `echo`, `prompt_logprobs` or `max_tokens: 0`.

    The replies start only after the prompts are scored, so that they find them in the prefix cache.
    """

    def start(self) -> list[ct2stream.Stream]:
        model, asked = self.site.model, self.asked
        self._generates = self.options.get("max_tokens") != 0
        self._has_logprobs = asked.echo and asked.logprobs is not False
        self._is_scored = self._has_logprobs or asked.prompt_logprobs is not None
        self._top = max(asked.top_count, asked.prompt_logprobs or 0)
        if self._is_scored and model.can_translate:
            raise ApiError.unsupported(
                "echo" if self._has_logprobs else "prompt_logprobs",
                "An encoder-decoder does not predict its prompt, so the prompt has no log-probs.",
            )
        if not self._generates and self.options.get("min_tokens"):
            raise ApiError("min_tokens must not exceed max_tokens (0).", "min_tokens")
        options: Json = self.options | {"top_logprobs": self._top or None}
        if not self._generates:
            options["max_tokens"] = 1
        with blaming(asked):  # an empty batch checks the options before any work is done
            model.generate_batch([], **options)
        # These three are keyed by the index of the prompt.
        self._ids: dict[int, list[int]] = {}
        self._texts: dict[int, str] = {}
        self._scores: dict[int, ct2stream.Score] = {}
        return []

    async def begin(self) -> None:
        async with task_group() as tasks:
            for place in range(len(self.call.prompts)):
                tasks.start_soon(self._read, place)
        self.record.prompt_tokens = sum(map(len, self._ids.values()))
        if self._generates:
            self.streams = super().start()
            await super().begin()

    async def _read(self, place: int) -> None:
        ids, text = await anyio.to_thread.run_sync(self._ids_and_text, self.call.prompts[place])
        self._ids[place], self._texts[place] = ids, text
        if self._is_scored:
            options = {name: self.options.get(name) for name in _SCORING_OPTIONS}
            scoring = self.site.model.score(ids[:1], [ids[1:]], top_logprobs=self._top, **options)
            (self._scores[place],) = await scoring

    def _ids_and_text(self, prompt: Any) -> tuple[list[int], str]:
        """`tokenize` and `detokenize` accept any length, so the limits are enforced here."""
        model = self.site.model
        if isinstance(prompt, str) and len(prompt) > _MOST_CHARACTERS * model.context_length:
            raise ct2stream.ContextLengthError(len(prompt) // 4, model.context_length, True)
        if not prompt or not (ids := model.tokenize(prompt)):
            raise ct2stream.PromptError("The prompt is empty. Give at least one token.")
        if len(ids) > model.context_length:
            raise ct2stream.ContextLengthError(len(ids), model.context_length)
        return ids, prompt if isinstance(prompt, str) else model.detokenize(ids)

    def echoed(self, index: int) -> str:
        return self._texts[index // self.call.n] if self.asked.echo else ""

    async def usages(self) -> list[ct2stream.Usage]:
        if self._generates:
            return await super().usages()
        return [ct2stream.Usage(len(self._ids[i // self.call.n]), 0, 0, 0, 0) for i in self.indexes]

    async def whole_choice(self, index: int) -> Json:
        reply = await super().whole_choice(index) if self._generates else _no_reply(index)
        return reply | await anyio.to_thread.run_sync(self._with_prompt, index, reply)

    async def send_choice(self, index: int) -> None:
        if self.asked.echo:
            logprobs = await anyio.to_thread.run_sync(self._logprobs, index)
            await self.send_chunk(choice(index, {"text": self.echoed(index)}, logprobs))
        if self._generates:
            await super().send_choice(index)
        else:
            await self.send_chunk(_no_reply(index))

    def _with_prompt(self, index: int, reply: Json) -> Json:
        fields: Json = {"text": self.echoed(index) + reply["text"]}
        if columns := self._logprobs(index):
            rest = reply["logprobs"] or {}
            fields["logprobs"] = {
                name: column and column + (rest.get(name) or []) for name, column in columns.items()
            }
        if (count := self.asked.prompt_logprobs) is not None:
            score = self._scores[index // self.call.n]
            fields["prompt_logprobs"] = Describer(self.site.model).prompt_logprobs(score, count)
        return fields

    def _logprobs(self, index: int) -> Json | None:
        if not self._has_logprobs:
            return None
        place = index // self.call.n
        return Describer(self.site.model).prompt_columns(
            self.echoed(index), self._ids[place][0], self._scores[place], self.asked.top_count
        )


def _no_reply(index: int) -> Json:
    return choice(index, {"text": ""}, None, "length")
