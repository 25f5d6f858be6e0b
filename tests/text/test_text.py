"""TextDecoder: exact text, boundaries and stops."""

import functools
import itertools
import json
import random
import re
import shutil
from importlib import resources
from pathlib import Path

import pytest
import regex
import sentencepiece
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ct2stream import TextDecoder
from tests.helpers import GPT2, SMOL, T5

BOUNDARIES = ["word", "sentence", "token"]
CASES = json.loads((Path(__file__).parent / "text_cases.json").read_text())
MISTRAL = resources.files("mistral_common") / "data" / "tokenizer.model.v1"
WORDS = (
    "the quick fox isn't 3.50 Dr. Who? naïve cafe\u0301 Straße привет. Ελλάδα! مرحبا שלום नमस्ते "
    "今天天气很好。 こんにちは、世界 น้ำดื่มที่นี่ 한국어 👩‍👩‍👧 🇯🇵🇫🇷 👍🏽 1\ufe0f\u20e3 \ufffd"
).split()


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    @functools.cache
    def load(name):
        if name == "bare":
            return sentencepiece.SentencePieceProcessor(str(MISTRAL))
        if name == "mistral":
            folder = tmp_path_factory.mktemp("mistral")
            shutil.copy(MISTRAL, folder / "tokenizer.model")
            return transformers.LlamaTokenizer.from_pretrained(folder)
        hub = {"gpt2": GPT2, "smollm2": SMOL, "t5": T5}
        return transformers.AutoTokenizer.from_pretrained(hub[name])

    return load


def pieces(tokenizer, ids, **options):
    decoder = TextDecoder(tokenizer, **options)
    return list(filter(None, [*map(decoder.push, ids), decoder.flush()]))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def mixed_text(draw):
    return "".join(draw.choice(WORDS) + draw.choice([" ", " ", " ", "  ", "\n"]) for _ in range(25))


def reference(name, tokenizer, ids):
    """The promise, written out the slow way."""
    hidden = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    hidden.discard(tokenizer.unk_token_id if tokenizer.unk_token == "<unk>" else None)
    tokens = tokenizer.convert_ids_to_tokens([i for i in ids if i not in hidden])
    if name in ("gpt2", "smollm2"):
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        return bytes(byte_of[c] for c in "".join(tokens)).decode(errors="replace")
    data = b"".join(
        bytes.fromhex(t[3:5]) if re.fullmatch("<0x..>", t) else t.replace("▁", " ").encode()
        for t in tokens
    )
    return data.removeprefix(b" ").decode(errors="replace")


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_cases(named, case, boundary):
    tokenizer = named(case["tokenizer"])
    kinds = [tokenizer, getattr(tokenizer, "backend_tokenizer", tokenizer)]  # 4.x has slow ones
    kinds += [named("bare")] if case["tokenizer"] == "mistral" else []
    options = {"prompt_ids": case["prompt_ids"], "stop": case.get("stop", ()), "boundary": boundary}
    for kind in kinds:
        assert "".join(pieces(kind, case["ids"], **options)) == case["text"]


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("name", ["gpt2", "smollm2", "mistral", "t5"])
def test_random_ids_join_to_the_reference(named, name, boundary):
    tokenizer, draw = named(name), random.Random(1)
    size = len(tokenizer)
    for _ in range(150):
        # The low ids hold the single bytes.
        ids = [draw.randrange(draw.choice([300, size])) for _ in range(draw.randrange(60))]
        assert "".join(pieces(tokenizer, ids, boundary=boundary)) == reference(name, tokenizer, ids)


