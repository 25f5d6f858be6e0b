"""The page's Markdown: CommonMark with tables, without its rules that drop what a model wrote.

So these are shown as written: HTML and entities; a link that is not http, https or mailto; a link's
definition and title; all that follows a code fence on its line; a list's own numbers; indentation;
backslashes; stars and underscores that do not start at a word's edge; and a table's row whose
cells cannot be told apart.
"""

import re
from functools import partial

from markdown_it import MarkdownIt, rules_block
from markdown_it.parser_block import RuleFuncBlockType
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis

# These neither open emphasis nor close it.
_LITERAL = re.compile(
    r"""
      \\ (?: \*+ | \S? )  # more often part of a formula, a path or a pattern than an escape
    | (?<=[0-9A-Za-z)\]]) (?: \*(?=[A-Za-z(]) | \*\*?(?=[0-9]) )  # 2*3, (a)*(b), x**2
    | (?<=[0-9)]) \*\*(?=[a-z(])  # 2**n
    | (?<=/) \*\*?(?=/|\.\w)  # src/**/*.js
    | (?<=[(^]) \*(?=[),]) | (?<=(['"])) [*_]{1,2}(?=\1)  # COUNT(*), '*'
    | __(?: [a-z][a-z0-9_]{0,30} | [A-Z][A-Z0-9_]{0,30} )__  # __init__, __FILE__
    """,
    re.VERBOSE,
)
_OPENS_EMPHASIS = re.compile(
    r"""
      (?<![^\s*_~]) (?: \*\*|__ | [*_](?:["'$]|\.\.\.) )  # after a space: **--flag**
    | (?<![^\s*_~(\[\u0e00-\U0010ffff]) (?: \*++|_++ ) [\w`(\[~*\x80-\U0010ffff]
    | (?<![\w)\]]) \*\*[\w`]  # after punctuation: 1.**Step**
    | (?<=[\u00a1\u00ab\u00bf]) \*\w
    | (?<=[\u0e00-\U0010ffff]) \*\*  # from Thai on, there are scripts with no spaces
    """,
    re.VERBOSE,
)
# A line of a crontab, a bullet with nothing after it, or an indented comment.
_NO_MARKER = re.compile(r"\*(?=[ \d/,-]+\*)(?: +[\d*][\d*/,-]*){3} +[\w*?]|[-+*]$|(?<=  )#+ [a-z]")
_UNDER_HEAD = re.compile(r"(?!-\s)\|?\s*:?-+:?\s*+(?:\|\s*:?-+:?\s*+)*\|?\s*")
# Each matches a border between cells, or a span whose bars are text. The strictest comes first.
_BORDERS = [
    re.compile(r"\\\||`[^`]*`|^\||\|$|(?<=\s)\|(?=\s)"),
    re.compile(r"\\\||`[^`]*`|\([^()\s]*\)|(?<=.)\|\|(?=.)|\|"),
    re.compile(r"\\\||`[^`]*`|\|"),
    re.compile(r"\\\||\|"),
]
_SIDES = {(True, False): "left", (True, True): "center", (False, True): "right"}


class Grammar(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"inline_definitions": True, "store_labels": True})
        self.disable(["entity", "newline"])  # entities are HTML; newline drops indentation
        self.inline.ruler.at("escape", _literal)
        self.inline.ruler.at("emphasis", _emphasis)
        blocks = self.block.ruler
        blocks.at("table", _table, {"alt": ["paragraph", "reference"]})
        blocks.at("reference", _definition)
        blocks.at("code", partial(_indented, rules_block.code))
        blocks.at("paragraph", partial(_indented, rules_block.paragraph))
        ends = ["paragraph", "reference", "blockquote"]
        blocks.at("hr", partial(_marked, rules_block.hr), {"alt": [*ends, "list"]})
        blocks.at("list", partial(_marked, rules_block.list_block), {"alt": ends})
        blocks.at("heading", partial(_marked, rules_block.heading), {"alt": ends})

    def validateLink(self, url: str) -> bool:
        """Any other target is not a link, so that `handlers[0](event)` stays as it was written."""
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLink(self, url: str) -> str:
        return url  # the browser encodes it

    def normalizeLinkText(self, link: str) -> str:
        return link


def _literal(state: StateInline, silent: bool) -> bool:
    found = _LITERAL.match(state.src, state.pos, state.posMax)
    if found:
        state.pos = found.end()
        if not silent:
            state.push("text", "", 0).content = found[0]
    return bool(found)


