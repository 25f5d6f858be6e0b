"""The text of one request, with placeholders for the parts that must stay unchanged."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Literal, NamedTuple

import regex

from ct2stream.translation.prose import Kind

_LETTER, _ALPHANUMERIC = regex.compile(r"\p{L}"), regex.compile(r"[\p{L}\p{N}]")
_LEAD = regex.compile(r"[\s,;:.!?)\]]*")
# Models copy a name like Z1 more reliably than one in brackets, which many cannot spell.
_PLACEHOLDERS = [(letter, regex.compile(rf"{letter}(\d+)")) for letter in "ZXQJ"]


class Atom(NamedTuple):
    text: str
    kind: Kind | Literal["text"]

    @property
    def is_kept(self) -> bool:
        return self.kind not in ("text", "gap")


def written(atoms: Iterable[Atom]) -> str:
    return "".join(atom.text for atom in atoms)


def _is_outside(atom: Atom) -> bool:
    """Whether the model need not see this atom if it is at either end of a sentence."""
    if atom.kind == "text":
        return not atom.text.strip()
    return atom.kind != "word" or not _ALPHANUMERIC.search(atom.text)


def plan(atoms: list[Atom]) -> list["str | Passage"]:
    """Split atoms into the passage to translate, if there is one, and the kept text around it."""
    if not any(atom.kind == "text" and _LETTER.search(atom.text) for atom in atoms):
        return [written(atoms)]
    inside = [index for index, atom in enumerate(atoms) if not _is_outside(atom)]
    first = next(i for i in inside if atoms[i].kind != "text" or not _LEAD.fullmatch(atoms[i].text))
    last = inside[-1] + 1
    before, within, after = written(atoms[:first]), atoms[first:last], written(atoms[last:])
    text, kind = within[0]
    if kind == "text" and (lead := (_LEAD.match(text) or [""])[0]):
        rest = [Atom(text[len(lead) :], kind), *atoms[first + 1 :]]
        return [before + lead, *plan(rest)]
    text, kind = within[-1]
    if kind == "text":
        within[-1], after = Atom(text.rstrip(), kind), text[len(text.rstrip()) :] + after
    return [before, Passage(within), after]


def _worth(text: str) -> int:
    """Return 2 for text with a word in it, 1 for punctuation only, and 0 for blank text."""
    return bool(text.strip()) + bool(_ALPHANUMERIC.search(text))


class Passage:
    """Once it is translated, `parts` take its place."""

    def __init__(self, atoms: list[Atom]) -> None:
        self.parts: list[str | Passage] = []
        self._runs = [list(run) for _, run in groupby(atoms, lambda atom: atom.is_kept)]
        self._kept = [index for index, run in enumerate(self._runs) if run[0].is_kept]
        self._texts = [
            "" if run[0].is_kept else "".join(" " if k == "gap" else text for text, k in run)
            for run in self._runs
        ]
        self.prose = " ".join(self._texts)
        unused = (pair for pair in _PLACEHOLDERS if not pair[1].search(self.prose))
        self._letter, self._placeholder = next(unused, _PLACEHOLDERS[0])

    @property
    def original(self) -> str:
        return "".join(map(written, self._runs))

    @property
    def source(self) -> str:
        """What the model is to translate."""
        texts = list(self._texts)
        for number, index in enumerate(self._kept, 1):
            before, after = self._neighbours(index)
            texts[index] = f"{' ' * before.isalnum()}{self._letter}{number}{' ' * after.isalnum()}"
        return "".join(texts)

    def _neighbours(self, index: int) -> tuple[str, str]:
        before, after = self._texts[index - 1 : index], self._texts[index + 1 : index + 2]
        return "".join(before)[-1:], "".join(after)[:1]

    def take(self, output: str, escape: Callable[[str], str]) -> bool:
        """Set `parts`. If a placeholder was lost, they are smaller passages, and this is False."""
        if not self._kept:
            self.parts = [escape(output)]
            return True
        pieces = self._placeholder.split(output)
        texts, numbers = list(map(escape, pieces[::2])), pieces[1::2]
        indexes = {str(number): index for number, index in enumerate(self._kept, 1)}
        counts = Counter(numbers)
        lost = {index for number, index in indexes.items() if counts[number] != 1}
        if counts.keys() - indexes.keys():
            lost = lost or set(self._kept)
        order = [indexes[number] for number in numbers if number in indexes]
        if lost := lost or self._misplaced(order, texts):
            self.parts = self._around(lost)
            return False
        for place, index in enumerate(order):
            run, (before, after) = self._runs[index], self._neighbours(index)
            left, right = texts[place].rstrip(), texts[place + 1].lstrip()
            if run[-1].kind == "open" and after != "-" and texts[place + 1][1:2].isalpha():
                right = right.removeprefix("-")  # In German, "Z1 house" becomes "Z1-Haus".
            # Remove the spaces around a placeholder where the source had none.
            closes, opens = run[0].kind == "close", run[-1].kind == "open"
            if left and before.strip() and (closes or before.isalnum() == left[-1].isalnum()):
                texts[place] = left
            if right and after.strip() and (opens or after.isalnum() == right[0].isalnum()):
                texts[place + 1] = right
        kept = [written(self._runs[index]) for index in order]
        self.parts = [text + one for text, one in zip(texts, [*kept, ""], strict=True)]
        return True

    def _misplaced(self, order: list[int], texts: list[str]) -> set[int]:
        """Return all the markup's runs if any was reordered or no longer encloses its text."""
        markup = [i for i in order if any(atom.kind != "word" for atom in self._runs[i])]
        # An opener holds the text of the run after it, and a closer that of the run before it.
        held = [(i + 1, n + 1) for n, i in enumerate(order) if self._runs[i][-1].kind == "open"]
        held += [(i - 1, n) for n, i in enumerate(order) if self._runs[i][0].kind == "close"]
        empty = any(_worth(texts[place]) < _worth(self._texts[run]) for run, place in held)
        return set(markup) if empty or markup != sorted(markup) else set()

    def _around(self, lost: set[int]) -> list["str | Passage"]:
        parts: list[str | Passage] = []
        for is_lost, runs in groupby(enumerate(self._runs), lambda run: run[0] in lost):
            atoms = [atom for _, run in runs for atom in run]
            parts += [written(atoms)] if is_lost else plan(atoms)
        return parts


def joined(parts: Iterable[str | Passage]) -> str:
    return "".join(part if isinstance(part, str) else joined(part.parts) for part in parts)
