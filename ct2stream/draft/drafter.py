"""One request's drafts, and how far each source has deserved trust."""

from dataclasses import dataclass, field

from ct2stream.draft.corpus import Matcher, NgramCorpus

MIN_MATCH = 6  # tokens that a reply must have followed a source before it yields a draft


@dataclass(slots=True)
class Tally:
    """Tokens guessed right and wrong."""

    hits: float = 0
    misses: float = 0

    @property
    def rate(self) -> float:
        return self.hits / (self.hits + self.misses)

    def count(self, hits: int, missed: bool, memory: float = 1) -> None:
        self.hits += hits
        if missed:
            self.hits, self.misses = self.hits * memory, self.misses * memory + 1


@dataclass(slots=True)
class Record:
    """A model's experience of each source. At first only a caller's own prediction is trusted."""

    prediction: Tally = field(default_factory=lambda: Tally(128, 1))
    prompt: Tally = field(default_factory=lambda: Tally(8, 1))
    corpus: Tally = field(default_factory=lambda: Tally(32, 1))


@dataclass(slots=True)
class _Source:
    matcher: Matcher
    overall: Tally
    whole_reply: bool  # the reply is likely to end where the source's document does
    own: Tally = field(default_factory=Tally)


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]
    trust: Tally  # the parameters of a beta distribution of the chance that a token is right
    ends_reply: bool


def _matcher(ids: list[int]) -> Matcher:
    corpus = NgramCorpus(len(ids))
    corpus.add("text", [ids])
    return corpus.matcher()


class Drafter:
    """Every decoded token shows whether a source would have been right, so trust costs nothing."""

    def __init__(
        self, record: Record, prediction: list[int], prompt: list[int], corpus: NgramCorpus | None
    ) -> None:
        self._sources = []
        if prediction:
            self._sources.append(_Source(_matcher(prediction), record.prediction, True))
        if prompt:
            self._sources.append(_Source(_matcher(prompt), record.prompt, False))
        if corpus is not None:
            self._sources.append(_Source(corpus.matcher(), record.corpus, True))
        self._resting = 0
        # Below float32, a check and the decoder disagree where the model is unsure. How often
        # that is depends on the text: seldom when it copies, often when it composes.
        self.agreement = Tally(32, 0.25)

    def push(self, token_id: int) -> None:
        self._resting = max(0, self._resting - 1)
        for source in self._sources:
            if source.matcher.length >= MIN_MATCH and (guess := source.matcher.propose(1)):
                right = guess[0] == token_id
                source.own.count(right, not right)
                source.overall.count(right, not right, memory=0.9)
            source.matcher.push(token_id)

    def rest(self, tokens: int) -> None:
        """Offer nothing for this many tokens: a check has covered them already."""
        self._resting = tokens

    def drafts(self, limit: int) -> list[Draft]:
        drafts = []
        for source in [] if self._resting else self._sources:
            if source.matcher.length >= MIN_MATCH and (tokens := source.matcher.propose(limit + 1)):
                usual_run = source.overall.hits / source.overall.misses
                trust = Tally(usual_run + source.own.hits + 1, 1 + source.own.misses)
                ends = source.whole_reply and len(tokens) <= limit
                drafts.append(Draft(tokens[:limit], trust, ends))
        return drafts