def _emphasis(state: StateInline, silent: bool) -> bool:
    start, known = state.pos, len(state.delimiters)
    found = emphasis.tokenize(state, silent)
    if found and not _OPENS_EMPHASIS.match(state.src, start):
        for delimiter in state.delimiters[known:]:
            delimiter.open = False
    return found


def _marked(rule: RuleFuncBlockType, state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Apply a block's rule, unless the line only seems to start with that block's marker."""
    is_text = _NO_MARKER.match(state.src, *_span(state, start))
    return not is_text and rule(state, start, end, silent)


def _indented(
    rule: RuleFuncBlockType, state: StateBlock, start: int, end: int, silent: bool
) -> bool:
    """Apply a block's rule but keep the indentation, since the text may be unfenced code."""
    first = len(state.tokens)
    found = rule(state, start, end, silent)
    if found and state.sCount[start] > state.blkIndent + 1:
        token = next(token for token in state.tokens[first:] if not token.nesting)
        token.content = state.getLines(start, state.line, state.blkIndent, False)
    return found


def _definition(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    # Allow a line each for the label, URL and title. With no limit, the rule takes quadratic time.
    last, state.lineMax = state.lineMax, min(state.lineMax, start + 3)
    found = rules_block.reference(state, start, end, silent)
    state.lineMax = last
    if found and not silent:
        state.tokens[-1].content = state.getLines(start, state.line, state.blkIndent, False).strip()
    return found


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Replaces markdown-it's rule, which splits at every bar and drops a row's extra cells."""
    if start + 2 > end or not _UNDER_HEAD.fullmatch(state.src, *_span(state, start + 1)):
        return False
    head, under = _text(state, start), _text(state, start + 1)
    marks = [mark.strip() for mark in under.strip("|").split("|")]
    sides = [_SIDES.get((mark.startswith(":"), mark.endswith(":")), "") for mark in marks]
    if not under or "|" not in head or len(_cells(head, len(sides))) != len(sides):
        return False
    if silent:
        return True
    state.push("table_open", "table", 1).map = [start, start + 2]
    state.push("thead_open", "thead", 1)
    _push_row(state, "th", head, sides)
    state.push("thead_close", "thead", -1)
    state.push("tbody_open", "tbody", 1)
    state.line, enders = start + 2, state.md.block.ruler.getRules("blockquote")
    while state.line < end and (row := _text(state, state.line)):
        if any(rule(state, state.line, end, True) for rule in enders):
            break
        _push_row(state, "td", row, sides)
        state.line += 1
    state.push("tbody_close", "tbody", -1)
    state.push("table_close", "table", -1)
    return True


def _push_row(state: StateBlock, tag: str, row: str, sides: list[str]) -> None:
    cells = _cells(row, len(sides))
    filled: list[tuple[str, dict[str, str | int]]] = [
        (text.strip().replace("\\|", "|"), {"class": side})
        for text, side in zip(cells, sides, strict=False)
    ]
    if missing := len(sides) - len(cells):
        filled.append(("" if cells else row, {"class": "", "colspan": missing}))
    state.push("tr_open", "tr", 1)
    for text, attributes in filled:
        state.push(f"{tag}_open", tag, 1).attrs.update(attributes)
        state.push("inline", "", 0).content = text
        state.push(f"{tag}_close", tag, -1)
    state.push("tr_close", "tr", -1)


def _span(state: StateBlock, line: int) -> tuple[int, int]:
    return state.bMarks[line] + state.tShift[line], state.eMarks[line]


def _text(state: StateBlock, line: int) -> str:
    """The line's text, or nothing if its indentation puts it in another block."""
    if state.sCount[line] < state.blkIndent or state.is_code_block(line):
        return ""
    return state.src[slice(*_span(state, line))].strip()


def _cells(row: str, columns: int) -> list[str]:
    """The strictest split that fills the columns. If all give too many cells, there are none."""
    readings = [_split(row, borders) for borders in _BORDERS]
    rough = [] if any(map(str.strip, readings[1][columns:])) else readings[1][:columns]
    return next((cells for cells in readings if len(cells) == columns), rough)


def _split(row: str, borders: re.Pattern[str]) -> list[str]:
    bars = [found.start() for found in borders.finditer(row) if found[0] == "|"]
    cells = [row[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(row)], strict=True)]
    return cells[not cells[0] : len(cells) - (not cells[-1])]
