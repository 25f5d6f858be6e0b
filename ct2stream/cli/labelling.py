"""`--choices` over a file: each entry gets its likeliest label, and that label's probability."""

import itertools
from dataclasses import replace
from typing import Any

import ct2stream
from ct2stream.cli import records

_PREFIX = "ct2stream-label-"
# An entry with tools is generated, because its reply may be a call instead of a label.
_CLASSIFY_OPTIONS = {"choices", *ct2stream.ScoreOptions.__annotations__} - {"tools"}


def generation_option(options: dict[str, Any]) -> str | None:
    """The first option that applies only to generation. A temperature of 0 does not count."""
    greedy = {"temperature"} if options.get("temperature") == 0 else set()
    given = (name for name, value in options.items() if value is not None and value is not False)
    return next((name for name in given if name not in _CLASSIFY_OPTIONS | greedy), None)


def has_blank(choices: Any) -> bool:
    """A blank choice can be generated, as an empty reply, but it cannot be scored."""
    return isinstance(choices, list) and any(not str(choice).strip() for choice in choices)


class Labeller:
    def __init__(self, model: ct2stream.Model) -> None:
        self._model, self._ids = model, itertools.count()
        self._results: dict[str, ct2stream.Result] = {}  # `classify` does not return its usage.
        model.on_result(self._keep)

    async def label(self, prompt: Any, options: dict[str, Any]) -> records.Record:
        own = {name: value for name, value in options.items() if name in _CLASSIFY_OPTIONS}
        own["request_id"] = name = f"{_PREFIX}{next(self._ids)}"
        probabilities = await self._model.classify(prompt, own.pop("choices"), **own)
        label = next(iter(probabilities))
        message = {"role": "assistant", "content": label}
        result = replace(self._results.pop(name), text=label, parsed=label, message=message)
        return records.of_outcome(result) | {
            "probability": probabilities[label],
            "probabilities": probabilities,
        }

    def _keep(self, outcome: ct2stream.Result | ct2stream.Error) -> None:
        name = outcome.request_id or ""
        if isinstance(outcome, ct2stream.Result) and name.startswith(_PREFIX):
            self._results[name] = outcome
