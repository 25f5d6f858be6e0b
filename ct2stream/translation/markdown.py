"""Finding the prose of a Markdown document, with markdown-it-py."""

import bisect
import html
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate, islice, pairwise
from typing import Any, cast
from urllib.parse import unquote

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.utils import normalizeReference
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from ct2stream.errors import PromptError
from ct2stream.translation.prose import Block, InlineSpan, Kind, in_order, lines_of

Rule = Callable[[StateInline, bool], bool]
References = dict[str, dict[str, str]]

_FRONT_MATTER = re.compile(
    r"\ufeff?(---|\+\+\+)[ \t]*(?:\r\n?|\n)(?=\S|\s*+[a-z_-]+ ?[:=])"
    r"(?s:.*?)(?<=[\r\n])(?:\1|\.\.\.)[ \t]*(?![^\r\n])"
)
_DEFINITION = re.compile(r"(?<!\\)\[(?!\^)((?:[^\[\]\\]|\\.){1,999}+)\]:", re.DOTALL)
_MARGIN = re.compile(r"[\r\n][ \t>]*")
# Blocks that have an indented body: an admonition, a tab, a footnote or a term's definition.
_CONTAINER = re.compile(r"""(?:!!!|\?\?\?\+?) ?\w.*|===[!+]* +["'].*|\[\^[^\]\s]+\]:[ \t]*|: +""")
# The syntax of Markdown's usual extensions, which is kept. A group's name is its span's kind.
_EXTENSION = regex.compile(
    r"""
    (?P<break> \A\[![\w-]+\][+-]? | \n(?<=\A\[![\w-]+\].*\n)  # an alert, and the end of its title
    # A directive, with its options as MyST and mkdocstrings write them.
    | ^(?: :::+\{.*(?:\n:[\w-]+:.*)* | :::.*\n(?:handler|options):(?s:.*)
        | (?::::|///|--8<--).* | \[TOC\]$
        # JavaScript, as in MDX. A wrapped sentence may have a line that starts with "export".
        | import\s (?:[\w\s{},*$]{1,999}?\sfrom\s*)? ["'][^"'\n]+["'] .*
        | (?: (?<![\w,]\n) export[ ]default[ ]\w*\s*[({;]
            | export[ ] (?:(?:const|let|var)[ ]\w+[ ]*=|function[ ]\w+\(|[{*]) ) (?s:.*) ))
    | (?P<mark> \A\[[ xX]\](?=[ ]) | \[\^[^\]\s]{1,99}\] )  # a task's box, or a footnote's number
    # A wiki's link, an emoji's name or a formula.
    | (?P<word> \[\[[^\[\]\n]+\]\](?![(\[]) | (?<![\w:]):[a-z_]{2,}:(?![\w:])
        | \$\$[^$]+\$\$ | \$(?=\S)[^$\n]+(?<=\S)\$(?!\d) )
    """,
    regex.VERBOSE | regex.MULTILINE,
)
_HARD_BREAK = re.compile(r"(?:[ \t]*  |\\)[\r\n]")
_TEXT = re.compile(r"[^\\`*_~\[\]<&!]*+")  # characters that cannot start markup
# Other documents wait while this one is parsed, so it is parsed in small parts.
_PART = re.compile(rf"(?:{_TEXT.pattern}.){{1000}}\S{{0,99}}", re.DOTALL)  # a part of a paragraph
_LINES = 200  # A part of the document has this many lines, unless one block has more.
_MOST_LINES = 5000  # A longer block is refused.
_CODE = ("fence", "code_block", "html_block")
_BLANK_AGAIN = regex.compile(r"[ \t]*+[\r\n](?<=\n[ \t]*\r?\n[ \t]*[\r\n])")
_FRAGMENT = re.compile(r"""(?:[(<"']|\]:[ \t]*|\.md)#([\w%-]+)""")
_ID = re.compile(r"""(?:\b(?:id|name)=["']?|\{:? ?#)([\w-]+)""")
_UNSHOWN = re.compile(r"\]\([^()]*\)|\]\[[^\[\]]*\]|(?<!`)<[^<>]*>|\{(?::| ?[#.])[^{}]*\}")


def _skip_text(state: StateInline, silent: bool) -> bool:
    """Skip plain text. The parser's own rule is slower, as it stops at most punctuation."""
    start, text = state.pos, _TEXT.match(state.src, state.pos, state.posMax)
    state.pos = text.end() if text else start
    return state.pos > start


