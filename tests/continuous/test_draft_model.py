"""A second model's drafts: they save steps, keep their own KV cache, and change no bit."""

import itertools
import random

import pytest

import ct2stream
from ct2stream.convert.folder import ModelFolder
from tests.continuous import test_same_bits
from tests.continuous.test_same_bits import bits
from tests.convert.test_int8 import change_weights, convert
from tests.helpers import COMMAND, ids, run, runner_of, wait_for
from tests.native.support import VARIANTS, needs_accelerator
from tests.tiny import write_tiny, write_tiny_t5
from tests.tiny_encoders import write_tiny_encoder

PROMPT = ids(70)
OPTIONS = {"max_tokens": 100, "ignore_eos": True}


def sharpened(folder, **changes):
    """A model that is sure of its tokens, as one with plain random weights is not."""

    def sharpen(weights):
        weights["lm_head.weight"] *= 8

    return change_weights(write_tiny(folder, **changes), sharpen)


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    return sharpened(tmp_path_factory.mktemp("main"))


@pytest.fixture
def cheap(monkeypatch):
    """Any draft model is taken to cost a twentieth of its main model."""
    sizes = itertools.cycle([1, 20])
    monkeypatch.setattr(ModelFolder, "step_bytes", property(lambda _: next(sizes)))


@pytest.fixture
def pair(load, sure, cheap):
    """Loads the model in float32, with its own int8 to draft."""
    exact, rounded = convert(sure, quantization="float32"), convert(sure, quantization="int8")
    return lambda **options: load(exact, **{"draft_model": rounded, "speculate": False, **options})


def computed(model, monkeypatch):
    """Gets the number of tokens in each of the draft model's steps."""
    stepper, counts = runner_of(model).draft_model._stepper, []
    real = stepper.run

    def count(spans, *rest):
        counts.append(sum(len(span.ids) for span in spans))
        real(spans, *rest)

    monkeypatch.setattr(stepper, "run", count)
    return counts


@needs_accelerator
@pytest.mark.parametrize(
    "options",
    [{"logprobs": True}, {"temperature": 2, "seed": 1, "logprobs": True}, {"regex": "(?s).{999}"}],
    ids=["greedy", "sampled", "constrained"],
)
def test_drafts_save_steps_and_change_nothing(pair, options):
    expected = pair(draft_model=None).generate(PROMPT, **OPTIONS, **options).result()
    model = pair()
    got = model.generate(PROMPT, **OPTIONS, **options).result()
    assert bits(got) == bits(expected)
    assert got.usage.accepted_prediction_tokens > 50 > model.stats().engine_calls


@needs_accelerator
@pytest.mark.parametrize("changes", [{}, VARIANTS["window"], {"max_position_embeddings": 100}])
def test_the_same_bits_under_any_load(pair, sure, tmp_path, monkeypatch, changes):
    other = convert(sharpened(tmp_path, **changes), quantization="int8")

    def load(_, threads, **options):
        return pair(draft_model=other if threads > 1 else None, threads=threads, **options)

    test_same_bits.check(load, monkeypatch, sure, random.Random(0))


@needs_accelerator
def test_a_later_turn_finds_its_start_in_the_draft_models_cache(pair, monkeypatch):
    model = pair()
    counts, prompt = computed(model, monkeypatch), ids(600)
    first = model.generate(prompt, max_tokens=20).result()
    assert sum(counts) > 600 and max(counts) <= 256
    for salt, cached in [(None, True), ("another's", False)]:
        counts.clear()
        model.generate(prompt + first.token_ids + ids(9), max_tokens=9, cache_salt=salt).result()
        assert (0 < sum(counts) < 100) == cached


@needs_accelerator
def test_it_reads_along_with_prefill_but_not_for_a_short_reply(pair, monkeypatch):
    model = pair()
    counts = computed(model, monkeypatch)
    model.generate(ids(900), max_tokens=5).result()
    assert not counts
    assert model.prefill(ids(800)) and sum(counts) == 800
    usage = model.generate(ids(800) + ids(3), max_tokens=8).result().usage
    assert usage.accepted_prediction_tokens and sum(counts) < 830


@needs_accelerator
def test_one_that_is_too_large_to_pay_leaves_the_drafts_to_lookup(load, tiny, caplog):
    model, options = load(draft_model=tiny), {"logit_bias": {500: 50}, **OPTIONS}
    usage = load().generate(PROMPT, **options).result().usage
    assert model.generate(PROMPT, **options).result().usage == usage
    assert usage.accepted_prediction_tokens and "would not pay" in caplog.text
    assert runner_of(model).draft_model is None


