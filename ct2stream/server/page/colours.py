"""Syntax highlighting, within a time limit."""

import re
from functools import cache
from itertools import groupby
from time import thread_time
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

# A lexer's regexes can take superlinear time and cannot be interrupted, so its input is limited.
MAX_COLOURED = 8_000  # characters in one code block
MAX_SECONDS = 0.5  # of processor time, in one request
_LONG_GAP = re.compile(r"\s{100}")  # a regex of the C lexers can take minutes on such a gap
LANGUAGES = frozenset(
    "bash c c# c++ cpp cs csharp css diff dockerfile go html ini java javascript js json jsx "
    "kotlin lua php py python r rb ruby rust sh shell sql swift toml ts typescript xml yaml".split()
)
_COLOURS = {
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Generic.Deleted: "keyword",
    Token.String: "string",
    Token.Generic.Inserted: "string",
    Token.Number: "number",
    Token.Name.Builtin: "number",
    Token.Name.Class: "name",
    Token.Name.Function: "name",
    Token.Name.Tag: "name",
}


class Highlighter:
    """Colours the code of one request."""

    def __init__(self) -> None:
        self._seconds = MAX_SECONDS

    def runs(self, code: str, language: str) -> list[tuple[str | None, str]]:
        """All of `code`, in pieces that each have one colour or none."""
        if self._seconds <= 0 or len(code) > MAX_COLOURED or language not in LANGUAGES:
            return [(None, code)]
        if _LONG_GAP.search(code):
            return [(None, code)]
        lexer, tokens = _lexer(language), []
        deadline = thread_time() + self._seconds
        for token in lexer.get_tokens(code):
            tokens.append(token)
            self._seconds = deadline - thread_time()
            if self._seconds <= 0:
                break
        if "".join(text for _, text in tokens) != code:  # out of time, or the lexer changed it
            return [(None, code)]
        runs = groupby(tokens, lambda token: _colour(token[0]))
        return [(colour, "".join(text for _, text in run)) for colour, run in runs]


@cache
def _lexer(language: str) -> Lexer:
    # startinline is for PHP, which models write without `<?php`.
    return get_lexer_by_name(language, stripnl=False, ensurenl=False, startinline=True)


@cache
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)
