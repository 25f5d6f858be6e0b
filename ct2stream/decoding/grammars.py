"""Compiled grammars, and the state of one reply in one of them. llguidance does the parsing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ct2stream.decoding.checking import CACHED_GRAMMARS, NotCached, limits, summary
from ct2stream.decoding.spelling import Spelling
from ct2stream.errors import ConstraintError
from ct2stream.text.characters import open_reader
from ct2stream.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]


class _Branch(NamedTuple):
    parser: "LLMatcher"
    first: Mask | None = None  # the first tokens that lead here, while there is a choice


class Matcher:
    """Which tokens may come next. An end token may come wherever the text is complete."""

    def __init__(
        self, branches: list[_Branch], size: int, end_ids: Collection[int], gaps: list[int]
    ) -> None:
        self._branches, self._size = branches, size
        self._gaps, self._gaps_in_a_row = gaps, 0
        self._end_ids = [i for i in end_ids if i < size]
        self._mask: Mask | None = None
        self._ended = False

    @property
    def complete(self) -> bool:
        """Whether the text so far matches."""
        return any(branch.parser.is_accepting() for branch in self._branches)

    @property
    def finished(self) -> bool:
        """Whether the text matches, and nothing can be added to it."""
        if self._ended or not self.complete:
            return self._ended
        return bool(np.count_nonzero(self.mask()) <= len(self._end_ids))

    def mask(self) -> Mask:
        if self._mask is None:
            complete = self.complete
            mask = np.logical_or.reduce([self._read(branch) for branch in self._branches])
            blocked = [i for i in self._end_ids if mask[i]]
            mask[self._end_ids] = False
            # A model that is refused its token would put the choice off, one space at
            # a time. Any real indentation can be spelled in fewer tokens.
            if self._gaps_in_a_row >= 2 and np.count_nonzero(mask) > mask[self._gaps].sum():
                mask[self._gaps] = False
            mask[self._end_ids] = complete
            if not complete and not mask.any():
                raise self._dead_end(blocked)
            self._mask = mask
        return self._mask

    def allows(self, token: int) -> bool:
        return bool(self.mask()[token])

    def commit(self, token: int) -> None:
        if token in self._end_ids and self.complete:
            self._ended = True
            return
        parser = next(b.parser for b in self._branches if b.first is None or b.first[token])
        self._branches, self._mask = [_Branch(parser)], None
        self._gaps_in_a_row = self._gaps_in_a_row + 1 if token in self._gaps else 0
        if not parser.consume_token(token):
            raise _failure(parser)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if len(self._branches) > 1 or self._ended:
            return []
        tokens = self._branches[0].parser.compute_ff_tokens()
        return list(takewhile(lambda i: i < self._size and i not in self._end_ids, tokens))

    def _read(self, branch: _Branch) -> Mask:
        bits = np.frombuffer(branch.parser.compute_bitmask(), np.uint8)
        if branch.parser.is_error() and "NoExtension" not in branch.parser.get_error():
            raise _failure(branch.parser)
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        return mask if branch.first is None else mask & branch.first

    def _dead_end(self, blocked: list[int]) -> ConstraintError:
        if blocked:
            return ConstraintError(
                f"The constraint needs token {blocked[0]}, which would end the reply. Take it out "
                "of stop_token_ids."
            )
        return ConstraintError(
            "No token can go on from here: the constraint matches no text, or needs a character "
            "that this model's tokenizer lacks."
        )


def _failure(parser: "LLMatcher") -> ConstraintError:
    return ConstraintError(f"The constraint cannot be followed: {summary(parser.get_error())}")


class Grammars:
    """A model's compiled grammars. Safe to share between threads; it costs nothing until used.

    `size` is the width of the model's logits, which may not be that of its tokenizer.
    """

    def __init__(
        self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], size: int
    ) -> None:
        self._vocabulary, self._encode, self._size = vocabulary, encode, size
        self._lock = threading.Lock()
        self._tokens: tuple[LLTokenizer, Spelling] | None = None
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()

    def matcher(
        self, lark: str, end_ids: Collection[int], prompt_ids: Sequence[int] = (), wait: bool = True
    ) -> Matcher:
        """Start a reply whose text continues `prompt_ids`. Raises ConstraintError.

        To compile is slow, so unless it may `wait`, it raises NotCached instead.
        """
        if self._tokens is None and not wait:
            raise NotCached
        tokenizer, spelling = self._load()
        spaced = spelling.spaced
        branches = [_Branch(self._parser(tokenizer, lark, wait))]
        if self._vocabulary.dummy_space and self._drops_space(int(spaced.argmax()), prompt_ids):
            # The reader never sees a space that begins the first token, so the grammar must not.
            spaced_lark = f'start: " " text\ntext: %lark {{\n{lark}\n}}'
            after_space = self._parser(tokenizer, spaced_lark, wait)
            branches = [_Branch(branches[0].parser, ~spaced), _Branch(after_space, spaced)]
        matcher = Matcher(branches, self._size, end_ids, spelling.gaps if "%json" in lark else [])
        matcher.mask()
        return matcher

    def _drops_space(self, token: int, prompt_ids: Sequence[int]) -> bool:
        return not open_reader(self._vocabulary, prompt_ids).push(token).startswith(" ")

    def _load(self) -> "tuple[LLTokenizer, Spelling]":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._tokens is None:
                spelling = Spelling(self._vocabulary, self._encode, self._size)
                self._tokens = LLTokenizer(TokenizerWrapper(spelling)), spelling
            return self._tokens

    def _parser(self, tokenizer: "LLTokenizer", lark: str, wait: bool) -> "LLMatcher":
        from llguidance import LLMatcher

        with self._lock:
            compiled = self._compiled.pop(lark, None)
            if compiled is not None:
                self._compiled[lark] = compiled
        # Copies share one lexer, which an earlier reply may have driven past its limit.
        if compiled is None or not _works(compiled):
            if not wait:
                raise NotCached
            compiled = LLMatcher(tokenizer, lark, log_level=0, limits=limits())
            if compiled.is_error():
                raise _failure(compiled)
            with self._lock:
                self._compiled[lark] = compiled
                if len(self._compiled) > CACHED_GRAMMARS:
                    self._compiled.popitem(last=False)
        return compiled.deep_copy()


def _works(compiled: "LLMatcher") -> bool:
    probe = compiled.deep_copy()
    probe.compute_bitmask()
    return not probe.is_error()