@needs_accelerator
def test_requests_that_start_alike_share_its_reading(pair, monkeypatch):
    model = pair()
    counts, prompts = computed(model, monkeypatch), [ids(896) + ids(9, i) for i in range(3)]
    results = model.generate_batch(prompts, max_tokens=30, ignore_eos=True).results()
    assert all(result.usage.accepted_prediction_tokens for result in results)
    assert sum(counts) < 896 + 400


@needs_accelerator
def test_it_does_without_memory_that_it_is_not_given(pair, monkeypatch):
    model = pair(batch_memory_mb=0.1)
    counts = computed(model, monkeypatch)
    assert len(model.generate(ids(500), **OPTIONS).result().token_ids) == 100 and not counts


@needs_accelerator
def test_both_caches_keep_within_the_limit(pair):
    model = pair(prefix_cache_mb=0.5)
    runner = runner_of(model)
    for seed in range(5):
        model.generate(ids(200, seed), max_tokens=9).result()
    wait_for(lambda: not runner.pool.held_bytes and not runner.draft_model.pool.held_bytes)
    assert runner.pool.idle_bytes / 2**20 < model.stats().prefix_cache_mb <= 0.5
    model.close()
    assert not runner.draft_model.engines.each and not model.stats().prefix_cache_mb


@needs_accelerator
def test_it_rests_while_it_is_wrong_or_the_step_is_full(pair, tmp_path, monkeypatch):
    model = pair(draft_model=convert(sharpened(tmp_path, seed=1), quantization="int8"))
    counts = computed(model, monkeypatch)
    model.generate(PROMPT, max_tokens=400, ignore_eos=True).result()
    assert 0 < len(counts) < 100
    counts = computed(model := pair(), monkeypatch)
    model.generate_batch([ids(2, i) for i in range(32)], **OPTIONS).results()
    assert len(counts) < 20


@needs_accelerator
@pytest.mark.parametrize("sizes", [(1000, 998), (1000, 1024), (1024, 1000)])
def test_vocabularies_may_be_padded_differently(load, cheap, tmp_path, sizes, caplog):
    main, other = (sharpened(tmp_path / str(size), vocab_size=size) for size in sizes)
    options = {"logit_bias": {sizes[0] - 1: 30}, "presence_penalty": 2, **OPTIONS}
    expected = load(main, quantization="int8").generate(PROMPT, **options).result()
    model = load(main, quantization="int8", draft_model=other)
    assert model.generate(PROMPT, **options).result().token_ids == expected.token_ids
    assert sizes[0] - 1 in expected.token_ids and "failed" not in caplog.text


@needs_accelerator
def test_a_reply_outlives_a_failure_of_the_draft_model(pair, monkeypatch, caplog):
    expected, model = pair(draft_model=None).generate(PROMPT, **OPTIONS).result(), pair()
    monkeypatch.setattr(runner_of(model).draft_model._stepper, "run", lambda *_: 1 / 0)
    assert model.generate(PROMPT, **OPTIONS).result().token_ids == expected.token_ids
    assert caplog.text.count("The draft model failed") == 1


def test_a_model_that_cannot_draft_is_refused(load, runner, tmp_path):
    t5 = write_tiny_t5(tmp_path / "t5")
    for other, reason in [
        (write_tiny(tmp_path / "other", topic="objects"), "has a different tokenizer"),
        (t5, "cannot be a draft_model"),
        (write_tiny_encoder(tmp_path / "encoder"), "draft_model cannot be opened"),
        (tmp_path / "nowhere", "neither a folder nor a Hub id"),
    ]:
        with pytest.raises(ct2stream.ModelLoadError, match=reason) as caught:
            load(draft_model=other)
        assert not isinstance(caught.value, ct2stream.ModelKindError)
    with pytest.raises(ValueError, match="draft_model is for decoder-only models"):
        load(t5, draft_model=t5)
    with pytest.raises(TypeError, match="draft_model must be"):
        load(draft_model=True)


def test_the_command_takes_one_on_either_runner(tiny, runner):
    command = [*COMMAND, "generate", tiny, "Once", "--max-tokens", 20]
    done = run(*command, "--draft-model", tiny)
    assert (done.returncode, done.stdout) == (0, run(*command, "--no-speculate").stdout)
    assert ("draft_model has no effect" in done.stderr) == (runner == "batched")
