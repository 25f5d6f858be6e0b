"""Splitting a document into sentences that fit the model, and assembling their translations."""

import bisect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, groupby, pairwise
from typing import Literal

import regex

from ct2stream.results import Flaw, FlawReason
from ct2stream.text.boundaries import CLUSTER
from ct2stream.text.sentences import sentence_ends
from ct2stream.translation.passage import Atom, Passage, joined, plan
from ct2stream.translation.prose import UNSPACED, Prose, ProseReader

Format = Literal["text", "markdown"]

# Where a sentence that is too long is best cut: after a clause, or else after a word.
_CUTS = [regex.compile(r"[,;:\u2013\u2014]\s+|[\u3001\uff0c\uff1b]"), regex.compile(r"\s+")]
_UNIT = regex.compile(rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{N}}]\p{{M}}*)+|{CLUSTER}")
_NEEDS_NO_SPACE = regex.compile(rf"[\s{UNSPACED}\u3001-\u303f\uff01-\uff65]")
_WIDE_STOP = regex.compile(r"[\u3001\u3002\uff01\uff0c\uff1b\uff1f]\p{Pe}*$")
_MARKUP = regex.compile(r"(<unk>)|[\\`*_\[\]<|~]")
_LINE_START = regex.compile(r"(?<=(?:\A\ufeff?|[\r\n])(?:[ \t>]|(?:[-+*]|\d{1,9}[.)])[ \t]){0,99})")
# A backslash after this match stops a line from becoming a list, heading, quotation or rule.
_BLOCK = regex.compile(r"\d{1,9}(?=[.)](?!\S))|(?=(?:#+|\+|-+|=+)(?!\S)|>)")
_LINE_ENDS = regex.compile(r"(?:[ \t]*+[\r\n])++")
_MOST_SKIPPED = 5000  # After this many characters with no prose, they are yielded by themselves.
_REACH = 2000  # A long sentence is cut within this many characters of its middle.
_MOST_CHARACTERS = 16  # This bound on a token's length lets a huge sentence be cut untokenized.


@dataclass(eq=False)
class Sentence:
    """`document[start:end]`, whose `parts` begin with any markup since the last sentence."""

    start: int
    end: int
    parts: list[str | Passage]
    reasons: list[FlawReason] = field(default_factory=list)
    awaited: int = 0  # the number of its passages that are not yet translated


