"""Completions that tell of their prompts: `echo`, `prompt_logprobs` and a `max_tokens` of 0."""

from typing import Any

import anyio

import ct2stream
from ct2stream.server.access import Record
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.logprobs import Describer
from ct2stream.server.protocols.choice_requests import CompletionRequest
from ct2stream.server.protocols.choices import choice
from ct2stream.server.protocols.completions import Completion
from ct2stream.server.site import Site, blaming

_SCORING_OPTIONS = ("priority", "cache_salt", "request_id")
_MOST_CHARACTERS = 64  # for each token of the context
_NO_TOKENS = ct2stream.Score(0, True, [], [], [], None)


def complete(site: Site, body: CompletionRequest) -> Completion:
    return Echo(site, body) if body.about_prompt else Completion(site, body)


def _no_reply(usage: ct2stream.Usage) -> ct2stream.Result:
    return ct2stream.Result(
        text="",
        token_ids=[],
        logprobs=None,
        finish_reason="length",
        stop_string=None,
        usage=usage,
        timings=ct2stream.Timings(None, None, 0),
        top_logprobs=None,
        reasoning=None,
        tool_calls=[],
        parsed=None,
        message={},
        dropped_messages=0,
        dropped_tokens=0,
        request_id=None,
    )


class Echo(Completion):
    """Its replies start once their prompts are scored, and so find them in the prefix cache."""

    def start(self) -> list[ct2stream.Stream]:
        model, asked = self.site.model, self.asked
        self._generates = self.options.get("max_tokens") != 0
        self._has_logprobs = asked.echo and asked.logprobs is not False
        self._is_scored = self._has_logprobs or asked.prompt_logprobs is not None
        if self._is_scored and model.can_translate:
            raise ApiError.unsupported(
                "echo" if self._has_logprobs else "prompt_logprobs",
                "An encoder-decoder does not predict its prompt, so that has no log-probs.",
            )
        if not self._generates and self.options.get("min_tokens"):
            raise ApiError("min_tokens must not exceed max_tokens (0).", "min_tokens")
        options: Json = self.options if self._generates else self.options | {"max_tokens": 1}
        with blaming(asked):  # a bad option is refused before any work is done
            model.generate_batch([], **options)
        self._ids: list[list[int]] = [[] for _ in self.call.prompts]
        self._scores = [_NO_TOKENS for _ in self.call.prompts]
        return []

    async def begin(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for place in range(len(self.call.prompts)):
                    tasks.start_soon(self._read, place)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        if self._generates:
            self.streams = super().start()
            await super().begin()
        else:
            Record.of(self._request).prompt_tokens = sum(map(len, self._ids))

    async def _read(self, place: int) -> None:
        model = self.site.model
        options = {name: self.options.get(name) for name in _SCORING_OPTIONS}
        ids = self._ids[place] = await self._tokenize(self.call.prompts[place])
        if self._is_scored:
            top = max(self.options.get("top_logprobs") or 0, self.asked.prompt_logprobs or 0)
            scores = await model.score(ids[:1], [ids[1:]], top_logprobs=top, **options)
            (self._scores[place],) = scores

    async def _tokenize(self, prompt: Any) -> list[int]:
        """A text that is far too long is refused untokenized, as it is for a reply."""
        model = self.site.model
        if isinstance(prompt, str) and len(prompt) > _MOST_CHARACTERS * model.context_length:
            raise ct2stream.ContextLengthError(len(prompt) // 4, model.context_length, True)
        ids = await anyio.to_thread.run_sync(model.tokenize, prompt) if prompt else []
        if not ids:
            raise ct2stream.PromptError("The prompt is empty. Give at least one token.")
        if len(ids) > model.context_length:
            raise ct2stream.ContextLengthError(len(ids), model.context_length)
        return ids

    async def results(self) -> list[ct2stream.Result]:
        if self._generates:
            return await super().results()
        usages = [ct2stream.Usage(len(ids), 0, 0, 0, 0) for ids in self._ids]
        return [_no_reply(usage) for usage in usages for _ in range(self.call.n)]

    def describer(self, index: int) -> Describer:
        return Describer(self.site.model, len(self._text(index)))

    async def whole_choice(self, index: int, result: ct2stream.Result) -> Json:
        whole = await super().whole_choice(index, result)
        return whole | await anyio.to_thread.run_sync(self._with_prompt, index, whole)

    async def send_choice(self, index: int) -> None:
        if self.asked.echo:
            logprobs = await anyio.to_thread.run_sync(self._logprobs, index)
            await self.send_chunk(choice(index, {"text": self._text(index)}, logprobs))
        if self._generates:
            await super().send_choice(index)
        else:
            await self.send_chunk(choice(index, {"text": ""}, None, "length"))

    def _with_prompt(self, index: int, reply: Json) -> Json:
        fields: Json = {"text": self._text(index) + reply["text"]}
        if columns := self._logprobs(index):
            rest = reply["logprobs"] or {}
            fields["logprobs"] = {
                name: column and column + (rest.get(name) or []) for name, column in columns.items()
            }
        if (count := self.asked.prompt_logprobs) is not None:
            score = self._scores[index // self.call.n]
            fields["prompt_logprobs"] = Describer(self.site.model).prompt_logprobs(score, count)
        return fields

    def _text(self, index: int) -> str:
        """What a choice's text starts with."""
        if not self.asked.echo:
            return ""
        prompt = self.call.prompts[index // self.call.n]
        return prompt if isinstance(prompt, str) else self.site.model.detokenize(prompt)

    def _logprobs(self, index: int) -> Json | None:
        if not self._has_logprobs:
            return None
        place, count = index // self.call.n, self.options.get("top_logprobs") or 0
        describer, first = Describer(self.site.model), self._ids[place][0]
        return describer.prompt_columns(self._text(index), first, self._scores[place], count)
