"""No text makes the work of splitting it grow faster than its length.

Neither `re` nor `regex` counts its steps, so this compares a thread's processor time on two
lengths. No amount of time is too much in itself, and a slow or busy machine changes neither ratio.
"""

import collections
import functools
import importlib
import random
import re
import time

import pytest
import regex

from ct2stream import split_sentences
from ct2stream.text.boundaries import RULES
from ct2stream.translation.document import Document
from tests.helpers import ROOT

# One of each class that a pattern may tell apart: every sign of ASCII, and other scripts' kinds.
CHARACTERS = [
    *"aA1 \t\n\r\0\x1b!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *"é好ก。，）…«»•²\xa0\u0301\u200d\u2028\uff0e\U0001f1e9\U0001f31e",
]
FACTOR = 8  # by which the text grows. Linear work grows as much, and quadratic work 64 times.
METHODS = "match|fullmatch|search|finditer|findall|sub|split"


def texts(seed, count, openers=()):
    """The start, the unit that is repeated, and the end of each."""
    draw, bits = random.Random(seed), [*CHARACTERS, *openers]
    yield from (("", unit, end) for unit in bits for end in ("", "a"))
    for _ in range(count):
        # What the pattern itself names is most likely to keep it going.
        pool = draw.choice([bits, [*openers, *"a .\n"]])
        yield tuple(
            "".join(draw.choices(pool, k=draw.randint(*n))) for n in [(0, 2), (1, 3), (0, 1)]
        )


def grows_too_fast(split, start, unit, end, size):
    def cost(size):
        text, begun = start + unit * (size // len(unit)) + end, time.thread_time()
        split(text)
        return time.thread_time() - begun + 1e-5  # which is about what the clock can tell

    # Noise does not last through three tries, nor at two sizes.
    pairs = [(size, size * FACTOR)] * 3 + [(size * 2, size * 2 * FACTOR)] * 2
    return all(cost(long) > 3 * FACTOR * cost(short) for short, long in pairs)


def patterns():
    """Each that a module keeps, with each way in which that module uses it."""
    for path in sorted((ROOT / "ct2stream").rglob("*.py")):
        source, parts = path.read_text("utf-8"), path.relative_to(ROOT).with_suffix("").parts
        if "convert" in parts:  # whose patterns are for the names in a model's files
            continue
        for name in re.findall(r"(?m)^(\w+) = .*\bre(?:gex)?\.compile\(", source):
            for method in set(re.findall(rf"\b{name}\.({METHODS})\b", source)) or ["search"]:
                yield ".".join(parts), name, method if "match" in method else "finditer"


def named_in(pattern):
    source = re.sub(r"(?m) # .*|\\[a-zA-Z](\{\w+\})?|\(\?P?<?[\w:=!]+>?", " ", pattern.pattern)
    words = re.findall(r"[a-z]{2,9}|(?:\\\W|[-<>!%:=/#&@,'\"`~])+|[^\s\w]", source)
    return sorted({word.replace("\\", "") or word for word in words})


@pytest.mark.parametrize(("module", "name", "method"), sorted(set(patterns())))
def test_a_pattern_is_linear(module, name, method):
    value = getattr(importlib.import_module(module), name)
    for pattern in value if isinstance(value, list) else [value]:
        pattern = pattern[-1] if isinstance(pattern, tuple) else pattern
        if isinstance(pattern.pattern, bytes):  # the same pattern, over characters
            pattern = re.compile(pattern.pattern.decode("latin-1"), pattern.flags)

        def split(text, use=getattr(pattern, method)):  # noqa: B008
            return collections.deque(use(text), 0) if method == "finditer" else use(text)

        cases = texts(name, 150, named_in(pattern))
        assert next((one for one in cases if grows_too_fast(split, *one, 250)), None) is None


def read(format, text):
    collections.deque(Document(text, format, str.split, (), 170).sentences(), 0)


@pytest.mark.parametrize(
    "split",
    [split_sentences, RULES["word"], *(functools.partial(read, f) for f in ("text", "markdown"))],
    ids=["sentences", "words", "text", "markdown"],
)
def test_a_splitter_is_linear(split):
    cases = texts(0, 40, ["*a ", "[a](", "{{<", "{%highlight", "<a ", "$$", "- ", ". ", "1) "])
    assert next((one for one in cases if grows_too_fast(split, *one, 250)), None) is None


@pytest.mark.parametrize("module", [re, regex])
def test_a_quadratic_pattern_is_noticed(module):
    assert grows_too_fast(module.compile(r"[.!]+[a-z]").search, "", ".", "", 250)
