"""Chooses one request's tokens, by its sampling options, penalties, biases, grammar and seed."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ct2stream.constraints.matcher import GrammarMatcher
from ct2stream.sampling.distribution import (
    Distribution,
    Scores,
    check_finite,
    couple,
    distribution,
    likeliest,
    log_softmax,
)
from ct2stream.sampling.settings import Settings

_BAN = -100  # the lowest logit_bias
# This is below any real logit but above a grammar's mask, so a grammar can overrule any ban.
_BANNED = -1e30


class Choice(NamedTuple):
    """A chosen token. As in CTranslate2, log-probs come before any mask, bias or temperature."""

    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None
    last: bool = False  # the grammar allows nothing after it
    forced: bool = False  # the grammar allowed no other token


class LogitsProcessor:
    """Each token of the reply passes through `draw`, `correct`, `accept` or `accept_forced`.

    The continuous runner calls `draw`. In the batched runner, CTranslate2 draws, using `sampling`
    and never choosing the `suppressed` tokens. If `needs_logits` is set, `correct` then checks its
    choice.

    An option that is inherited from the model means what it does in transformers: a penalty counts
    the `prompt` too, and min_p comes after top_p.
    """

    def __init__(
        self,
        settings: Settings,
        matcher: GrammarMatcher | None = None,
        prompt: Iterable[int] = (),
        banned: Collection[int] = (),
    ) -> None:
        sampling, inherited = settings.sampling, settings.inherited
        self._asked, self._matcher = sampling, matcher
        self._frequency, self._presence = settings.frequency_penalty, settings.presence_penalty
        self._min_p = 0 if sampling.greedy else settings.min_p
        self._min_p_last, self._banned = "min_p" in inherited, list(banned)
        self._top = settings.top_logprobs or 0
        self._logprobs = settings.logprobs or self._top > 0
        bias = {token: amount for token, amount in (settings.logit_bias or {}).items() if amount}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array([b if b > _BAN else _BANNED for b in bias.values()], np.float32)
        self.constrained = matcher is not None
        self._forced: deque[int] | None = None  # the next forced tokens; None until looked up

        self._random = np.random.default_rng(0 if sampling.greedy else settings.seed)
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self.count = 0  # the length of the reply
        # These are for repetition_penalty and no_repeat_ngram_size. `_ngrams` maps the start of
        # each n-gram to the tokens that have followed it.
        penalizes_prompt = "repetition_penalty" in inherited and sampling.repetition_penalty != 1
        self._seen = np.unique(np.array(list(prompt) if penalizes_prompt else [], np.intp))
        self._tokens: list[int] = []
        self._ngrams: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for token in prompt if "no_repeat_ngram_size" in inherited else ():
            self._add_ngram(token)

        # CTranslate2 can ban a token at no cost, but that would change the others' log-probs.
        bans = [i for i in bias if bias[i] <= _BAN and not self._logprobs]
        self.suppressed = tuple(sorted({*bans, *banned}))
        self._adjusts = bool(len(bias) > len(bans) or self._frequency or self._presence)
        corrects = self.constrained or self._adjusts or bool(self._min_p)
        self.needs_logits = corrects or self._top > 0
        self.sampling = sampling
        if corrects or len(self._seen) or self._tokens:
            self.take_over_penalties()

    def take_over_penalties(self) -> None:
        """Apply the penalties here, since CTranslate2's see only the tokens of its current call."""
        self.sampling = replace(self._asked, repetition_penalty=1.0, no_repeat_ngram_size=0)
        self.needs_logits |= self._asked.penalized

    @property
    def finished(self) -> bool:
        return self._matcher is not None and self._matcher.finished

    def accept_forced(self) -> Choice | None:
        """Accept the next token if the grammar forces it, unless its log-prob is wanted."""
        if self._matcher is None or self._logprobs:
            return None
        forced = deque(self._matcher.forced()) if self._forced is None else self._forced
        choice = self.accept(forced.popleft())._replace(forced=True) if forced else None
        self._forced = forced
        return choice

    def draw(self, logits: Scores, banned: Collection[int] = (), scored: bool = False) -> Choice:
        """Choose a token from raw logits, which may be modified. `scored` asks for its log-prob."""
        if banned or self._banned:
            logits[[*banned, *self._banned]] = _BANNED
        scores = self._penalize_repeats(logits) if self._asked.penalized else logits
        allowed = self._adjust(scores)
        token = int(allowed.argmax())
        check_finite(allowed[token])
        if not self._asked.greedy:
            token = self._distribution(allowed).draw(self._random)
        return self.accept(token, scores if scored or self._logprobs else None)

    def correct(self, token: int, logits: Scores) -> Choice:
        """Apply the rules to CTranslate2's choice, keeping it if possible to avoid a restart.

        `logits` are those that it drew `token` from, after its own penalties and bans.
        """
        sampling, matcher = self.sampling, self._matcher
        scores = logits if sampling == self._asked else self._penalize_repeats(logits)
        only_masked = scores is logits and not self._adjusts and not self._min_p
        # A token that the mask allows is already a fair draw, unless the mask moves top_p's cutoff.
        if not only_masked or (matcher and (sampling.top_p < 1 or not matcher.allows(token))):
            allowed = self._adjust(scores)
            if sampling.greedy:
                best = int(allowed.argmax())
                token = token if allowed[token] == allowed[best] else best
            else:
                wanted = self._distribution(allowed).probabilities(len(logits))
                drawn_from = distribution(logits, sampling).probabilities(len(logits))
                token = couple(token, drawn_from, wanted, self._random)
        return self.accept(token, scores if self._logprobs else None)

    def accept(self, token: int, scores: Scores | None = None) -> Choice:
        """Take this as the reply's next token. With `scores`, it gets its log-prob."""
        self._add_ngram(token)
        self._forced = None
        self.count += 1
        self._counts[token] += 1
        if self._matcher:
            self._matcher.commit(token)
        if scores is None:
            return Choice(token, last=self.finished)
        logprobs = log_softmax(np.maximum(scores, _BANNED))
        top = likeliest(logprobs, self._top) or None
        return Choice(token, float(logprobs[token]), top, self.finished)

    def _distribution(self, scores: Scores) -> Distribution:
        if self._min_p_last:
            return distribution(scores, self._asked).at_least(self._min_p)
        return distribution(scores, self._asked, self._min_p)

    def _adjust(self, scores: Scores) -> Scores:
        """Apply the biases, the frequency and presence penalties, and the grammar's mask."""
        if not (self._adjusts or len(self._biased) or self._matcher):
            return scores
        scores = np.maximum(scores, _BANNED)
        scores[self._biased] += self._bias
        if self._frequency or self._presence:
            counts = np.array(list(self._counts.values()), np.float32)
            scores[list(self._counts)] -= self._frequency * counts + self._presence
        if self._matcher:
            np.putmask(scores, ~self._matcher.mask(), -np.inf)
        return scores

    def _penalize_repeats(self, logits: Scores) -> Scores:
        scores, penalty = np.maximum(logits, _BANNED), self._asked.repetition_penalty
        seen = np.concatenate([self._seen, np.fromiter(self._counts, np.intp)])
        # A token that is in both is assigned the same value twice, and so is penalized once.
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        scores[list(self._ngrams.get(self._ngram_start(), ()))] = _BANNED
        return scores

    def _add_ngram(self, token: int) -> None:
        if self._asked.no_repeat_ngram_size:
            self._ngrams[self._ngram_start()].add(token)
            self._tokens.append(token)

    def _ngram_start(self) -> tuple[int, ...]:
        """Return the last n - 1 tokens, which the next token would make into an n-gram."""
        start = len(self._tokens) + 1 - self._asked.no_repeat_ngram_size
        return tuple(self._tokens[max(0, start) :])