class Document:
    """`special` has the ids of `<unk>` and special tokens. `limit` is a passage's most tokens."""

    def __init__(
        self,
        text: str,
        format: Format,
        encode: Callable[[str], list[int]],
        special: Collection[int],
        limit: int,
    ) -> None:
        self.text, self._format = text, format
        self._encode, self._special, self._limit = encode, frozenset(special), limit
        self._is_spelled = lru_cache(4096)(lambda word: self._special.isdisjoint(encode(word)))

    def sentences(self) -> Iterator[Sentence]:
        """Yield sentences lazily. Together, their parts cover the whole text."""
        if self._format == "markdown":
            from ct2stream.translation.markdown import blocks_of  # It is slow to import.
        else:
            from ct2stream.translation.plain import blocks_of

        done, reader = 0, ProseReader(self.text)
        for block in blocks_of(self.text):
            # A long stretch with no prose comes in pieces too, so that each step is short.
            if block.anchors or block.start - done > _MOST_SKIPPED:
                yield Sentence(done, block.start, [self.text[done : block.start] + block.anchors])
                done = block.start
            for prose in reader.prose_of(block):
                for sentence in self._sentences_of(prose):
                    sentence.parts.insert(0, self.text[done : sentence.start])
                    done = sentence.end
                    if done == prose.end and (ending := _LINE_ENDS.match(self.text, done)):
                        sentence.parts.append(ending[0])
                        done = ending.end()
                    yield sentence
        yield Sentence(done, len(self.text), [self.text[done:]])

    def _sentences_of(self, prose: Prose) -> Iterator[Sentence]:
        mask = prose.masked(self.text)
        for start, end in pairwise(chain([0], sentence_ends(mask), [len(mask)])):
            yield from self._fitting(prose, mask, prose.start + start, prose.start + end)

    def _fitting(self, prose: Prose, mask: str, start: int, end: int) -> Iterator[Sentence]:
        atoms = self._atoms(prose, start, end)
        size = sum(len(atom.text) if atom.kind == "text" else 1 for atom in atoms)
        if size <= _MOST_CHARACTERS * self._limit or size < 2:
            parts = plan([part for atom in atoms for part in self._spellable(atom)])
            sources = [part.source for part in parts if isinstance(part, Passage)]
            if size < 2 or all(len(self._encode(source)) <= self._limit for source in sources):
                is_unread = not sources and len(plan(atoms)) > 1
                yield Sentence(start, end, parts, ["unknown"] if is_unread else [])
                return
        middle = _cut(prose, mask, start, end)
        yield from self._fitting(prose, mask, start, middle)
        yield from self._fitting(prose, mask, middle, end)

    def _atoms(self, prose: Prose, start: int, end: int) -> list[Atom]:
        spans, atoms = prose.spans, []
        first = bisect.bisect_right(spans, start, key=lambda span: span.end)
        last = bisect.bisect_left(spans, end, key=lambda span: span.start)
        for span in spans[first:last]:
            atoms.append(Atom(self.text[start : span.start], "text"))
            atoms.append(Atom(self.text[max(start, span.start) : min(end, span.end)], span.kind))
            start = span.end
        return [atom for atom in [*atoms, Atom(self.text[start:end], "text")] if atom.text]

    def _spellable(self, atom: Atom) -> list[Atom]:
        """Mark as kept any word that the model would read as `<unk>` or as a special token."""
        if atom.kind != "text" or self._special.isdisjoint(self._encode(atom.text)):
            return [atom]
        atoms: list[Atom] = []
        for word in regex.findall(r"\s+|\S+", atom.text):
            units = [word] if self._is_spelled(word) else _UNIT.findall(word)
            if regex.search(r"<[^<]+>", word) or all(map(self._is_spelled, units)):
                units = [word]
            atoms += (Atom(unit, "text" if self._is_spelled(unit) else "word") for unit in units)
        return [
            Atom("".join(atom.text for atom in run), kind)
            for kind, run in groupby(atoms, lambda atom: atom.kind)
        ]

    def take(
        self, sentence: Sentence, passage: Passage, output: str, reasons: list[FlawReason]
    ) -> None:
        """Take a passage's translation. Its `parts` may then hold other passages to translate."""

        def escaped(found: regex.Match[str]) -> str:
            """Escape any Markdown sign that the model wrote and that the source did not have."""
            is_new = self._format == "markdown" and found[0] not in passage.prose
            return "\\" + found[0] if is_new else found[0]

        output = " ".join(filter(None, map(str.strip, output.splitlines())))
        if not output:
            passage.parts = [passage.original]
            sentence.reasons.append("empty")
        elif passage.take(output, lambda text: _MARKUP.sub(escaped, text)):
            sentence.reasons += reasons

    def finish(self, sentence: Sentence) -> tuple[str, list[Flaw]]:
        """Return the sentence's translation and its flaws."""
        text, source = joined(sentence.parts), self.text[sentence.start : sentence.end]
        if self._format == "markdown" and _LINE_START.match(self.text, sentence.start):
            # "2nd floor" is "2. Stock" in German, which Markdown would read as a list item.
            block = _BLOCK.match(text, len(joined(sentence.parts[:1])))
            if block and not _BLOCK.match(source):
                text = f"{text[: block.end()]}\\{text[block.end() :]}"
        following = self.text[sentence.end : sentence.end + 1]
        # Chinese and Japanese put no space between sentences, and other languages need one.
        if _WIDE_STOP.search(source) and following.strip() and not _NEEDS_NO_SPACE.match(text[-1]):
            text += " "
        flaws = [
            Flaw(why, sentence.start, source.rstrip()) for why in dict.fromkeys(sentence.reasons)
        ]
        return text, flaws


def _cut(prose: Prose, mask: str, start: int, end: int) -> int:
    """Find a place to cut a sentence that is near its middle, and not within a span."""
    middle, reach = (start + end) // 2, min((end - start) // 3, _REACH)
    low, high = middle - reach - prose.start, middle + reach - prose.start
    for pattern in _CUTS:
        places = (prose.start + found.end() for found in pattern.finditer(mask, low, high))
        if (best := min(places, key=lambda place: abs(place - middle), default=0)) > start:
            return best
    place = bisect.bisect_left(prose.spans, middle, key=lambda span: span.start)
    if place and (span := prose.spans[place - 1]).end > middle:
        return span.start if span.start > start else span.end
    return middle
