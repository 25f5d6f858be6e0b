"""The JSON of replies, whole or in chunks."""

import codecs
import secrets
import time
from collections.abc import Sequence
from typing import Any

import ct2stream
from ct2stream.server.protocol import Ask

Json = dict[str, Any]
_NO_CHANCE = -9999.0  # JSON has no infinity


class Choice:
    """Shapes one choice. It keeps count of the tokens and the text that it has described."""

    def __init__(self, model: ct2stream.Model, ask: Ask, index: int) -> None:
        self._model, self._ask, self._index = model, ask, index
        self._tokens = self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> Json:
        return self._shape({"delta": {"role": "assistant", "content": ""}})

    def piece(self, chunk: ct2stream.Chunk) -> Json:
        content = {"delta": {"content": chunk.text}} if self._ask.chat else {"text": chunk.text}
        return self._shape(content, chunk.token_ids, chunk.logprobs)

    def closing(self, result: ct2stream.Result) -> Json:
        """The last chunk. It has the log-probs of the tokens that brought no text."""
        return self._ending({"delta": {}} if self._ask.chat else {"text": ""}, result)

    def whole(self, result: ct2stream.Result) -> Json:
        message = {"message": {"role": "assistant", "content": result.text}}
        return self._ending(message if self._ask.chat else {"text": result.text}, result)

    def _ending(self, content: Json, result: ct2stream.Result) -> Json:
        logprobs = result.logprobs and result.logprobs[self._tokens :]
        shape = self._shape(content, result.token_ids[self._tokens :], logprobs)
        return {**shape, "finish_reason": result.finish_reason}

    def _shape(
        self, content: Json, ids: Sequence[int] = (), logprobs: list[float] | None = None
    ) -> Json:
        self._tokens += len(ids)
        described = self._logprobs(ids, logprobs) if logprobs else None
        return {"index": self._index, **content, "logprobs": described, "finish_reason": None}

    def _logprobs(self, ids: Sequence[int], logprobs: list[float]) -> Json:
        spellings = [self._model.token_bytes(i) for i in ids]
        tokens = [data.decode(errors="replace") for data in spellings]
        values = [value if value > _NO_CHANCE else _NO_CHANCE for value in logprobs]
        top = self._ask.top_logprobs
        if self._ask.chat:
            items = [
                {"token": token, "logprob": value, "bytes": list(data)}
                for token, value, data in zip(tokens, values, spellings, strict=True)
            ]
            return {"content": [{**item, "top_logprobs": [item] * top} for item in items]}
        offsets = []
        for data in spellings:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(data))
        tops = [{token: value} for token, value in zip(tokens, values, strict=True)]
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops if top else None,
            "text_offset": offsets,
        }


def envelope(ask: Ask, model_name: str) -> Json:
    """The fields that every chunk of one reply shares."""
    chat_kind = "chat.completion.chunk" if ask.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if ask.chat else 'cmpl'}-{secrets.token_hex(12)}",
        "object": chat_kind if ask.chat else "text_completion",
        "created": int(time.time()),
        "model": model_name,
    }


def usage(ask: Ask, results: list[ct2stream.Result]) -> Json:
    choices = [result.usage for result in results]
    prompts = choices[:: ask.n]  # a prompt counts once, however many choices it has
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
