"""A tokenized request, as a runner knows it."""

from dataclasses import dataclass, field
from typing import Any

from ct2stream.core.prefixes import PrefixKeys
from ct2stream.core.request import Request
from ct2stream.draft.drafter import Drafter
from ct2stream.sampling.logits_processor import Choice, LogitsProcessor
from ct2stream.scoring.scorer import Scorer

# One level of priority is a head start of this long, so a request that has waited gets its turn.
SECONDS_PER_PRIORITY = 10.0
_MOST_PREEMPTIONS = 3  # for more urgent requests; after those it stays, so that it does end


@dataclass(eq=False, slots=True)
class Sequence:
    """It is let go of with the request's end, while a stream may hold the request for long."""

    request: Request
    tokens: list[int]  # the prompt, and then the reply so far
    keys: PrefixKeys
    rules: LogitsProcessor
    drafter: Drafter | None = None
    # What an encoder-decoder's reply is made to start with: language tokens, then visible text.
    hidden: list[int] = field(default_factory=list)
    target_prefix: list[int] = field(default_factory=list)
    prefill: bool = False  # it is only to be cached
    bulk: bool = False
    owner: object = None  # the sequences of one owner take their turns as one
    priority: float = 0
    rank: float = 0  # its priority, less what it had earned by waiting when it started
    preemptions: int = 0
    reached: int = 0  # the most tokens that have been in its KV cache

    @property
    def done(self) -> bool:
        return self.request.done

    @property
    def scorer(self) -> Scorer | None:
        """If it is to be scored, and has no reply."""
        return self.request.scorer

    @property
    def extent(self) -> int:
        """How many tokens its KV cache must hold, as far as is known."""
        return self.scorer.start + self.scorer.longest - 1 if self.scorer else len(self.tokens)

    @property
    def known(self) -> int:
        """How many of its tokens come before the first that it needs the logits for."""
        if not self.scorer:
            return len(self.tokens)
        first = next(iter(self.scorer.pending))
        return min(len(self.tokens), self.scorer.start + len(self.scorer.scored[first]))

    @property
    def min_remaining(self) -> int:
        """How many more tokens must come before an end token may."""
        return max(0, self.request.min_tokens - len(self.request.output.token_ids))

    def yields_to(self, other: "Sequence") -> bool:
        """Whether it may be pre-empted because `other` is more urgent."""
        return self.rank > other.priority and self.preemptions < _MOST_PREEMPTIONS

    def commit(self, choice: Choice, step: Any = None) -> bool:
        """Add a token that the rules have accepted, and say whether the reply goes on."""
        self.tokens.append(choice.token)
        if self.drafter:
            self.drafter.push(choice.token)
        return not self.request.commit(choice.token, choice.logprob, choice.top, step, choice.last)

    def force(self) -> None:
        """Commit what the grammar leaves no choice in: it costs the model no step."""
        if self.rules.finished:
            self.request.finish("stop")
            return
        while choice := self.rules.accept_forced():
            if not self.commit(choice):
                break
