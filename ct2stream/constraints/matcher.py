"""The state of one reply in a grammar. llguidance does the parsing."""

from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ct2stream.constraints.insets import Inset
from ct2stream.constraints.parsers import Mask, consume, read_mask
from ct2stream.errors import ConstraintError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# For each placeholder token, a function that makes its inset. The argument says whether decoding
# drops a space at the inset's start.
Insets = Mapping[int, Callable[[bool], Inset]]


class Branch(NamedTuple):
    """One way to parse the text so far."""

    parser: "LLMatcher"
    first: Mask | None = None  # if set, the reply must start with one of these tokens
    inset: Inset | None = None  # the one in progress, whose placeholder the parser has consumed

    @property
    def is_outside(self) -> bool:
        """Whether the next token may go to the parser, because no inset is unfinished."""
        return self.inset is None or self.inset.complete

    @property
    def complete(self) -> bool:
        return self.is_outside and self.parser.is_accepting()

    def mask(self, size: int) -> Mask:
        mask = read_mask(self.parser, size) if self.is_outside else np.zeros(size, np.bool_)
        if self.first is not None:
            mask &= self.first
        return mask if self.inset is None else mask | self.inset.mask()

    def after(self, token: int, size: int) -> list["Branch"]:
        if self.inset is None or not self.inset.mask()[token]:
            consume(self.parser, token)
            return [Branch(self.parser)]
        branches = [Branch(self.parser, inset=self.inset)]
        # A `<` on a new line may continue an unquoted string, or start its closing tag.
        if self.inset.complete and read_mask(self.parser, size)[token]:
            branches += Branch(self.parser.deep_copy()).after(token, size)
        self.inset.commit(token)
        return branches


class GrammarMatcher:
    """Tracks which tokens may come next. An end token is allowed wherever the text is complete."""

    def __init__(
        self, branches: list[Branch], size: int, end_ids: Collection[int], insets: Insets
    ) -> None:
        self._branches, self._size, self._insets = branches, size, insets
        self._end_ids = [i for i in end_ids if i < size]
        self._mask: Mask | None = None
        self._ended = False
        self._open_insets()

    @property
    def complete(self) -> bool:
        """Whether the text so far matches."""
        return any(branch.complete for branch in self._branches)

    @property
    def finished(self) -> bool:
        """Whether the text matches, and nothing can be added to it."""
        if self._ended or not self.complete:
            return self._ended
        return bool(np.count_nonzero(self.mask()) <= len(self._end_ids))

    def mask(self) -> Mask:
        if self._mask is None:
            complete = self.complete
            mask = np.logical_or.reduce([branch.mask(self._size) for branch in self._branches])
            blocked = [i for i in self._end_ids if mask[i]]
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
        branches = self._branches
        if len(branches) > 1:
            branches = [branch for branch in branches if branch.mask(self._size)[token]]
        self._branches = [new for branch in branches for new in branch.after(token, self._size)]
        self._mask = None
        self._open_insets()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if len(self._branches) > 1 or self._ended:
            return []
        parser, _, inset = self._branches[0]
        tokens = parser.compute_ff_tokens() if inset is None else inset.forced()
        return list(takewhile(lambda i: i < self._size and i not in self._end_ids, tokens))

    def _open_insets(self) -> None:
        """Add a branch for each placeholder that may come next."""
        for branch in [one for one in self._branches if self._insets and one.inset is None]:
            mask = read_mask(branch.parser, max(self._insets) + 1)
            for token in filter(mask.__getitem__, self._insets):
                consume(parser := branch.parser.deep_copy(), token)
                inset = self._insets[token](branch.first is not None)
                self._branches.append(Branch(parser, inset=inset))
            # A branch that can continue only with a placeholder is replaced by the new ones.
            if mask[self._size + 1 :].any() and not (mask[: self._size].any() or branch.complete):
                self._branches = [other for other in self._branches if other is not branch]

    def _dead_end(self, blocked: list[int]) -> ConstraintError:
        if blocked:
            return ConstraintError(
                f"The constraint needs token {blocked[0]}, which would end the reply. Take it out "
                "of stop_token_ids."
            )
        return ConstraintError(
            "No token can come next: the constraint matches no text, or needs a character "
            "that this model's tokenizer lacks."
        )
