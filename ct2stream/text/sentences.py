"""Where sentences end, in text of any language, looking ahead no further than the next word.

A full stop ends no sentence while its next word is incomplete. It is checked again with more text.

    Rule                                                 Not cut             Cut at /
    Unicode's terminators; other scripts need no space   3.50, example.com   यह घर है।/वह
    A small letter continues, if there are any capitals  at Wow! on Friday   ok. /see you
    Titles never end one; abbreviations before a capital Dr. Who, p. 12      and co. /They
    An initial ends one only before a common first word  E. Smith            vitamin C. /It
    Ordinals                                             am 3. Mai           I am 30. /John
    Closing quotes and brackets stay with their sentence "Go." she said      « Bien. » /Puis
    List markers stay with their item                    a. Wash             1) Wash /2) Dry
    Ellipses, also spaced                                Well . . . maybe    Well... /It
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import regex

# A quick test, since `re` is much faster than `regex`. Unicode's other stops are above U+0500.
_POSSIBLE_END = re.compile(r"[\n.!?)\u0500-\U0001ffff]")
_SPACE = r"[^\S\n]"
_CLOSER = r"""[\p{Pe}\p{Pf}"'*_]"""
# Stops that no number, name or address contains, so that no space need follow them.
_WIDE_STOP = r"[^\P{Sentence_Terminal}.!?\u2024\ufe52\uff0e\u0965]"
_END = regex.compile(
    r"[\n\u2028\u2029]"
    # If a run of stops ends nothing, the search goes on after it, and not from each stop in it.
    r"|(?P<marks>[\p{Sentence_Terminal}\u2026]++(?: \.(?!\w))*+)(*SKIP)"
    # German closes a quotation with English's opening mark, and French puts a space before its own.
    rf"(?:(?P<closers>(?:{_CLOSER}|\p{{Pi}}|{_SPACE}[\u00bb\u203a](?!\w))*+){_SPACE}++(?=\S)"
    rf"|(?<={_WIDE_STOP}[!?]*|\D[\uff0e\u0965](?!\d)){_CLOSER}*+(?=\p{{Pi}}*+\S))"
)
_BLANK = re.compile(r"\s*")
_CLUSTER = regex.compile(r"\X")
_LAST_WORD = regex.compile(r"(?r)[\w.\u00b0]*")

_LOOK_BACK = 400  # characters, to bound the time that is spent on each stop
_BULLETS = "\u2022\u2023\u2043\u25e6"
_RUN_IN_SIGNS = f"\n.){_BULLETS}"
_LIST_MARKER = regex.compile(
    rf"[\s#*>(\-{_BULLETS}]*(?:\d+|[a-zA-Z]|[ivx]{{2,4}}|[IVX]{{2,4}})|.*:\s+[1a]"
)
_LETTERED_ITEM = regex.compile(r"(?:[a-z]|[ivx]{2,4})\.?[.)]\s")
# A list on one line. "2." is left out, since a sentence may as well end with it.
_RUN_IN_LIST = regex.compile(
    rf"\s*(?:(?P<bullet>[{_BULLETS}]).+?\s(?=(?P=bullet))"
    r"|\d+(?P<style>\.?\))\s[^(\n]+?\s(?=\d+(?P=style)\s))"
)

# These come before a name or an example, so they end no sentence.
_LEADING = frozenset(
    "mr mrs mx dr drs prof fr st mt vs cf viz e.g i.e z.b d.h u.a bzw vgl sog inkl ggf evtl "
    "mme mmes mlle p.ex sr sra srta dra dña avda p.ej dott avv dhr mevr bijv "
    "ул проф т.е т.к डॉ "
    # These are case-sensitive, since in the other case they are words or units.
    "v Ms Messrs Rev Gen Col Capt Cmdr Lt Maj Sgt Adm Gov Sen Rep Hon Pres Supt Hr Hrn Mgr Ste "
    "Sig Ing".split()
)
# These end a sentence only if a capital follows. So does any word with no vowel, such as "pp".
_TRAILING = frozenset(
    "etc inc co corp al fig figs eq vol no nos art sec chap approx ca dept est ave apt ext tel ref "
    "jan feb mar apr jun jul aug sep sept oct nov dec n\u00b0 usw abs abb kap env pág núm".split()
)
_NO_VOWEL = regex.compile(r"[b-df-hj-np-tv-xzB-DF-HJ-NP-TV-XZ][b-df-hj-np-tv-xz]+")
_DOTTED = regex.compile(r"(?:\p{L}{1,2}\.)+\p{L}")
_SPACED_PART = regex.compile(r"(?<=\b(\p{L})\. )")
_INITIAL = regex.compile(r"\p{L}(?:\.|$)")
# Words that start a sentence and are nobody's surname.
_OPENER = regex.compile(
    r"""[\p{Pi}\p{Ps}"'*_]*\L<words>(?=[^\w.\-])""",
    words="A About After All Also Although An And Another Any Are As At Because Before Both But By "
    "Can Could Did Do Does During Each Even Every Finally First For From Had Has Have He Her Here "
    "His How However I If In Instead Is It Its Just Let Many Meanwhile Most My Next No Not Now Of "
    "On Once One Only Or Other Otherwise Our Please She Should Since So Some Still Such That The "
    "Their Then There Therefore These They This Those Thus To Today Unlike Was We Were What When "
    "Where Which While Who Why With Would Yes Yet You Your "
    "Aber Dann Das Der Die Ein Eine Er Es Ich Sie Und Wir "
    "Ce Cela Cette Elle Elles Il Ils Je Les Mais Nous Puis Une Vous "
    "Ella Esta Este Esto Las Los Pero Una".split(),
)
_GERMAN_MONTHS = frozenset(
    "Januar Jänner Februar März April Mai Juni Juli August September Oktober November Dezember "
    "Jan Feb Okt Nov Dez Jahrhundert Jahrhunderts Jh".split()
)
_AFTER_GERMAN_ARTICLE = regex.compile(
    r"(?i)(?<=\b(?:(?<!\bI )am|im|vom|zum|zur|beim|ins|d(?:er|ie|as|e[mns])"
    r"|(?:[ms]?ein|ihr)e[mnrs]?) )"
)
_NEXT_WORD = regex.compile(r"\p{L}*+(?=.)", regex.DOTALL)
_LOWER_CASE_WORD = regex.compile(r"\p{Ll}++(?!\p{Lu})")
_LOWER_CASE_TEXT = regex.compile(r"\P{Lu}*")


def _is_ordinal(text: str, number: int, following: int) -> bool:
    """Whether a number is a German ordinal. In other languages, lower case follows ordinals."""
    word = _NEXT_WORD.match(text, following)
    if word is None or word[0] in _GERMAN_MONTHS:
        return True
    return bool(_AFTER_GERMAN_ARTICLE.match(text, number)) and not _OPENER.match(text, following)


def _full_stop_ends(text: str, start: int, stop: int, following: int) -> bool | None:
    """Whether a full stop ends a sentence, or None if the word before it is an ordinary one."""
    word = (_LAST_WORD.match(text, start, stop) or [""])[0]
    begins, capital = stop - len(word), text[following].isupper()
    if len(word) == 1 and (spaced := _SPACED_PART.match(text, begins)):
        word = f"{spaced[1]}.{word}"
    if word in _LEADING or word.lower() in _LEADING:
        return False
    if word.isdigit():
        if text[following].islower():
            return bool(_LETTERED_ITEM.match(text, following))
        return not (capital and len(word) < 4 and _is_ordinal(text, begins, following))
    if (len(word) == 1 and word.lower() != word.upper()) or _DOTTED.fullmatch(word):
        if text[begins - 1 : begins] in ("'", "\u2019"):  # as in "don't"
            return None
        if word[-1].isupper() or not word.isascii():
            return bool(_OPENER.match(text, following))
        return capital and not _INITIAL.match(text, following)
    if word.lower() in _TRAILING or _NO_VOWEL.fullmatch(word):
        return not (text[following].islower() or text[following].isdigit())
    return None


def _ends_sentence(text: str, start: int, end: regex.Match[str]) -> bool:
    if end[0] == "\n":
        return True
    stop, following = end.span()
    if following < len(text) and _CLUSTER.fullmatch(text[following - 1 : following + 1]):
        return False
    marks, closers = end["marks"], end["closers"]
    if closers is None or not (marks.isascii() or "\u2026" in marks):
        return True
    if marks == ".":
        if _LIST_MARKER.fullmatch(text, start, stop):
            return False
        if not closers and (ends := _full_stop_ends(text, start, stop, following)) is not None:
            return ends
    elif "\u2026" in marks or marks.count(".") > 1:
        # "[...]" marks a gap in a quotation, and "I" has its capital anywhere.
        if text[stop - 1 : stop] in ("[", "(") or text[following].islower():
            return False
        word = _NEXT_WORD.match(text, following)
        return text[following] != "I" or marks.count(".") > 3 or (word or ["I"])[0] != "I"
    if not _LOWER_CASE_WORD.match(text, following) or _LETTERED_ITEM.match(text, following):
        return True
    # A small letter goes on with the sentence, unless the writer uses no capitals at all.
    return not closers and bool(_LOWER_CASE_TEXT.fullmatch(text, start, stop))


def sentence_cut(text: str) -> int:
    """The end of the last whole sentence or line. A blank line waits for the text after it."""
    first = _POSSIBLE_END.search(text)
    if first is None:
        return 0
    item = _RUN_IN_LIST.match(text) if first[0] in _RUN_IN_SIGNS else None
    cut = item.end() if item else 0
    for end in _END.finditer(text, cut or first.start()):
        if _ends_sentence(text, cut, end):
            cut = end.end()
    return 0 if cut and text[:cut].isspace() else cut


def sentence_ends(text: str) -> Iterator[int]:
    """Where each sentence or line of a whole text ends, except the last."""
    cut = 0

    def items() -> Iterator[int]:
        nonlocal cut
        while item := _RUN_IN_LIST.match(text, cut, cut + _LOOK_BACK):
            yield (cut := item.end())

    for end in _END.finditer(text):
        yield from items()
        if end.start() < cut or end.end() == len(text):
            continue
        is_end = _ends_sentence(text, max(cut, end.start() - _LOOK_BACK), end)
        if is_end and not _BLANK.fullmatch(text, max(cut, end.start() - _LOOK_BACK), end.end()):
            yield (cut := end.end())
    yield from items()


def split_sentences(text: str) -> list[str]:
    """The sentences and lines of a text, which join back to it exactly."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    return [
        text[start:end] for start, end in pairwise([0, *sentence_ends(text), len(text)]) if text
    ]
