"""`--choices` over a file: each entry gets its likeliest label, and that label's probability."""

import itertools
from dataclasses import replace
from typing import Any

import ct2stream
from ct2stream.cli import records

_PREFIX = "ct2stream-label-"
# With tools, a reply may be a call and not a label.
_TAKEN = {"choices", *ct2stream.ScoreOptions.__annotations__} - {"tools"}


def option_of_replies(options: dict[str, Any]) -> str | None:
    """The first that needs a reply to be generated. A temperature of 0 asks for the likeliest."""
    greedy = {"temperature"} if options.get("temperature") == 0 else set()
    given = (name for name, value in options.items() if value is not None and value is not False)
    return next((name for name in given if name not in _TAKEN | greedy), None)


def has_blank(choices: Any) -> bool:
    """A blank choice can be generated, as an empty reply, but it is no label."""
    return isinstance(choices, list) and any(not str(choice).strip() for choice in choices)


class Labeller:
    def __init__(self, model: ct2stream.Model) -> None:
        self._model, self._ids = model, itertools.count()
        self._results: dict[str, ct2stream.Result] = {}  # for their counts of tokens
        model.on_result(self._keep)

    async def label(self, prompt: Any, options: dict[str, Any]) -> records.Record:
        own = {name: value for name, value in options.items() if name in _TAKEN}
        own["request_id"] = name = f"{_PREFIX}{next(self._ids)}"
        chances = await self._model.classify(prompt, own.pop("choices"), **own)
        label = next(iter(chances))
        message = {"role": "assistant", "content": label}
        result = replace(self._results.pop(name), text=label, parsed=label, message=message)
        return records.of_outcome(result) | {
            "probability": chances[label],
            "probabilities": chances,
        }

    def _keep(self, outcome: ct2stream.Result | ct2stream.Error) -> None:
        name = outcome.request_id or ""
        if isinstance(outcome, ct2stream.Result) and name.startswith(_PREFIX):
            self._results[name] = outcome
