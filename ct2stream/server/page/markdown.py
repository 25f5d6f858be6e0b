"""Markdown as a tree that the page builds with DOM calls, so that no text is ever read as HTML.

A node is a string, or `[tag, attributes, *children]`.
"""

import json
from collections.abc import Iterator
from typing import Any

from markdown_it.token import Token

from ct2stream.server.page.budget import MAX_DEPTH, OverBudget, TimeBudget
from ct2stream.server.page.colours import Highlighter
from ct2stream.server.page.grammar import Grammar

Node = str | list[Any]

MAX_TEXTS = 1_000  # in one request
MAX_PARSED = 200_000  # characters in one text
# Any number of links can refer to one long URL, so the total length of their URLs is limited.
_MAX_GROWTH, _MAX_LINKED = 20, 1_000_000  # as a multiple of a text's length; in one request


def to_json(texts: list[str]) -> str:
    """For each text, its top-level blocks as `[first line, node]`."""
    return json.dumps([*map(_TreeBuilder().blocks, texts)], separators=(",", ":"))


class _TreeBuilder:
    """Parses the texts of one request."""

    def __init__(self) -> None:
        self._grammar = Grammar()
        self._budget = TimeBudget(self._grammar)
        self._highlighter = Highlighter()
        self._linked = self._most_linked = 0  # characters of URLs so far, and their limit

    def blocks(self, text: str) -> list[tuple[int, Node]]:
        plain: list[tuple[int, Node]] = [(0, ["p", {}, text])]
        if len(text) > MAX_PARSED:
            return plain
        before = self._linked
        self._most_linked = min(before + _MAX_GROWTH * len(text), _MAX_LINKED)
        try:
            self._budget.begin_text()
            tokens = self._grammar.parse(text)
            lines = [token.map[0] for token in tokens if token.map and not token.level]
            return [*zip(lines, self._nodes(iter(tokens), 0), strict=True)]
        except (OverBudget, RecursionError):  # the parser does not limit the nesting of images
            self._linked = before
            return plain

    def _nodes(self, tokens: Iterator[Token], depth: int) -> list[Node]:
        """Consume tokens up to the one that closes their parent."""
        if depth > MAX_DEPTH:
            raise OverBudget
        nodes: list[Node] = []
        for token in tokens:
            if token.nesting < 0:
                break
            nodes += self._drawn(token, self._nodes(tokens, depth + 1) if token.nesting else [])
        return nodes

    def _drawn(self, token: Token, children: list[Node]) -> list[Node]:
        match token.type.removesuffix("_open"):
            case "text":
                return [token.content]
            case "inline":
                return self._nodes(iter(token.children or []), 0)
            case "code_inline":
                return [["code", {}, token.content]]
            case "fence" | "code_block":
                return [self._code(token)]
            case "link":
                return self._link(token, str(token.attrs["href"]), children)
            case "image":  # shown as a link, since loading it could leak text to its host
                label: list[Node] = [token.content] if token.content else []
                return self._link(token, str(token.attrs["src"]), label)
            case "definition":  # models list their sources this way, whether cited or not
                address = token.meta["url"]
                before, found, after = token.content.rpartition(address)
                link = [["a", {"href": address}, found]] if found else []
                return [["p", {}, before, *link, after]]
            case "heading":  # the page's own headings come first
                return [[f"h{min(int(token.tag[1]) + 2, 6)}", {"aria-level": 3}, *children]]
            case "list_item" if token.info:  # keep its number, even if it is out of order
                mark = token.info + token.markup
                attributes = {"value": token.info, "data-mark": mark}
                return [["li", attributes | {"class": "long" if len(mark) > 3 else ""}, *children]]
            case "th" | "td":
                return [[token.tag, token.attrs, *children]]
            case _:
                return [[token.tag, {}, *children]]

    def _link(self, token: Token, address: str, label: list[Node]) -> list[Node]:
        if not address:
            return ["![" if token.type == "image" else "[", *label, "]()"]
        self._linked += len(address)
        if self._linked > self._most_linked:
            raise OverBudget
        link = ["a", {"href": address}, *(label or [address])]
        shown = "title" not in token.attrs or "label" in token.meta  # a definition shows its own
        return [link] if shown else [link, f' "{token.attrs["title"]}"']

    def _code(self, token: Token) -> Node:
        code, label = token.content, token.info.strip()
        # The page resends an open block as it grows, so it is coloured only once its fence closes.
        closed = token.map is not None and token.map[1] - token.map[0] == code.count("\n") + 2
        language = label.partition(" ")[0].lower() if closed and code.endswith("\n") else ""
        runs = self._highlighter.runs(code.removesuffix("\n"), language)
        spans = [["span", {"class": colour}, text] if colour else text for colour, text in runs]
        return ["pre", {"language": label}, *spans]
