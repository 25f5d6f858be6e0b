"""Comparing the names of fields, in requests and in prompt files."""

import re


def letters(name: str) -> str:
    """The name without case or punctuation, so that "maxTokens" equals "max_tokens"."""
    return re.sub(r"[\W_]", "", name).lower()
