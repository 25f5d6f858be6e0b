"""A tokenized request, as a runner sees it."""

from dataclasses import dataclass, field
from typing import Any

from ct2stream.core.prefixes import PrefixKeys
from ct2stream.core.request import Request
from ct2stream.draft.drafter import Drafter
from ct2stream.sampling.logits_processor import Choice, LogitsProcessor
from ct2stream.scoring.scorer import Scorer

# One level of priority is worth this many seconds of waiting, so no request starves.
SECONDS_PER_PRIORITY = 10.0
_MOST_PREEMPTIONS = 3  # by more urgent requests; after that it keeps running, so that it can finish


@dataclass(eq=False, slots=True)
class Sequence:
    """It is freed when its request ends, whereas a stream may keep the `Request` for long."""

    request: Request
    tokens: list[int]  # the prompt, and then the reply so far
    keys: PrefixKeys
    rules: LogitsProcessor
    drafter: Drafter | None = None
    # An encoder-decoder's reply is forced to start with these: language tokens, then visible text.
    hidden: list[int] = field(default_factory=list)
    target_prefix: list[int] = field(default_factory=list)
    prefill: bool = False  # it comes from `Model.prefill`, so it is only cached and has no reply
    bulk: bool = False  # it belongs to a job that is larger than one window
    owner: object = None  # sequences with the same owner share one place in the queue
    priority: float = 0
    rank: float = 0  # its priority when it started, lowered by the time that it had waited
    preemptions: int = 0
    reached: int = 0  # the most tokens that have been in its KV cache

    @property
    def done(self) -> bool:
        return self.request.done

    @property
    def scorer(self) -> Scorer | None:
        """Set if the sequence is scored, in which case it has no reply."""
        return self.request.scorer

    @property
    def extent(self) -> int:
        """How many tokens its KV cache must hold, not counting those yet to be generated."""
        return self.scorer.start + self.scorer.longest - 1 if self.scorer else len(self.tokens)

    @property
    def known(self) -> int:
        """How many of its tokens come before the first one that must be chosen or scored."""
        if not self.scorer:
            return len(self.tokens)
        first = next(iter(self.scorer.pending))
        return min(len(self.tokens), self.scorer.start + len(self.scorer.scored[first]))

    @property
    def min_remaining(self) -> int:
        """How many more tokens must be generated before an end token is allowed."""
        return max(0, self.request.min_tokens - len(self.request.output.token_ids))

    def yields_to(self, other: "Sequence") -> bool:
        """Whether it may be pre-empted because `other` is more urgent."""
        return self.rank > other.priority and self.preemptions < _MOST_PREEMPTIONS

    def commit(self, choice: Choice, step: Any = None) -> bool:
        """Add a token that the rules have accepted, and return whether the reply goes on."""
        self.tokens.append(choice.token)
        if self.drafter:
            self.drafter.push(choice.token)
        return not self.request.commit(choice.token, choice.logprob, choice.top, step, choice.last)

    def force(self) -> None:
        """Commit the tokens that the grammar forces, which saves a step for each."""
        if self.rules.finished:
            self.request.finish("stop")
            return
        while choice := self.rules.accept_forced():
            if not self.commit(choice):
                break
