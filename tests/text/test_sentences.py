"""Where boundary="sentence" cuts, however the text is split into tokens."""

import importlib.metadata
import itertools
import json
import random
import runpy
from pathlib import Path

import pytest
import regex
import tokenizers

from ct2stream import TextDecoder

CASES = json.loads((Path(__file__).parent / "sentence_cases.json").read_text("utf-8"))
MORE = [
    ["Das war im 2. Weltkrieg.", "Er war 30.", "Anna nicht."],
    ["I am 30.", "John is 20."],
    ["Han kom den 3. maj.", "Det regnede."],
    ["Er rief: »Halt!«", "Sie ging.", "»Gut.«"],
    ["« Quoi ? » dit-il.", "Rien !"],
    ["Это т. е. Москва.", "Да."],
    ["Ask J. A. Smith or Prof. Lee.", "They know."],
    ["Solve for x.", "Substitute it."],
    ["We met at 5 p.m.", "John was late."],
    ["I don't.", "Nobody does."],
    ["It took 5 ms.", "Caching helped."],
    ["See fig. 3, pp. 4-5 and No. 7.", "No.", "Later."],
    ["Steps: 1. Wash it.", "2. Dry it.", "**3.** Fold it."],
    ["ii. Wash it.", "iii. Dry it."],
    ["It is new.", "iPhones sell.", ".NET does too."],
    ["lol ok.", "see you soon!", "bye"],
    ["Wait… what?", "Well...", "It works."],
    ["هل أنت بخير؟", "نعم."],
    ["ሰላም ነው።", "አዎ።"],
]
UNSPACED = [
    ["यह घर है।", "वह पेड़ है।"],
    ["他说：“好。”", "“走吧？!”", "3个人走了。"],
    ["値は３．５です．", "次です．"],
    ["ሰላም ነው።", "አዎ።"],
]


@pytest.fixture(params=["letters", "tokens"])
def cut(request, source):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))

    def pieces(text):
        parts = text if request.param == "letters" else [text]
        ids = [i for part in parts for i in tokenizer.encode(part).ids]
        decoder = TextDecoder(tokenizer, boundary="sentence")
        return list(filter(None, [*map(decoder.push, ids), decoder.flush()]))

    return pieces


def test_cases(cut):
    for sentences in CASES + MORE:
        assert [piece.strip() for piece in cut(" ".join(sentences))] == sentences
    for sentences in UNSPACED:
        assert cut("".join(sentences)) == sentences


def test_pysbds_golden_rules(cut):
    try:
        package = importlib.metadata.distribution("pysbd")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("pysbd is not installed")
    path = package.locate_file("benchmarks/english_golden_rules.py")
    rules = runpy.run_path(str(path))["GOLDEN_EN_RULES"]
    passed = [[piece.strip() for piece in cut(text)] == sentences for text, sentences in rules]
    assert len(passed) == 48
    assert sum(passed) >= 44


def test_every_terminator_in_unicode_ends_a_sentence(cut):
    stops = regex.findall(r"\p{Sentence_Terminal}", "".join(map(chr, range(0xE000, 0x20000))))
    stops += regex.findall(r"\p{Sentence_Terminal}", "".join(map(chr, range(0xD800))))
    assert [stop for stop in stops if cut(f"One{stop} Two") != [f"One{stop} ", "Two"]] == []


def test_a_blank_line_is_no_piece_except_at_the_end(cut):
    draw = random.Random(1)
    for _ in range(200):
        text = "".join(
            draw.choices(["\n", "\n", "\r\n", " ", "Go.", "1. ", "好。", "\u2029"], k=12)
        )
        pieces = cut(text)
        assert "".join(pieces) == text
        assert not any(piece.isspace() for piece in pieces[:-1])


def test_a_sentence_waits_for_one_more_word_at_most(source):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    for sentences in CASES + MORE:
        text, decoder = " ".join(sentences), TextDecoder(tokenizer, boundary="sentence")
        shown = ["".join(map(decoder.push, tokenizer.encode(letter).ids)) for letter in text]
        for read, end in enumerate(itertools.accumulate(map(len, shown)), 1):
            assert not shown[read - 1] or len(text[end:read].split()) <= 1


def test_a_line_is_not_held(source):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    decoder = TextDecoder(tokenizer, boundary="sentence")
    assert "".join(map(decoder.push, tokenizer.encode("A title\n").ids)) == "A title\n"
