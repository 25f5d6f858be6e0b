"""Finding the prose of a plain text. Margins, list markers and deliberate line breaks are kept."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from ct2stream.translation.prose import Block, InlineSpan, lines_of

_MARKER = (
    r"[-*+\u2022\u2023\u25e6\u25aa\u25cf]|#{1,6}|\[[ xX]\]"
    r"|\(?(?:\d{1,3}(?:\.\d{1,3})*|[a-zA-Z]|[ivx]{2,4}|[IVX]{2,4})(?:\)|\.(?! \w\.))"
)
_MARGIN = re.compile(rf"([\s>]*)((?:{_MARKER})[ \t]+(?:\[[ xX]\] )?)?")
# A table's columns are separated by tabs, bars, or three spaces or more.
_COLUMN = re.compile(r"(?:[^\t\f\v\x85\u2028\u2029| ]| {1,2}+(?! )(?<!   ))++")
_STOP = re.compile(r"[.!?\u3002][\"')\u201d\u00bb]*(?:\s|$)")
_NARROWEST = 40  # Nobody wraps text at fewer columns than this.
_MOST_LINES = 1000  # A longer paragraph is examined in parts.


class _Line(NamedTuple):
    start: int  # the offset of its text, after the margin
    text: str
    width: int
    quotes: int
    is_item: bool


def _lines(document: str) -> Iterator[_Line]:
    following = "A"  # A capital that does not start or continue a list is an initial: "E. coli".
    for start, end in lines_of(document):
        margin = _MARGIN.match(document, start, end)
        assert margin is not None
        marker = margin[2] or ""
        if marker[:1].isupper() and marker[1] == ".":
            if marker[0] in ("A", "I", following):
                following = chr(ord(marker[0]) + 1)
            else:
                marker = ""
        begin = margin.end(1) + len(marker)
        text = document[begin:end].rstrip()
        yield _Line(begin, text, begin - start + len(text), margin[1].count(">"), bool(marker))


def _wraps(line: _Line, following: _Line, width: int) -> bool:
    """Whether a line is only wrapped. `width` is the paragraph's, or 0 if it has no sentence."""
    if following.is_item or following.quotes != line.quotes:
        return False
    if not (_COLUMN.fullmatch(line.text) and _COLUMN.fullmatch(following.text)):
        return False
    is_full = line.width + 1 + len(following.text.split(maxsplit=1)[0]) > 0.9 * width
    if is_full and width >= _NARROWEST:
        return True
    # A short line, such as an item of a shopping list or "Dear Anna,", is not wrapped.
    return bool(width) and following.text[0].islower() and line.text.count(" ") >= 2


def blocks_of(document: str) -> Iterator[Block]:
    for has_text, paragraph in groupby(_lines(document), lambda line: bool(line.text)):
        while some := list(islice(paragraph, _MOST_LINES)):
            yield from _paragraph(some) if has_text else [Block(some[-1].start, some[-1].start)]


def _paragraph(lines: list[_Line]) -> Iterator[Block]:
    has_sentence = any(_STOP.search(line.text) for line in lines)
    width = has_sentence * max(line.width for line in lines)
    start, gaps = lines[0].start, list[InlineSpan]()
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        end = line.start + len(line.text)
        if following and _wraps(line, following, width):
            gaps.append(InlineSpan(end, following.start, "gap"))
            continue
        if gaps:
            yield Block(start, end, gaps)
        else:
            for column in _COLUMN.finditer(line.text):
                yield Block(start + column.start(), start + column.end())
        start, gaps = following.start if following else end, []
