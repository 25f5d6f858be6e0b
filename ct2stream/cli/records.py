"""The JSON record that the command writes for each prompt."""

from dataclasses import asdict, fields
from typing import Any

import ct2stream
from ct2stream.cli.entries import FileEntry

Record = dict[str, Any]
# request_id is left out, because in a file it is the user's data and is copied from the entry.
_FIELDS = {field.name for field in fields(ct2stream.Result)} - {"request_id"}
RESULT_KEYS = frozenset({"line", "index", "error", *_FIELDS})
LABEL_KEYS = frozenset({"probability", "probabilities"})  # Only a run that classifies adds these.


def of_outcome(outcome: ct2stream.Result | Exception) -> Record:
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    record = {name: value for name, value in asdict(outcome).items() if name in _FIELDS}
    record["usage"]["total_tokens"] = outcome.usage.total_tokens
    return record


def of_entry(entry: FileEntry, labels: bool, *others: str) -> Record:
    """The entry's place and extra keys, renamed if they clash with the result's or `others`."""
    taken = RESULT_KEYS.union(others, LABEL_KEYS if labels else ())
    return entry.place | dict(zip(renamed(entry.extra, taken), entry.extra.values(), strict=True))


def renamed(keys: dict[str, Any], taken: frozenset[str]) -> list[str]:
    names: list[str] = []
    for key in keys:
        name = key
        while name in taken or name in names or (name != key and name in keys):
            name = f"input_{name}"
        names.append(name)
    return names
