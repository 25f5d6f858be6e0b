"""OpenAI's completions."""

from typing import Any

import ct2stream
from ct2stream.server.errors import Json
from ct2stream.server.logprobs import Describer
from ct2stream.server.protocols.choice_requests import CompletionRequest
from ct2stream.server.protocols.choices import Choices, choice
from ct2stream.server.site import Site


class Completion(Choices[CompletionRequest]):
    def __init__(self, site: Site, body: CompletionRequest) -> None:
        super().__init__(site, body)
        self.open("cmpl", "text_completion")

    def describer(self, index: int) -> Describer:
        return Describer(self.site.model)

    async def whole_choice(self, index: int, result: ct2stream.Result) -> Json:
        logprobs = self.describer(index).as_columns(result) if result.logprobs else None
        return self._last_choice(index, result.text, logprobs, result)

    async def send_choice(self, index: int) -> None:
        stream, tokens = self.streams[index], self.describer(index)
        async for chunk in stream.chunks():
            logprobs = tokens.as_columns(chunk) if chunk.logprobs else None
            await self.send_chunk(choice(index, {"text": chunk.text}, logprobs))
        # The last chunk has the log-probs of the tokens that brought no text.
        result = await stream.result()
        left = len(result.logprobs or ()) > tokens.described
        logprobs = tokens.as_columns(result, tokens.described) if left else None
        await self.send_chunk(self._last_choice(index, "", logprobs, result))

    def _last_choice(self, index: int, text: str, logprobs: Any, result: ct2stream.Result) -> Json:
        dropped = {"dropped_tokens": result.dropped_tokens} if self.asked.truncate else {}
        return choice(index, {"text": text}, logprobs, result.finish_reason) | dropped
