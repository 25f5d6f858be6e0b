"""Markdown as a tree that the page builds with DOM calls, so that no text is ever read as HTML.

A node is a string, or `[tag, attributes, *children]`.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Token

Node = str | list[Any]

MAX_COLOURED = 20_000  # characters in one code block
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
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


def to_json(texts: list[str]) -> str:
    """For each text, its top-level blocks as `[first line, node]`."""
    return json.dumps([_blocks(text) for text in texts], separators=(",", ":"))


def _blocks(text: str) -> list[tuple[int, Node]]:
    try:
        tree = SyntaxTreeNode(_PARSER.parse(text))
        return [(block.map[0], *_nodes([block])) for block in tree.children if block.map]  # type: ignore[misc]
    except RecursionError:  # the parser does not limit the nesting of emphasis
        return [(0, ["p", {}, text])]


def _nodes(siblings: Iterable[SyntaxTreeNode]) -> Iterator[Node]:
    for node in siblings:
        children = _nodes(node.children)
        match node.type:
            case "text" | "text_special":
                yield node.content
            case "softbreak" | "hardbreak":
                yield "\n"
            case "code_inline":
                yield ["code", {}, node.content]
            case "fence" | "code_block":
                yield _code(node)
            case "link":
                yield from _link(str(node.attrs["href"]), [*children])
            case "image":  # a link to it, since fetching it would tell its host what was said
                address = str(node.attrs["src"])
                yield from _link(address, [node.content or address])
            case "heading":  # the page's own headings come first
                yield [f"h{min(int(node.tag[1]) + 2, 6)}", {"aria-level": 3}, *children]
            case "ordered_list":
                yield ["ol", {"start": node.attrs.get("start", 1)}, *children]
            case "th" | "td":
                side = str(node.attrs.get("style", "")).removeprefix("text-align:")
                yield [node.tag, {"class": side}, *children]
            case "inline":
                yield from children
            case _:
                yield [node.tag, {}, *children]


def _link(address: str, children: list[Node]) -> list[Node]:
    if not address.lower().startswith(("http://", "https://", "mailto:")):
        return children
    return [["a", {"href": address}, *children]]


def _code(node: SyntaxTreeNode) -> Node:
    language = next(iter(node.info.split()), "")
    code = node.content
    # A block is coloured once its fence closes: until then it is sent again and again.
    closed = node.map is not None and node.map[1] - node.map[0] == code.count("\n") + 2
    closed &= code.endswith("\n")
    code = code.removesuffix("\n")
    if not closed or len(code) > MAX_COLOURED or language.lower() not in _languages():
        return ["pre", {"language": language}, code]
    tokens = _lexer(language.lower()).get_tokens(code)
    runs = [
        (colour, "".join(text for _, text in run))
        for colour, run in groupby(tokens, lambda token: _colour(token[0]))
    ]
    spans = [["span", {"class": colour}, text] if colour else text for colour, text in runs]
    return ["pre", {"language": language}, *spans]


@cache
def _languages() -> set[str]:
    return {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False, ensurenl=False)


@cache
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)
