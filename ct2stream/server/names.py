"""How the names of fields are compared, in a request and in a file of prompts."""

import re


def letters(name: str) -> str:
    """The name without case or punctuation, so that "maxTokens" equals "max_tokens"."""
    return re.sub(r"[\W_]", "", name).lower()
