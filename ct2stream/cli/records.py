"""What the command says of a prompt's outcome."""

from dataclasses import asdict, fields
from typing import Any

import ct2stream
from ct2stream.cli.entries import FileEntry

Record = dict[str, Any]
# In a file, request_id is the user's own key, and is copied as the others are.
_FIELDS = {field.name for field in fields(ct2stream.Result)} - {"request_id"}
RESULT_KEYS = frozenset({"line", "index", "error", *_FIELDS})
LABEL_KEYS = frozenset({"probability", "probabilities"})  # of a run that labels its entries


def of_outcome(outcome: ct2stream.Result | Exception) -> Record:
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    record = {name: value for name, value in asdict(outcome).items() if name in _FIELDS}
    record["usage"]["total_tokens"] = outcome.usage.total_tokens
    return record


def of_entry(entry: FileEntry, labels: bool, *others: str) -> Record:
    """Its place and the user's own keys, which make way for the result's and for `others`."""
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
