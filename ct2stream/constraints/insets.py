"""Insets: the parts of a reply that llguidance cannot match within a larger grammar.

llguidance matches bytes. So it cannot require certain tokens for a text, apply a grammar to the
unescaped value of a JSON string, or end a grammar's text at a closing tag. The grammar has a
placeholder token for each such part, and one of these classes matches it instead.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from ct2stream.constraints.parsers import Mask, consume, read_mask
from ct2stream.constraints.spelling import Spelling

if TYPE_CHECKING:
    from llguidance import LLMatcher

_STRING_CONTENTS = re.compile(rb'(?:[^"\\\x00-\x1f\xff]|\\["\\/bfnrt])+')
_ESCAPE = re.compile(rb"\\(.)")
_MEANINGS = bytes.maketrans(b"bfnrt", b"\b\f\n\r\t")


@dataclass(slots=True)
class Trie:
    is_end: bool = False
    children: dict[int, Self] = field(default_factory=dict)

    @classmethod
    def of(cls, spellings: Iterable[list[int]]) -> Self:
        root = cls()
        for tokens in spellings:
            node = root
            for token in tokens:
                node = node.children.setdefault(token, cls())
            node.is_end = True
        return root


class OneOf:
    """Matches one of several texts, each only in its usual tokens.

    A model misjudges any other tokenization. After a lone space, for example, it expects no word.
    """

    def __init__(self, trie: Trie, size: int) -> None:
        self._node, self._size = trie, size

    @property
    def complete(self) -> bool:
        return self._node.is_end

    def mask(self) -> Mask:
        mask = np.zeros(self._size, np.bool_)
        mask[[token for token in self._node.children if token < self._size]] = True
        return mask

    def commit(self, token: int) -> None:
        self._node = self._node.children[token]

    def forced(self) -> list[int]:
        tokens, node = [], self._node
        while len(node.children) == 1 and not node.is_end:
            ((token, node),) = node.children.items()
            tokens.append(token)
        return tokens


@dataclass(frozen=True, slots=True)
class Unquoted:
    """A string without quotes or escapes, which must match a grammar and contain none of `tags`."""

    lark: str
    tags: tuple[str, ...]


class UnquotedContents:
    """Matches an unquoted string and the line feed after it, since one token may hold both."""

    def __init__(self, parser: "LLMatcher", spelling: Spelling, tags: Iterable[str]) -> None:
        self._parser, self._spelling = parser, spelling
        self._tags = tuple(tag.encode() for tag in tags)
        self._starts = [tag[:size] for tag in self._tags for size in range(1, len(tag))]
        self._begun = b""  # the end of the text so far, if it could be the start of a tag
        [self._line_feed] = spelling.longest_first(b"\n")
        self.complete = self._is_over = False

    def mask(self) -> Mask:
        if self._is_over:
            return np.zeros(self._spelling.size, np.bool_)
        mask = read_mask(self._parser, self._spelling.size)
        mask[self._line_feed] |= self._parser.is_accepting()
        mask[self._spelling.completing(self._begun, self._tags)] = False
        return mask

    def commit(self, token: int) -> None:
        text = self._spelling.tokens[token]
        self._begun = max(filter((self._begun + text).endswith, self._starts), key=len, default=b"")
        if text.endswith(b"\n"):
            for piece in self._spelling.longest_first(text[:-1]):
                consume(self._parser, piece)
            self.complete = self._parser.is_accepting()
            self._is_over = not self._parser.try_consume_tokens([self._line_feed])
        else:
            consume(self._parser, token)
            self.complete = False

    def forced(self) -> list[int]:
        return []


class Unescaped:
    """The vocabulary with JSON's escapes resolved, as a tokenizer for llguidance.

    Each token appears twice: first on its own, and then as it reads after a lone backslash.
    """

    bos_token_id = None

    def __init__(self, spelling: Spelling) -> None:
        own = spelling.tokens[: spelling.size]
        self.size, self._spelling = spelling.size, spelling
        self.backslashes = [i for i, token in enumerate(own) if token == b"\\"]
        self.tokens = [_unescape(lead + token) for lead in (b"", b"\\") for token in own]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(spelling.tokens[spelling.eos_token_id])

    def __call__(self, text: bytes) -> list[int]:
        return self._spelling(text)


def _unescape(token: bytes) -> bytes:
    """What a token means inside a JSON string. Empty if the whole token cannot stand there."""
    if not _STRING_CONTENTS.fullmatch(token):
        return b""
    return _ESCAPE.sub(lambda found: found[1].translate(_MEANINGS), token)


class StringContents:
    """Matches the text between the quotes of a JSON string whose value must match a grammar."""

    def __init__(self, parser: "LLMatcher", vocabulary: Unescaped) -> None:
        self._parser, self._vocabulary = parser, vocabulary
        self._escaping = False

    @property
    def complete(self) -> bool:
        return not self._escaping and self._parser.is_accepting()

    def mask(self) -> Mask:
        plain, escaped = read_mask(self._parser, 2 * self._vocabulary.size).reshape(2, -1)
        plain[self._vocabulary.backslashes] = escaped.any()
        mask: Mask = escaped if self._escaping else plain
        return mask

    def commit(self, token: int) -> None:
        if self._escaping:
            token += self._vocabulary.size
        self._escaping = token in self._vocabulary.backslashes
        if not self._escaping:
            consume(self._parser, token)

    def forced(self) -> list[int]:
        return []


# What a placeholder stands for: some choices, an unquoted string, or the grammar of a JSON string.
InsetSource = tuple[str, ...] | Unquoted | str
# A reply's progress through one of those. Their methods mean what GrammarMatcher's do.
Inset = OneOf | UnquotedContents | StringContents
