"""N-gram corpora, and drafts that change no bit of a reply."""

import random

import pytest

from ct2stream import NgramCorpus
from ct2stream.text.prompts import Prompts
from tests.helpers import ids, wait_for
from tests.native import needs_accelerator

PROMPT = ids(20)


def after(corpus, tokens):
    matcher = corpus.matcher()
    for token in tokens:
        matcher.push(token)
    return matcher


def test_the_longest_suffix_is_found():
    draw = random.Random(0)
    for _ in range(100):
        documents = ["".join(draw.choices("012", k=draw.randrange(40))) for _ in range(3)]
        corpus, seen = NgramCorpus(), ""
        corpus.add("one", [list(map(int, text)) for text in documents[:2]])
        corpus.add("two", [list(map(int, documents[2]))])
        matcher = corpus.matcher()
        for token in draw.choices("0120123", k=40):
            matcher.push(int(token))
            seen += token
            suffixes = (seen[start:] for start in range(len(seen) + 1))
            longest = next(s for s in suffixes if any(s in text for text in documents))
            assert matcher.length == len(longest)
            if proposal := "".join(map(str, matcher.propose(5))):
                assert any(seen[-1] + proposal in text for text in documents)


def test_a_proposal_follows_the_longest_match_to_the_end_of_its_document():
    corpus = NgramCorpus()
    corpus.add("a", [[2, 3, 9], [1, 2, 3, 4, 5], [6]])
    assert after(corpus, [7, 1, 2, 3]).propose(9) == [4, 5]
    assert after(corpus, [1, 2]).propose(1) == [3]
    assert after(corpus, [7]).propose(9) == []


@pytest.mark.parametrize("documents", [[[1] * 7], [[1], [-1]], [[1], "text"], [[1.5]]])
def test_a_failed_add_changes_nothing(documents):
    corpus = NgramCorpus(10)
    corpus.add("a", [[1, 2, 3, 4]])
    corpus.add("b", [[5, 6, 7]])
    with pytest.raises((ValueError, TypeError)):
        corpus.add("b", documents)
    assert corpus.sizes() == {"a": 4, "b": 3} and after(corpus, [5]).propose(9) == [6, 7]
    corpus.remove("a")
    assert corpus.add("b", [[1] * 10]) == 10
    with pytest.raises(KeyError, match="No corpus"):
        corpus.remove("a")


def test_learning_is_off_by_default_and_bounded():
    off, on = NgramCorpus(), NgramCorpus(learn_tokens=100)
    for start in range(0, 1000, 10):
        off.learn(range(start, start + 10))
        on.learn(range(start, start + 10))
    assert after(off, [990]).propose(2) == []
    known = [start for start in range(0, 1000, 10) if after(on, [start]).propose(1)]
    assert 990 in known and len(known) <= 10


@pytest.fixture
def drafting(load, monkeypatch):
    """A model whose texts are lists of ids."""
    for method in ("fragment", "document"):
        monkeypatch.setattr(Prompts, method, lambda _, text: list(map(int, text.split())))
    return load


def spelled(tokens):
    return " ".join(map(str, tokens))


