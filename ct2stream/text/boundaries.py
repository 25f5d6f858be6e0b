"""Where a stream of text may be cut.

Each rule takes the text held so far and returns how much of it is ready. A cut is made only where
the next character is known, or after a line feed: anything else may yet be extended by a
combining mark or a joiner.
"""

from collections.abc import Callable
from typing import Any, Literal, cast

import regex

from ct2stream.text.sentences import sentence_cut

Boundary = Literal["word", "sentence", "token"]

WORD_CAP = 64
SENTENCE_CAP = 400

# A grapheme cluster. \X alone would rescan a whole run of flag emoji at each flag.
CLUSTER = r"\p{Regional_Indicator}{2}(?=\p{Regional_Indicator})|\X"
_CLUSTER = regex.compile(CLUSTER)
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}"
    r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer, Myanmar and their kin
    r"\u3001-\u303f\u30fb\u30fc\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f\uff61-\uff65\uff70"
)
_STANDS_ALONE = regex.compile(rf"[\s{_UNSPACED}]")
_LAST_ASCII_SPACE = regex.compile(r"(?r)\s")


def check_boundary(value: Any) -> Boundary:
    if not isinstance(value, str) or value not in RULES:
        raise ValueError(f"boundary must be 'word', 'sentence' or 'token', not {value!r}")
    return cast(Boundary, value)


def _capped(text: str, cut: int, cap: int) -> int:
    if len(text) - cut <= cap:
        return cut
    last = len(_CLUSTER.findall(text, pos=cut)[-1])
    return len(text) - last if last <= cap else len(text)


def _word_cut(text: str) -> int:
    if text[-1] == "\n":
        return len(text)
    cut = 0
    if text.isascii():
        if space := _LAST_ASCII_SPACE.search(text):
            cut = min(space.end(), len(text) - 1)
    elif _STANDS_ALONE.search(text):
        clusters = _CLUSTER.findall(text)
        edge = len(text)
        for index in range(len(clusters) - 1, 0, -1):
            edge -= len(clusters[index])
            if _STANDS_ALONE.match(clusters[index]) or _STANDS_ALONE.match(clusters[index - 1]):
                cut = edge
                break
    return _capped(text, cut, WORD_CAP)


def _sentence_cut(text: str) -> int:
    return _capped(text, sentence_cut(text), SENTENCE_CAP)


RULES: dict[str, Callable[[str], int]] = {
    "word": _word_cut,
    "sentence": _sentence_cut,
    "token": len,
}
