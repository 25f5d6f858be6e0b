"""Log-probs, as OpenAI's APIs give them."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import ct2stream
from ct2stream.server.errors import Json

_NO_CHANCE = -9999.0  # JSON has no infinity

Scored = ct2stream.Chunk | ct2stream.TextDelta | ct2stream.Result | ct2stream.Score


def _likeliest(score: ct2stream.Score, count: int) -> list[dict[int, float]]:
    return [dict(islice(top.items(), count)) for top in score.top_logprobs or ()]


class Describer:
    """Formats the log-probs of one reply's tokens, and counts the tokens that it has formatted."""

    def __init__(self, model: ct2stream.Model, offset: int = 0) -> None:
        """`offset` is where the reply's text starts, after an echoed prompt."""
        self._model, self._offset = model, offset
        self.described = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def as_items(self, scored: Scored, skip: int = 0) -> list[Json]:
        """The format of chat completions and of Responses: one object for each token."""
        return [
            {**self._item(*chosen), "top_logprobs": [self._item(*one) for one in top.items()]}
            for chosen, top in self._tokens(scored, skip)
        ]

    def as_columns(self, scored: Scored, skip: int = 0) -> Json:
        """The format of completions: parallel lists. The top tokens include the chosen one."""
        tokens, values, tops, offsets = [], [], [], []
        for chosen, top in self._tokens(scored, skip):
            item = self._item(*chosen)
            tokens.append(item["token"])
            values.append(item["logprob"])
            # Tokens that are parts of characters can have the same text. Keep the likeliest.
            likely: Json = {}
            for one in (*(self._item(*one) for one in top.items()), item):
                likely.setdefault(one["token"], one["logprob"])
            tops.append(likely)
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(bytes(item["bytes"])))
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops if scored.top_logprobs else None,
            "text_offset": offsets,
        }

    def prompt_columns(self, text: str, first: int, rest: ct2stream.Score, count: int) -> Json:
        """Like `as_columns`, for an echoed prompt. Its first token has no log-prob."""
        head = self.as_columns(ct2stream.Chunk("", [first], [0], None))
        head |= {"token_logprobs": [None], "top_logprobs": [None]}
        tail = self.as_columns(replace(rest, top_logprobs=_likeliest(rest, count)))
        columns: Json = {name: head[name] + (tail[name] or []) for name in head}
        # The tokenizer may have put a start token, or a space, before the text.
        added = max(0, self._offset - len(text))
        columns["text_offset"] = [max(0, offset - added) for offset in columns["text_offset"]]
        return columns if count else columns | {"top_logprobs": None}

    def prompt_logprobs(self, rest: ct2stream.Score, count: int) -> list[Json | None]:
        """vLLM's format: at each position, the actual token and the `count` likeliest, by id."""
        places: list[Json | None] = [None]
        for index, top in enumerate(_likeliest(rest, count)):
            own = rest.token_ids[index], rest.logprobs[index], rest.ranks[index]
            ranked = [(i, logprob, rank) for rank, (i, logprob) in enumerate(top.items(), 1)]
            place: Json = {}
            for i, logprob, rank in [own, *ranked]:
                item = self._item(i, logprob)
                entry = {"logprob": item["logprob"], "rank": rank, "decoded_token": item["token"]}
                place.setdefault(str(i), entry)
            places.append(place)
        return places

    def _tokens(
        self, scored: Scored, skip: int
    ) -> Iterator[tuple[tuple[int, float], dict[int, float]]]:
        for index, logprob in enumerate((scored.logprobs or [])[skip:], skip):
            self.described += 1
            top = scored.top_logprobs[index] if scored.top_logprobs else {}
            yield (scored.token_ids[index], logprob), top

    def _item(self, token_id: int, logprob: float) -> Json:
        data = self._model.token_bytes(token_id)
        value = logprob if logprob > _NO_CHANCE else _NO_CHANCE
        return {"token": data.decode(errors="replace"), "logprob": value, "bytes": list(data)}