@pytest.mark.parametrize("boundary", ["word", "sentence"])
@pytest.mark.parametrize("name", ["gpt2", "smollm2", "mistral"])
def test_no_piece_splits_a_word_or_a_cluster(named, name, boundary):
    tokenizer, draw = named(name), random.Random(2)
    unspaced = regex.compile(r"[\s\p{Han}\p{Hiragana}\p{Thai}。、]")
    for _ in range(60):
        text = mixed_text(draw)
        got = pieces(tokenizer, encode(tokenizer, text), boundary=boundary)
        assert "".join(got) == text
        edges = set(itertools.accumulate(map(len, regex.findall(r"\X", text))))
        for cut in itertools.accumulate(map(len, got[:-1])):
            assert cut in edges
            assert unspaced.search(text[cut - 1 : cut + 1])


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_no_part_of_a_stop_is_shown(named, name, boundary):
    tokenizer, draw = named(name), random.Random(3)
    for _ in range(300):
        text = "x" + "".join(draw.choices("ab 很😀\n", k=30))
        stops = ["".join(draw.choices("ab 很😀\n", k=draw.randint(1, 4))) for _ in range(3)]
        ends = [(text.find(s) + len(s), -len(s), s) for s in stops if s in text]
        first = min(ends)[2] if ends else None
        decoder = TextDecoder(tokenizer, stop=stops, boundary=boundary)
        shown = "".join(map(decoder.push, encode(tokenizer, text))) + decoder.flush()
        assert shown == (text[: text.find(first)] if first else text)
        assert (decoder.stopped, decoder.stop_string) == (bool(first), first)


def test_only_a_true_prefix_of_a_stop_is_held(named):
    decoder = TextDecoder(named("gpt2"), stop="abc", boundary="token")
    shown = [decoder.push(encode(named("gpt2"), letter)[0]) for letter in "xabax"]
    assert shown == ["x", "", "", "ab", "ax"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs 3.50 now. ", "Dr. Who paid! ", "Did he? ", "Yes"],
        ['She said "Go." ', "He went.\n", "1. First item\n", "See e.g. this one."],
        ["今天很好。", "明天呢？", "好"],
    ],
)
def test_sentences(named, sentences):
    ids = encode(named("gpt2"), "".join(sentences))
    assert pieces(named("gpt2"), ids, boundary="sentence") == sentences


def test_unspaced_scripts_are_not_held_for_a_space(named):
    assert pieces(named("gpt2"), encode(named("gpt2"), "今天很好")) == list("今天很好")


@pytest.mark.parametrize(("boundary", "cap"), [("word", 64), ("sentence", 400)])
@pytest.mark.parametrize("unit", ["x", "e\u0301", "\u0301"])
def test_the_cap_wins(named, boundary, cap, unit):
    tokenizer = named("gpt2")
    held, free = TextDecoder(tokenizer, boundary=boundary), TextDecoder(tokenizer, boundary="token")
    behind = 0
    for token in encode(tokenizer, unit * 1000):
        piece = held.push(token)
        behind += len(free.push(token)) - len(piece)
        assert behind <= cap
        assert not piece or piece[0] == unit[0]


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bare", "t5"])
def test_an_id_outside_the_vocabulary_is_empty(named, name):
    assert pieces(named(name), [10**6, -1, 2**40]) == []


def test_special_tokens_can_be_shown(named):
    shown = pieces(named("smollm2"), [2231, 1, 33], skip_special_tokens=False)
    assert "".join(shown) == "ok<|im_start|>1"


def test_only_the_end_of_a_prompt_is_read(named):
    assert "".join(pieces(named("mistral"), [727], prompt_ids=range(10**15))) == " time"


@pytest.mark.parametrize("kind", ["wordpiece", "suffix"])
def test_any_other_decoder(kind):
    if kind == "wordpiece":
        tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False)
    else:
        tokenizer = tokenizers.CharBPETokenizer()
    tokenizer.train_from_iterator([" ".join(WORDS)] * 2, 200, show_progress=False)
    draw = random.Random(4)
    for _ in range(30):
        ids = tokenizer.encode(mixed_text(draw).replace("\ufffd", "")).ids
        assert "".join(pieces(tokenizer._tokenizer, ids)) == tokenizer.decode(ids)


def test_bad_arguments(named):
    with pytest.raises(TypeError, match="SentencePieceProcessor, not str"):
        TextDecoder("gpt2")
    with pytest.raises(ValueError, match="boundary must be"):
        TextDecoder(named("gpt2"), boundary="line")
    with pytest.raises(ValueError, match="at most 64"):
        TextDecoder(named("gpt2"), stop=[str(i) for i in range(65)])
