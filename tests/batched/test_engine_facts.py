"""What we rely on in CTranslate2. A release that changes any of it must fail here."""

import itertools
import time

import ctranslate2
import numpy as np
import pytest

from tests.helpers import ids, wait_for
from tests.native.support import needs_accelerator


@pytest.fixture
def engine(tiny):
    engine = ctranslate2.Generator(str(tiny), inter_threads=2, intra_threads=1)
    yield engine
    wait_for(lambda: not engine.num_active_batches)


@pytest.fixture
def steps(engine, tokenizer):
    """The steps of one call, by row."""

    def call(prompts, done=lambda _: False, static=(), **options):
        seen = [[] for _ in prompts]
        engine.generate_batch(
            [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
            static_prompt=tokenizer.convert_ids_to_tokens(static) or None,
            include_prompt_in_result=False,
            callback=lambda step: seen[step.batch_id].append(step) or done(step),
            **{"max_length": 8, **options},
        )
        return seen

    return call


def tokens(row):
    return [step.token_id for step in row]


def test_returning_true_ends_one_row_with_no_last_step(steps):
    ended, other = steps([ids(4), ids(4, 1)], done=lambda step: step.batch_id == 0)
    assert [step.is_last for step in ended] == [False]
    assert len(other) == 8 and other[-1].is_last


def test_a_longer_row_is_fed_unseen_and_step_is_batch_wide(steps, alone):
    short, long = steps([ids(4), ids(9)])
    assert (short[0].step, long[0].step) == (0, 5)
    assert tokens(long) == alone(ids(9), 8)


def test_the_end_token_is_delivered(steps, alone):
    expected = alone(ids(4), 3)
    assert tokens(steps([ids(4)], end_token=expected[-1:])[0]) == expected


def test_a_one_token_prompt_makes_its_neighbours_echo(steps):
    assert tokens(steps([ids(1), ids(5)])[1])[:4] == ids(5)[1:]


def test_penalties_see_fed_tokens_but_not_prefilled_ones(steps, alone):
    prompt = ids(4) + alone(ids(4), 200)
    options = {"repetition_penalty": 50, "max_length": 30}
    assert tokens(steps([prompt], **options)[0]) != tokens(steps([prompt, ids(2)], **options)[0])


def test_a_static_prompt_changes_nothing_in_float32(steps, alone):
    for _ in range(2):
        assert tokens(steps([ids(5)], static=ids(40))[0]) == alone(ids(40) + ids(5), 8)


def test_a_cached_static_prompt_is_not_computed_again(tiny, tokenizer):
    """Processor time, not speed: a hit must do a small part of the work of a build."""
    engine = ctranslate2.Generator(str(tiny), intra_threads=1)
    prefix = tokenizer.convert_ids_to_tokens(ids(1000))

    def work(**options):
        before = time.process_time()
        engine.generate_batch([["a", "b"]], static_prompt=prefix, max_length=1, **options)
        return time.process_time() - before

    build, hit = work(), min(work() for _ in range(5))
    assert min(build, work(cache_static_prompt=False)) > 4 * hit


def test_a_steps_first_callback_has_the_logits_of_fed_rows_and_then_of_the_others(steps):
    order = []
    prompts = [ids(length, seed) for seed, length in enumerate([4, 9, 4, 6] * 6)]
    steps(prompts, done=order.append, return_logits_vocab=True)
    for number, group in itertools.groupby(order, lambda step: step.step):
        first, *rest = group
        fed = sum(len(prompt) - 4 > number for prompt in prompts)
        assert np.asarray(first.logits)[fed:].argmax(axis=1).tolist() == tokens([first, *rest])


def test_a_seed_holds_for_every_worker_until_entropy_returns(steps):
    def sample(seed):
        ctranslate2.set_random_seed(seed)
        return tuple(tokens(steps([ids(4)], sampling_topk=0, min_length=8)[0]))

    assert len({sample(7) for _ in range(8)}) == 1
    assert len({sample(2**32 - 1) for _ in range(8)}) == 8


def test_a_step_draws_from_the_seed_that_was_set_in_the_callback_before_it(steps):
    def sample(first):
        ctranslate2.set_random_seed(first)
        options = {"sampling_topk": 0, "sampling_temperature": 1e6, "min_length": 8}
        reseed = lambda step: ctranslate2.set_random_seed(step.step)  # noqa: E731
        return tokens(steps([ids(4)], done=reseed, **options)[0])

    one, other = sample(1), sample(2)
    ctranslate2.set_random_seed(2**32 - 1)
    assert one[0] != other[0] and one[1:] == other[1:]


@needs_accelerator
def test_the_installed_release_is_one_that_the_accelerator_knows(load):
    assert load().accelerated
