"""Where a stream of text may be cut.

Each rule takes the text held so far and returns how much of it is ready. A cut is made only where
the next character is known, or after a line feed: anything else may yet be extended by a
combining mark or a joiner.
"""

from collections.abc import Callable
from typing import Any, Literal, cast

import regex

Boundary = Literal["word", "sentence", "token"]

WORD_CAP = 64
SENTENCE_CAP = 400

_CLUSTER = regex.compile(r"\X")
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}"
    r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer, Myanmar and their kin
    r"\u3001-\u303f\u30fb\u30fc\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f\uff61-\uff65\uff70"
)
_STANDS_ALONE = regex.compile(rf"[\s{_UNSPACED}]")
_LAST_ASCII_SPACE = regex.compile(r"(?r)\s")

_CLOSERS = r"""[\p{Pe}\p{Pf}"'*_]"""
_WIDE_STOPS = r"\u3002\uff01\uff1f\uff61"
_SENTENCE_END = regex.compile(
    r"[\n\u2028\u2029]"
    rf"|[{_WIDE_STOPS}]++{_CLOSERS}*+[^\S\n]*+(?=\S)"
    rf"|(?P<marks>[\p{{Sentence_Terminal}}\u2026]++)(?P<closers>{_CLOSERS}*+)[^\S\n]++(?=\S)"
)
_LAST_WORD = regex.compile(r"(?r)[\w.]*")
_LIST_NUMBER = regex.compile(r"[\s#*]*\d+")
# These come before a name or an example, so they end no sentence.
_LEADING = frozenset(
    "mr mrs ms mx dr prof rev fr st mt sr sra gen col capt lt sgt gov sen rep hon mme mlle "
    "vs cf e.g i.e z.b bzw".split()
)
# These end a sentence only if a capital follows.
_TRAILING = frozenset(
    "etc inc ltd co corp jr al fig eq vol pp approx ca dept ave "
    "jan feb mar apr jun jul aug sep sept oct nov dec".split()
)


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


def _ends_sentence(text: str, start: int, end: regex.Match[str]) -> bool:
    if end[0] == "\n":
        return True
    if _CLUSTER.fullmatch(text[end.end() - 1 : end.end() + 1]) and end.end() < len(text):
        return False
    marks = end["marks"]
    if marks is None:
        return True
    following = text[end.end()]
    if end["closers"] or marks[-1] == "\u2026" or marks.endswith(".."):
        return not following.islower()
    if marks != ".":
        return True
    found = _LAST_WORD.match(text, start, end.start())
    word = found[0] if found else ""
    initial = len(word) == 1 and word.isupper()
    if initial or word.lower() in _LEADING or _LIST_NUMBER.fullmatch(text, start, end.start()):
        return False
    if word.lower() == "no":
        return not following.isdigit()
    if word.lower() in _TRAILING or (word[-2:-1] == "." and word[-1].isalpha()):
        return following.isupper()
    return True


def _sentence_cut(text: str) -> int:
    cut = 0
    for end in _SENTENCE_END.finditer(text):
        if _ends_sentence(text, cut, end):
            cut = end.end()
    return _capped(text, cut, SENTENCE_CAP)


RULES: dict[str, Callable[[str], int]] = {
    "word": _word_cut,
    "sentence": _sentence_cut,
    "token": len,
}