def _noting(name: str, rule: Rule, state: StateInline, silent: bool) -> bool:
    """Run an inline rule and record the span that it matched, since tokens have no offsets."""
    start, env = state.pos, state.env
    if not rule(state, silent):
        return False
    if silent or state.src is not env["source"]:  # An image's alt text has its own source.
        return True
    spans, end = env["spans"], state.pos
    if start < env["middle"]:
        env["settled"] = max(env["settled"], end)
    kind: Kind = "mark" if name == "html_inline" else "word"
    if name == "link":
        middle = state.md.helpers.parseLinkLabel(state, start, True)
        # The text of a link such as [name] is also its reference, so that link is kept whole.
        if state.src[middle:end] not in ("]", "][]"):
            spans += [InlineSpan(start, start + 1, "open"), InlineSpan(middle, end, "close")]
            return True
    elif name in ("emphasis", "strikethrough"):
        run = state.scanDelims(start, state.src[start] != "_")
        if not (run.can_open or run.can_close):
            return True
        kind = "mark" if run.can_open == run.can_close else "open" if run.can_open else "close"
    spans.append(InlineSpan(start, end, kind))
    return True


def _container(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A block rule that parses a container's indented body as Markdown, and not as code."""
    found = _CONTAINER.match(state.src, state.bMarks[start] + state.tShift[start])
    if found and not silent:
        opening, outer = state.push("container_open", "", 1), state.blkIndent
        state.blkIndent = state.sCount[start] = state.sCount[start] + 4
        state.bMarks[start], state.tShift[start] = found.end(), 0
        state.md.block.tokenize(state, start, end)
        opening.map, state.blkIndent = [start, state.line], outer
        state.push("container_close", "", -1)
    return bool(found)


def _formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A block rule for a formula between `$$` lines, whose contents are not Markdown."""
    lines = (
        state.src[state.bMarks[n] + state.tShift[n] : state.eMarks[n]] for n in range(start, end)
    )
    if (first := next(lines)).startswith("$$") and first.count("$$") == 1:
        for count, line in enumerate(lines, 2):
            if "$$" in line:
                if line.count("$$") > 1 or not line.rstrip().endswith("$$"):
                    break
                if not silent:
                    state.line = start + count
                    state.push("formula", "", 0).map = [start, state.line]
                return True
    return False


@cache
def _parsers() -> tuple[MarkdownIt, MarkdownIt]:
    """Return a parser for blocks, and a parser for the inline markup within them."""
    options = {"maxNesting": 100, "inline_definitions": True}
    blocks = MarkdownIt("commonmark", options).enable("table").disable("inline")
    blocks.block.ruler.after("code", "formula", _formula, {"alt": ["paragraph"]})
    blocks.block.ruler.after("code", "container", _container, {"alt": ["paragraph", "reference"]})
    inline = MarkdownIt("commonmark").enable("strikethrough").disable("newline")
    inline.inline.ruler.at("text", _skip_text)
    inline.validateLink = lambda url: True  # type: ignore[method-assign]  # Nothing is rendered.
    rules: dict[str, Rule] = {
        "backticks": rules_inline.backtick,
        "emphasis": rules_inline.emphasis.tokenize,
        "strikethrough": rules_inline.strikethrough.tokenize,
    }
    for name in ("escape", "link", "image", "autolink", "html_inline", "entity"):
        rules[name] = getattr(rules_inline, name)
    for name, rule in rules.items():
        inline.inline.ruler.at(name, partial(_noting, name, rule))
    return blocks, inline


def blocks_of(document: str) -> Iterator[Block]:
    """Parse a part at a time. A part's last block may be incomplete, so it joins the next part."""
    front = _FRONT_MATTER.match(document)
    body = (line for line in lines_of(document) if not front or line[0] > front.end())
    rest = (line for line in body if not _BLANK_AGAIN.match(document, line[0]))
    names = (_MARGIN.sub(" ", found[1]) for found in _DEFINITION.finditer(document))
    references = {normalizeReference(name): {"href": "", "title": ""} for name in names}
    anchors, lines = _Anchors(document), list(islice(rest, _LINES))
    while lines:
        more = list(islice(rest, _LINES))
        texts = [document[start:end].replace("\0", "\ufffd") for start, end in lines]
        tokens = _parsers()[0].parse("\n".join(texts))
        done = _last_start(tokens, texts) if more else len(lines)
        if not done and len(lines) > _MOST_LINES:
            raise PromptError(
                f"The Markdown that starts with {texts[0][:40]!r} is one block of over "
                f"{_MOST_LINES:,} lines. Divide it, or give the format as 'text'."
            )
        for content, places, is_heading in _contents(tokens, texts, done):
            if all(column >= 0 for _, column in places):
                starts = [lines[line][0] + column for line, column in places]
                spans = _spans(content, starts, document, references)
                anchor = anchors.before(" ".join(content)) if is_heading else ""
                yield Block(starts[0], starts[-1] + len(content[-1]), spans, anchor)
        if done and more:
            yield Block(lines[done][0], lines[done][0])
        lines = lines[done:]
        if not done and tokens and tokens[0].type in _CODE and tokens[0].map:
            del lines[1 : tokens[0].map[1] - 1]  # Only a code block's ends affect the parser.
        lines += [*more, *islice(rest, len(lines))] if more else []


def _last_start(tokens: list[Token], texts: list[str]) -> int:
    """The last line from which parsing can start afresh: that of an outermost block or item."""
    fences = [line for line, text in enumerate(texts) if text.count("$$") % 2]
    is_open = len(fences) % 2 and len(texts) - fences[-1] < _MOST_LINES // 5  # a formula's `$$`
    starts = (t.map[0] for t in tokens if t.map and t.level == (t.type == "list_item_open"))
    return max((line for line in starts if not is_open or line <= fences[-1]), default=0)


class _Anchors:
    """A heading's id is made from its words, so one that is linked to needs its old id written out.

    Sites make ids in different ways, but all keep the letters and number any repeated heading.
    """

    def __init__(self, document: str) -> None:
        self._seen, self._linked = Counter[str](), defaultdict[str, list[str]](list)
        for fragment in map(unquote, _FRAGMENT.findall(document)):
            self._linked[_heading_key(fragment)].append(fragment)

    def before(self, heading: str) -> str:
        key = _heading_key(html.unescape(_UNSHOWN.sub("", heading)))
        fragments = self._linked.pop(f"{key}{self._seen[key] or ''}", [])
        self._seen[key] += 1
        missing = sorted(set(fragments) - set(_ID.findall(heading)))
        return "".join(f'<a id="{html.escape(fragment)}"></a>' for fragment in missing)


def _heading_key(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _contents(
    tokens: list[Token], texts: list[str], done: int
) -> Iterator[tuple[list[str], list[tuple[int, int]], bool]]:
    """The lines of each paragraph, heading or cell as they are written, and where each starts."""
    column = 0
    for before, token in pairwise(tokens):
        if before.type == "tr_open":
            column = 0
        if token.type != "inline" or not token.map or token.map[0] >= done or not token.content:
            continue
        first = token.map[0]
        if before.type in ("th_open", "td_open"):
            cell = token.content.replace("|", "\\|")
            found = texts[first].find(cell, column)
            column = found + len(cell)
            yield [cell], [(first, found)], False
        else:
            content = [line.strip(" \t") for line in token.content.split("\n")]
            while content[0] not in texts[first] and first + len(content) < token.map[1]:
                first += 1  # The parser drops a first line of no-break spaces.
            places = [(n, texts[n].rfind(line)) for n, line in enumerate(content, first)]
            yield content, places, before.type == "heading_open"


def _markup(source: str, references: References) -> Iterator[InlineSpan]:
    """Yield the spans of inline markup. A huge paragraph is parsed in parts that overlap."""

    def part_end(start: int) -> int:
        return part.end() if (part := _PART.match(source, start)) else len(source)

    start, parser = 0, _parsers()[1]
    while start < len(source):
        middle = part_end(start)
        view, spans = source[start : part_end(middle)], list[InlineSpan]()
        env: dict[str, Any] = {"source": view, "spans": spans, "references": references}
        env["middle"] = env["settled"] = middle - start
        parser.inline.tokenize(StateInline(view, parser, env, []))
        for first, last, kind in sorted(spans):
            if first < env["settled"]:
                yield InlineSpan(start + first, start + last, kind)
        start += env["settled"]
        if start < len(source):
            yield InlineSpan(start, start, "break")


def _spans(
    content: list[str], starts: list[int], document: str, references: References
) -> Iterator[InlineSpan]:
    source = "\n".join(content)
    offsets = list(accumulate((len(line) + 1 for line in content), initial=0))

    def place(offset: int) -> int:
        line = bisect.bisect_right(offsets, offset) - 1
        return starts[line] + offset - offsets[line]

    extensions = (
        InlineSpan(*m.span(), cast(Kind, m.lastgroup)) for m in _EXTENSION.finditer(source)
    )
    # If a line has no letters, joining lines could create a table or a heading, so none is joined.
    gap: Kind = "gap" if all(any(map(str.isalpha, line)) for line in content) else "break"
    gaps = (InlineSpan(offset - 1, offset, gap) for offset in offsets[1:-1])
    for start, end, kind in in_order(extensions, _markup(source, references), gaps):
        is_hard = _HARD_BREAK.match(document, place(start))
        yield InlineSpan(place(start), place(end), "break" if is_hard else kind)
