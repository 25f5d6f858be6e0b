"""`--template`: a prompt with placeholders for a row's cells."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]+\}|[{}])")
BRACE_HINT = "For a brace that is part of the prompt, write {{ or }}."


def folded(name: str) -> str:
    """Normalize a column's name, so that letter case, spacing and underscores do not matter."""
    return " ".join(name.replace("_", " ").split()).casefold()


class Template:
    """Unlike `str.format`, it takes everything between two braces as a column's name."""

    def __init__(self, text: str) -> None:
        self._parts = _BRACES.split(text)
        braces = self._parts[1::2]
        if "{" in braces or "}" in braces:
            raise ValueError(f"--template has an unmatched brace. {BRACE_HINT}")
        self.names = list(dict.fromkeys(part[1:-1] for part in braces if len(part) > 2))
        if not self.names:
            raise ValueError("--template names no column. Put a name in braces, as in {review}.")

    def find(self, keys: Iterable[str]) -> dict[str, str]:
        """Map each name in the template to the one key that it matches."""
        keys, found = list(keys), {}
        for name in self.names:
            matches = [key for key in keys if folded(key) == folded(name)]
            if not matches:
                raise ValueError(f"It has no {name!r}, which --template names. {BRACE_HINT}")
            if len(matches) > 1:
                both = " and ".join(map(repr, matches))
                raise ValueError(f"{name!r} could be any of {both}. Rename all but one.")
            found[name] = matches[0]
        return found

    def fill(self, row: Mapping[str, Any]) -> str:
        texts = {name: _as_text(row[key]) for name, key in self.find(row).items()}
        if not any(text.strip() for text in texts.values()):
            raise ValueError(f"It has nothing under {' or '.join(map(repr, texts))}.")
        parts = self._parts.copy()
        parts[1::2] = [texts[part[1:-1]] if len(part) > 2 else part[0] for part in parts[1::2]]
        return "".join(parts)


def _as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
