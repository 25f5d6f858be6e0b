"""Compiling grammars for one model's vocabulary, and starting a matcher for each reply."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from ct2stream.constraints.checking import CACHED_GRAMMARS, NotCached
from ct2stream.constraints.insets import (
    Inset,
    InsetSource,
    OneOf,
    StringContents,
    Trie,
    Unescaped,
    Unquoted,
    UnquotedContents,
)
from ct2stream.constraints.matcher import Branch, GrammarMatcher
from ct2stream.constraints.parsers import failure, limits
from ct2stream.constraints.spelling import CHOICES, Spelling
from ct2stream.text.characters import open_reader
from ct2stream.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Choices with more characters than this take as long to tokenize as a grammar takes to compile.
_QUICK_CHOICES = 2000
# Inside a JSON string, forced tokens would lack their escapes, so none may be forced.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammars:
    """A thread-safe cache of a model's compiled grammars. It loads nothing until it is used.

    `size` is the number of the model's logits, which may differ from its tokenizer's size.
    """

    def __init__(
        self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], size: int
    ) -> None:
        self._vocabulary, self._encode, self._size = vocabulary, encode, size
        self._lock = threading.Lock()
        self._tokens: tuple[LLTokenizer, Spelling] | None = None
        self._unescaped: tuple[LLTokenizer, Unescaped] | None = None
        self._compiled: OrderedDict[tuple[int, str], LLMatcher] = OrderedDict()
        self._trie = functools.lru_cache(CACHED_GRAMMARS)(self._make_trie)

    def matcher(
        self,
        lark: str,
        end_ids: Collection[int],
        prompt_ids: Sequence[int] = (),
        wait: bool = True,
        insets: Mapping[str, InsetSource] | None = None,
    ) -> GrammarMatcher:
        """Start a matcher for a reply whose text continues `prompt_ids`. Raises ConstraintError.

        Compiling is slow, so without `wait` a new grammar raises NotCached. `insets` maps each
        placeholder in the grammar to what it stands for.
        """
        if self._tokens is None and not wait:
            raise NotCached
        tokenizer, spelling = self._load()
        spaced = spelling.spaced
        branches = [Branch(self._parser(tokenizer, lark, wait))]
        if self._vocabulary.dummy_space and self._drops_space(int(spaced.argmax()), prompt_ids):
            # Decoding drops a space at the start of the first token, so the grammar must skip it
            # too.
            spaced_lark = f'start: " " text\ntext: %lark {{\n{lark}\n}}'
            # A choice's own tokens include that space, so no lone space may come before them.
            leading = spaced & ~spelling.lone_spaces if CHOICES in (insets or ()) else spaced
            after_space = self._parser(tokenizer, spaced_lark, wait)
            branches = [Branch(branches[0].parser, ~spaced), Branch(after_space, leading)]
        makers = {
            spelling.placeholders[name]: self._inset_maker(inset, wait)
            for name, inset in (insets or {}).items()
        }
        matcher = GrammarMatcher(branches, self._size, end_ids, makers)
        matcher.mask()
        return matcher

    def _inset_maker(self, inset: InsetSource, wait: bool) -> Callable[[bool], Inset]:
        from llguidance import LLTokenizer, TokenizerWrapper

        if isinstance(inset, tuple):
            if not wait and sum(map(len, inset)) > _QUICK_CHOICES:
                raise NotCached
            tries = [self._trie(inset, False), self._trie(inset, self._vocabulary.dummy_space)]
            return lambda drops_space: OneOf(tries[drops_space], self._size)
        if isinstance(inset, Unquoted):
            tokenizer, spelling = self._load()
            parser = self._parser(tokenizer, inset.lark, wait)
            return lambda _: UnquotedContents(parser.deep_copy(), spelling, inset.tags)
        if self._unescaped is None:
            if not wait:
                raise NotCached
            vocabulary = Unescaped(self._load()[1])
            self._unescaped = LLTokenizer(TokenizerWrapper(vocabulary)), vocabulary
        tokenizer, vocabulary = self._unescaped
        parser = self._parser(tokenizer, _NO_FORCING + inset, wait)
        return lambda _: StringContents(parser.deep_copy(), vocabulary)

    def _make_trie(self, choices: tuple[str, ...], drops_space: bool) -> Trie:
        """If decoding drops a leading space, a choice may be written with that space or without."""
        texts = list(choices)
        if drops_space:
            texts = [text for text in choices if not text.startswith(" ")]
            texts += [f" {text}" for text in choices if text]
        spelling = self._load()[1]
        return Trie.of(spelling(text.encode()) for text in texts)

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

        key = id(tokenizer), lark
        with self._lock:
            compiled = self._compiled.pop(key, None)
            if compiled is not None:
                self._compiled[key] = compiled
        # Copies of a parser share one lexer, which an earlier reply may have pushed past its limit.
        if compiled is None or not _works(compiled):
            if not wait:
                raise NotCached
            compiled = LLMatcher(tokenizer, lark, log_level=0, limits=limits())
            if compiled.is_error():
                raise failure(compiled)
            with self._lock:
                self._compiled[key] = compiled
                if len(self._compiled) > CACHED_GRAMMARS:
                    self._compiled.popitem(last=False)
        return compiled.deep_copy()


def _works(compiled: "LLMatcher") -> bool:
    probe = compiled.deep_copy()
    probe.compute_bitmask()
    return not probe.is_error()
