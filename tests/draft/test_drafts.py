"""N-gram corpora, and drafts that change no bit of a reply."""

import random

import pytest

from ct2stream import ConstraintError, NgramCorpus
from ct2stream.draft.lookup import Lookup
from ct2stream.prompts.prompts import Prompts
from ct2stream.sampling.logits_processor import LogitsProcessor
from tests.helpers import ids, wait_for
from tests.native.support import needs_accelerator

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


@pytest.mark.parametrize("grows", [False, True])
def test_lookup_finds_the_longest_suffix_in_a_text_or_in_the_reply(grows):
    draw, symbols = random.Random(0), [0, 0xD800, 200_000]
    for _ in range(100):
        text, reply = ("".join(draw.choices("012", k=draw.randrange(1, 40))) for _ in range(2))
        lookup = Lookup([symbols[int(digit)] for digit in text], grows=grows)
        if not grows:
            assert lookup.propose(2) == [symbols[int(digit)] for digit in text[:2]]
            lookup.push(7)
        seen = text if grows else ""
        for digit in reply:
            known, seen = seen if grows else text, seen + digit
            lookup.push(symbols[int(digit)])
            longest = next(seen[at:] for at in range(len(seen) + 1) if seen[at:] in known)
            assert lookup.length == len(longest)
            proposal = "".join(str(symbols.index(token)) for token in lookup.propose(5))
            assert longest + proposal in (seen if grows else text)
            assert proposal or not (grows and longest)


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


SCHEMA = {
    "type": "object",
    "properties": {f"the field {name}": {"type": "string", "maxLength": 9} for name in "abcdef"},
    "required": [f"the field {name}" for name in "abcdef"],
    "additionalProperties": False,
}


@needs_accelerator
@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3}, {"logprobs": True}])
def test_drafts_go_through_what_a_grammar_forces_and_change_nothing(drafting, options):
    model = drafting(speculate=False)
    options = {"json_schema": SCHEMA, "max_tokens": 300, **options}
    expected, steps = model.generate(PROMPT, **options).result(), model.stats().engine_calls
    for wrong in [None, *range(0, len(expected.token_ids), 3)]:
        guess = [5 if place == wrong else token for place, token in enumerate(expected.token_ids)]
        got = model.generate(PROMPT, prediction=spelled(guess), **options).result()
        assert (got.token_ids, got.logprobs) == (expected.token_ids, expected.logprobs)
        if wrong is None:
            assert model.stats().engine_calls - steps < steps / 2


@needs_accelerator
def test_a_failure_past_the_end_of_a_reply_does_not_count(drafting, alone, monkeypatch):
    expected, real = alone(PROMPT, 60), LogitsProcessor.draw

    def draw(rules, *given):
        if rules.count > 40:
            raise ConstraintError("a dead end")
        return real(rules, *given)

    monkeypatch.setattr(LogitsProcessor, "draw", draw)
    model, options = drafting(), {"prediction": spelled(expected), "max_tokens": 60}
    result = model.generate(PROMPT, stop_token_ids=[expected[39]], **options).result()
    assert result.token_ids == expected[:40] and result.usage.rejected_prediction_tokens
    with pytest.raises(ConstraintError) as caught:
        model.generate(PROMPT, **options).result()
    assert caught.value.usage.completion_tokens == 41


@needs_accelerator
def test_drafts_shorten_as_they_are_rejected_and_as_the_step_fills(drafting, alone):
    model, expected = drafting(speculate=False), alone(PROMPT, 200)

    def drafted(every, count=1):
        guess = [5 if place % every == every - 1 else token for place, token in enumerate(expected)]
        batch = model.generate_batch([PROMPT] * count, prediction=spelled(guess), max_tokens=200)
        usage = batch.results()[-1].usage
        return usage.accepted_prediction_tokens, usage.rejected_prediction_tokens

    assert drafted(999)[0] > 180
    accepted, rejected = drafted(6)
    assert accepted > 80 and rejected < 200
    assert sum(drafted(2)) < 40 and sum(drafted(6, count=32)) < (accepted + rejected) / 3


@needs_accelerator
def test_a_step_that_fails_with_a_draft_is_tried_without_it(drafting, stepped, alone):
    (model, spy), expected = stepped(), alone(PROMPT, 20)
    spy.before_call = lambda rows: 1 / (len(rows) == 1)
    result = model.generate(PROMPT, prediction=spelled(expected), max_tokens=20).result()
    assert result.token_ids == expected and any(len(rows) > 1 for rows, _ in spy.calls)


def test_a_reply_drafts_from_itself_by_default(load, runner, caplog):
    options = {"logit_bias": {500: 50}, "max_tokens": 60}
    on, off = (load(speculate=s).generate(PROMPT, **options).result() for s in (None, False))
    assert on.token_ids == off.token_ids and not off.usage.accepted_prediction_tokens
    assert bool(on.usage.accepted_prediction_tokens) == (runner == "continuous")
    assert "speculate" not in caplog.text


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
        drafting(speculate=False).add_corpus("answers", "1 2")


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
