"""Markdown as a tree that the page builds with DOM calls, so that no text is ever read as HTML.

A node is a string, or `[tag, attributes, *children]`.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

Node = str | list[Any]

# This work shares a process with the engine, and a lexer's time can grow faster than its input.
MAX_PARSED = 200_000  # characters in one request; the rest stays plain
MAX_COLOURED = 8_000  # characters in one code block
_LANGUAGES = frozenset(
    "bash c c# c++ cpp cs csharp css diff dockerfile go html ini java javascript js json jsx "
    "kotlin lua php py python r rb ruby rust sh shell sql swift toml ts typescript xml yaml".split()
)
_PARSER = MarkdownIt("js-default", {"inline_definitions": True})  # with tables, without HTML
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
    ends = accumulate(map(len, texts))
    parsed = [
        _blocks(text) if end <= MAX_PARSED else _plain(text)
        for text, end in zip(texts, ends, strict=True)
    ]
    return json.dumps(parsed, separators=(",", ":"))


def _plain(text: str) -> list[tuple[int, Node]]:
    return [(0, ["p", {}, text])]


def _blocks(text: str) -> list[tuple[int, Node]]:
    try:
        tree = SyntaxTreeNode(_PARSER.parse(text))
        return [(block.map[0], next(_nodes([block]))) for block in tree.children if block.map]
    except RecursionError:  # the parser does not limit the nesting of emphasis
        return _plain(text)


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
            case "definition":  # models list their sources this way, whether cited or not
                address = node.meta["url"]
                yield ["p", {}, f"[{node.meta['label']}]: ", *_link(address, [address])]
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
    if not closed or len(code) > MAX_COLOURED or language.lower() not in _LANGUAGES:
        return ["pre", {"language": language}, code]
    tokens = _lexer(language.lower()).get_tokens(code)
    runs = [
        (colour, "".join(text for _, text in run))
        for colour, run in groupby(tokens, lambda token: _colour(token[0]))
    ]
    spans = [["span", {"class": colour}, text] if colour else text for colour, text in runs]
    return ["pre", {"language": language}, *spans]


@cache
def _lexer(language: str) -> Lexer:
    # startinline is for PHP, which models write without `<?php`.
    return get_lexer_by_name(language, stripnl=False, ensurenl=False, startinline=True)


@cache
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)