@needs_accelerator
@pytest.mark.parametrize("wrong", [None, 3, 9, 60, 100, 119])
@pytest.mark.parametrize("limit", ["length", "short", "stop", "stop token"])
def test_a_prediction_changes_nothing(drafting, wrong, limit):
    model = drafting()
    whole = model.generate(PROMPT, max_tokens=120).result()
    options = {
        "length": {},
        "short": {"max_tokens": 70},
        "stop": {"stop": whole.text[200:208]},
        "stop token": {"stop_token_ids": [whole.token_ids[80]]},
    }[limit]
    options = {"max_tokens": 120, "logprobs": True, **options}
    guess = [5 if place == wrong else token for place, token in enumerate(whole.token_ids)]
    plain = model.generate(PROMPT, **options)
    pieces = list(plain)
    drafted = model.generate(PROMPT, prediction=spelled(guess), **options)
    assert list(drafted) == pieces
    got, expected = drafted.result(), plain.result()
    assert (got.token_ids, got.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert got.logprobs == expected.logprobs
    assert got.usage.prompt_tokens == 20
    if limit == "length":
        assert got.usage.accepted_prediction_tokens >= 80
        assert got.usage.rejected_prediction_tokens <= (wrong is not None) * 32


@needs_accelerator
@pytest.mark.parametrize(
    "options",
    [{"temperature": 1, "seed": 3}, {"repetition_penalty": 1.5}, {"min_tokens": 120}],
    ids=["sampled", "penalized", "with a minimum"],
)
def test_drafts_serve_any_options_and_several_requests_at_once(drafting, options):
    model, options = drafting(), {"max_tokens": 120, "logprobs": True, **options}
    expected = model.generate(PROMPT, **options).result()
    calls, prediction = model.stats().engine_calls, spelled(expected.token_ids)
    for got in model.generate_batch([PROMPT] * 3, prediction=prediction, **options).results():
        assert (got.token_ids, got.logprobs) == (expected.token_ids, expected.logprobs)
    assert model.stats().engine_calls - calls < 30
    steps = model.generate(PROMPT, prediction=prediction, **options).steps()
    assert [step.token_id for step in steps] == expected.token_ids


def test_without_the_accelerator_a_prediction_is_a_hint_that_changes_nothing(
    drafting, alone, monkeypatch, caplog
):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    model, expected = drafting(speculate=True), alone(PROMPT, 120)
    result = model.generate(PROMPT, prediction=spelled(expected), max_tokens=120).result()
    assert result.token_ids == expected and not result.usage.accepted_prediction_tokens
    assert "speculate has no effect" in caplog.text


@needs_accelerator
def test_a_corpus_drafts_until_it_is_removed(drafting, alone):
    model, expected = drafting(speculate=True), alone(PROMPT, 120)
    assert model.add_corpus("answers", [spelled(ids(50)), spelled(expected)]) == 170
    assert model.list_corpora() == {"answers": 170}
    result = model.generate(PROMPT, max_tokens=120).result()
    assert result.token_ids == expected and result.usage.accepted_prediction_tokens > 60
    model.remove_corpus("answers")
    assert not model.generate(PROMPT, max_tokens=120).result().usage.accepted_prediction_tokens
    with pytest.raises(ValueError, match="speculate=True"):
        drafting().add_corpus("answers", "1 2")


@needs_accelerator
@pytest.mark.parametrize("batch", [False, True])
def test_finished_replies_are_learned_if_asked(drafting, batch):
    corpus = NgramCorpus(learn_tokens=1000)
    model = drafting(speculate=corpus)
    stream = (
        model.generate_batch([PROMPT], max_tokens=120)[0]
        if batch
        else model.generate(PROMPT, max_tokens=120)
    )
    first = stream.result()
    wait_for(lambda: after(corpus, first.token_ids[:9]).length == 9)
    second = model.generate(PROMPT, max_tokens=120).result()
    assert second.text == first.text and second.usage.accepted_prediction_tokens > 60


def test_a_prediction_in_text_changes_nothing(load, smol):
    model, question = load(smol), "Count from one to thirty in words."
    plain = model.chat(question, max_tokens=70).result()
    drafted = model.chat(question, max_tokens=70, prediction=plain.text).result()
    assert drafted.token_ids == plain.token_ids


def test_ids_that_the_model_lacks_are_not_drafted(drafting, alone):
    corpus, expected = NgramCorpus(), alone(PROMPT, 30)
    corpus.add("another model's", [[*expected[:9], *[2**31 - 1] * 9]])
    assert drafting(speculate=corpus).generate(PROMPT, max_tokens=30).result().token_ids == expected


def test_a_salted_reply_is_not_learned(drafting):
    corpus = NgramCorpus(learn_tokens=1000)
    model = drafting(speculate=corpus)
    secret = model.generate(PROMPT, max_tokens=30, cache_salt="mine").result().token_ids
    public = model.generate(ids(9), max_tokens=30).result().token_ids
    wait_for(lambda: after(corpus, public).length == 30)
    assert after(corpus, secret).length < 30
