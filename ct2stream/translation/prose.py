"""Finding the spans within a document's prose that must stay unchanged, in any format."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

import regex

# The kinds of span. A "word", such as a URL, may move within its sentence as a name would. "open"
# and "close" enclose text, and a "mark" is markup with no partner. A "gap" is a line break that
# only wraps the text, with the next line's margin. A "break" ends a sentence.
Kind = Literal["word", "open", "close", "mark", "gap", "break"]

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"
_LETTER = rf"[^\W{UNSPACED}]"  # It matches digits too, but not scripts that have no spaces.
_PART = rf"(?:{_LETTER}|-)++"
_ADDRESS = regex.compile(
    rf"""
    (?<![a-zA-Z\d.+-])(?:[a-zA-Z][a-zA-Z\d+.-]{{1,20}}://|www\.|mailto:)
        (?: [^\s<>()"`\]{UNSPACED}\u3001-\u303f\uff01-\uff65] | \](?![(\[]) | \([^\s<>()]*+\)
        | (?<=[/=\#_])[{UNSPACED}]++ )+ (?<![.,;:!?'*_~\\\]»”])  # without final punctuation
    | (?<![\w\\])(?:[a-zA-Z]:|%\w+%|\.\.?|\\)(?:\\[\w.$-]*[^\W_])+  # a path on Windows
    """,
    regex.VERBOSE,
)
# An element or a comment that starts within a line of prose ends with its paragraph, and none goes
# past a code fence. Otherwise, two mentions of a tag would hide all the prose between them.
_INSIDE = r"(?(apart)(?!\n[ \t>]*+(?:```|~~~))|(?!\n[ \t>]*+[\r\n]))."
_RAW_TEXT = "|".join(
    rf"<{name}\b[^<>]*+>(?:(?!</?{name}\b){_INSIDE})*+</{name}>"
    for name in "code kbd samp var pre script style".split()
)
_OPENER = r"\{[{%][<%-]?[ ]*+"
# The syntax of HTML and of templates, which may take any number of lines. A search for the end of
# one stops at the start of the next.
_SYNTAX = (
    rf"""
    (?i:{_RAW_TEXT}) | <!-- (?!`) (?:(?!<!--|-->){_INSIDE})*+ -->
    | {_OPENER}highlight (?:(?!{_OPENER}(?:/|end)?highlight).)*+
        {_OPENER}(?:/|end)highlight[^{{}}]*+\}}+
"""
    + r"""
    | </?[a-zA-Z][\w:.-]*+ (?: \s++ [\w:.@-]++
        (?: \s*+=\s*+ (?: "[^"]*+" | '[^']*+' | \{(?:[^{}]++|\{[^{}]*+\})*+\} | [^\s"'<>]+ ) )?
        ){0,99}+ \s*+ /?>
    | \{\{[<%] (?!`) (?:(?!\{\{[<%]|[>%]\}\}).)*+ [>%]\}\}
    | \$?\{\{\{?+ (?!`) (?:(?!\{\{|\}\}|\n\s*?\n).)*+ \}\}+
    | \{% (?!`) (?:(?!\{%|%\}|\n\s*?\n).)*+ %\}
    | \{(?::|[ ]?[#.]) [^{}\n]*+ \}  # the attributes of a block, such as a heading's id
"""
)
# An island is a piece of that syntax. It is sought in the whole document, as it may span blocks.
_ISLAND = regex.compile(
    rf"""
    (?=[<{{$]) (?<!`) (?P<apart>(?<=(?:\A\ufeff?|[\r\n>])[ \t]*))?+
    (?: (?<=(?:\A\ufeff?|[\r\n])[ \t>]*) (?P<lines>(?:(?:{_SYNTAX})[ \t]*+){{1,9}}+) (?![^\r\n])
    | {_SYNTAX} )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_TAG = regex.compile(r"<(/?)([a-zA-Z][\w:.-]*+)(?:[^<]*[^/])?>")
_MARK = regex.compile(rf"<!--|\{{[ :#.]|{_TAG.pattern}$|<[^<]*/>")
_NOT_PROSE = regex.compile(
    rf"""
    (?<!{_LETTER}|[.+-])(?:{_LETTER}|[.+-]){{1,64}}@{_PART}(?:\.{_PART})++
    | (?<!{_LETTER})[@\#]{_LETTER}++(?:[-./@]{_LETTER}++)*+  # a mention, a channel or a hashtag
    | (?<!{_LETTER}|[/.-])(?:{_LETTER}|[/.-])++\#{_PART}  # an issue, or a place in a page
    | (?<![\w/.~])(?:(?:~|\.\.?)(?:/[\w.-]*\w)+ | /[\w.-]++(?:/[\w.-]*\w)+)/?  # a path
    # A file or a domain, and not "e.g." or "and/or".
    | (?<!{_LETTER}|[/.-])(?:{_PART}(?:\.{_PART})*+/){{0,20}}(?=\w\w){_PART}(?:\.{_PART})*
        \.[a-z][a-z\d]{{1,4}}(?:/{_PART}(?:\.{_PART})*+){{0,20}}+(?!{_LETTER})
    | (?<!{_LETTER})(?:(?!_){_LETTER})++(?:_++(?:(?!_){_LETTER})++)++  # an identifier
    | (?<![^\s(])--[a-z][a-z\d-]*+  # a command's flag
    """
    r"""
    | [$%]?\{[ ]?[^{}\s]{0,80}[ ]?\}
    | (?<!\d)%(?:\(\w+\)|\d\$)?[-+0]?\d*(?:\.\d+)?[sdif@](?!\w) | (?<!\w)\$[a-zA-Z_][a-zA-Z\d_]++
    | (?P<colour>\x1b\[[\d;]*+m) | &[\#\w]\w++;  # an ANSI colour, or an HTML entity
    # Superscripts and fractions. A tokenizer would turn 10 cubed into 103.
    | (?:(?<![\d.,])\d[\d.,]*+|\b(?:[a-zA-Z]|[kcdm]m|ft))?[\p{No}\p{dt=Super}\p{dt=Sub}]++
    """,
    regex.VERBOSE,
)
# Every match of _ADDRESS or _NOT_PROSE has one of these. Most prose has none, and they are far
# quicker to look for.
_SIGN = regex.compile(r"[@#/\\_{%$&\x1b\p{No}\p{dt=Super}\p{dt=Sub}]|--|[.:]\S")
_MOST_SPANS = 2000  # A paragraph is split after this many, so that it delays no other document.
_FILLERS: dict[Kind, str] = {"word": "_", "open": "*", "close": "*", "mark": "*", "gap": " "}


class InlineSpan(NamedTuple):
    start: int
    end: int
    kind: Kind


class Block(NamedTuple):
    """A paragraph, a heading or a cell, as its format's parser found it. Its spans may overlap."""

    start: int
    end: int
    spans: Iterable[InlineSpan] = ()  # in order
    anchors: str = ""  # HTML anchors to write before it


class Prose(NamedTuple):
    """`document[start:end]`. Its `spans` are in order, and count from the document's start."""

    start: int
    end: int
    spans: list[InlineSpan]

    def masked(self, document: str) -> str:
        """Its text with each span replaced by filler of the same length, which ends no sentence."""
        pieces, done = list[str](), self.start
        for start, end, kind in self.spans:
            pieces += [document[done:start], _FILLERS[kind] * (end - start)]
            done = end
        return "".join(pieces) + document[done : self.end]


def in_order(*spans: Iterable[InlineSpan]) -> Iterator[InlineSpan]:
    """Merge sorted spans. If two start at the same place, the longer comes first."""
    return heapq.merge(*spans, key=lambda span: (span.start, -span.end))


class ProseReader:
    """Adds the spans that all formats keep. It must be given a document's blocks in order."""

    def __init__(self, document: str) -> None:
        self._document = document
        self._islands = map(_island, _ISLAND.finditer(document))
        self._island = next(self._islands, None)

    def prose_of(self, block: Block) -> Iterator[Prose]:
        addresses = self._found(_ADDRESS, block.start, block.end)
        spans = _joined(in_order(self._islands_in(block), block.spans, addresses))
        start, kept = block.start, list[InlineSpan]()
        last = InlineSpan(block.end, block.end, "break")
        for span in self._with_non_prose(start, chain(spans, [last])):
            if span.kind == "break" or len(kept) == _MOST_SPANS:
                if start < span.start:
                    yield Prose(start, span.start, self._paired(kept))
                start, kept = span.start, []
            if span.kind == "break":
                start = span.end
            else:
                kept.append(span)

    def _islands_in(self, block: Block) -> Iterator[InlineSpan]:
        while (island := self._island) and island.start < block.end:
            if island.end > block.start:
                yield InlineSpan(
                    max(island.start, block.start), min(island.end, block.end), island.kind
                )
            if island.end > block.end:
                return
            self._island = next(self._islands, None)

    def _found(self, pattern: regex.Pattern[str], start: int, end: int) -> Iterator[InlineSpan]:
        if _SIGN.search(self._document, start, end):
            for found in pattern.finditer(self._document, start, end):
                yield InlineSpan(*found.span(), "mark" if found.lastgroup == "colour" else "word")

    def _with_non_prose(self, start: int, spans: Iterable[InlineSpan]) -> Iterator[InlineSpan]:
        for span in spans:
            yield from self._found(_NOT_PROSE, start, span.start)
            yield span
            start = span.end

    def _paired(self, spans: list[InlineSpan]) -> list[InlineSpan]:
        """Mark matching HTML tags as "open" and "close", so that they stay around their words."""
        openers = defaultdict[str, list[int]](list)
        for index, span in enumerate(spans):
            if tag := _TAG.fullmatch(self._document, span.start, span.end):
                if not tag[1]:
                    openers[tag[2].lower()].append(index)
                elif unclosed := openers[tag[2].lower()]:
                    first = unclosed.pop()
                    spans[first] = spans[first]._replace(kind="open")
                    spans[index] = span._replace(kind="close")
        return spans


def _island(found: regex.Match[str]) -> InlineSpan:
    kind: Kind = "break" if found["lines"] else "mark" if _MARK.match(found[0]) else "word"
    return InlineSpan(*found.span(), kind)


def _joined(spans: Iterator[InlineSpan]) -> Iterator[InlineSpan]:
    """Merge each span that starts within another into that one."""
    if last := next(spans, None):
        for span in spans:
            if span.start >= last.end:
                yield last
                last = span
            elif span.end > last.end:
                last = last._replace(end=span.end)
        yield last


def lines_of(document: str) -> Iterator[tuple[int, int]]:
    """Where each line starts and ends, without its ending or a byte order mark."""
    start = int(document.startswith("\ufeff"))
    for ending in regex.finditer(r"\r\n?|\n", document):
        yield start, ending.start()
        start = ending.end()
    yield start, len(document)
