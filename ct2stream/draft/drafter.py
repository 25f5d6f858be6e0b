"""One request's drafts."""

from itertools import takewhile

from ct2stream.draft.corpus import Matcher, NgramCorpus

MIN_MATCH = 4  # tokens that a reply must have followed a source before it yields a draft
_LONGEST = 32


def _matcher(ids: list[int]) -> Matcher:
    corpus = NgramCorpus(len(ids))
    corpus.add("text", [ids])
    return corpus.matcher()


class Drafter:
    """It follows the reply through some texts, and a corpus if there is one."""

    def __init__(
        self, texts: list[list[int]], corpus: NgramCorpus | None, vocabulary_size: int
    ) -> None:
        self._vocabulary_size = vocabulary_size
        self._sources = [_matcher(text) for text in texts if text]
        if corpus is not None:
            self._sources.append(corpus.matcher())

    def push(self, token_id: int) -> None:
        for source in self._sources:
            source.push(token_id)

    def draft(self, most: int) -> list[int]:
        """The longer a reply has followed a source, the further it is likely to go on doing so."""
        source = max(self._sources, key=lambda source: source.length)
        if source.length < MIN_MATCH:
            return []
        proposed = source.propose(min(most, source.length // 2, _LONGEST))
        # A corpus that was given as ids may be another tokenizer's.
        return list(takewhile(lambda token: token < self._vocabulary_size, proposed))
