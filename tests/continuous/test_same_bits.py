"""A greedy or seeded request gives the same tokens and log-probs, to the bit, under any load."""

import random

import numpy as np
import pytest

import ct2stream
from ct2stream.continuous import scheduler
from tests.convert.test_direct import CASES, build, expected
from tests.helpers import ids, runner_of
from tests.native.support import needs_accelerator
from tests.tiny import write_tiny

pytestmark = needs_accelerator
DECODERS = [
    case
    for case in CASES
    if not case.startswith(("t5", "mt5", "umt5", "bart", "marian", "m2m", "mbart", "pegasus"))
]
CONTEXT = 330
OPTIONS = [
    {},
    {"temperature": 1.5, "top_k": 0, "seed": 1},
    {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 1, "seed": 2},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "top_logprobs": 3},
    {"regex": "[a-z ]{99}", "temperature": 1, "seed": 3},
]


def requests(draw):
    """Prompts that end on either side of a page, and start alike."""
    for index in range(10):
        start = ids(140)[: draw.choice([0, 64, 140])]
        prompt = start + ids(draw.choice([1, 2, 63, 64, 65, 130]), index)
        options = {"max_tokens": draw.choice([3, 45]), "ignore_eos": True, "logprobs": True}
        yield prompt, options | OPTIONS[index % len(OPTIONS)]


def bits(result):
    return result.token_ids, result.logprobs, result.top_logprobs


def check(load, monkeypatch, folder, draw, **loading):
    """Returns a greedy request, and its reply."""
    asked = list(requests(draw))
    with load(folder, threads=1, prefix_cache_mb=0, **loading) as quiet:
        assert runner_of(quiet).engines.step
        alone = [quiet.generate(prompt, **options).result() for prompt, options in asked]
        page_mb = sum(runner_of(quiet).pool._sizes) / 2**20

    monkeypatch.setattr(scheduler, "BUDGET", draw.randint(20, 150))
    monkeypatch.setattr(scheduler, "_TURN", draw.randint(5, 50))
    limits = {"batch_memory_mb": 9 * page_mb, "prefix_cache_mb": 14 * page_mb, "max_batch_size": 6}
    with load(folder, threads=3, **limits, **loading) as busy:
        order, streams = draw.sample(2 * list(range(len(asked))), 2 * len(asked)), []
        for index in order:
            prompt, options = asked[index]
            hint = draw.choice([None, alone[index].text])
            streams.append(
                busy.generate(prompt, priority=draw.randint(-2, 2), prediction=hint, **options)
            )
            if draw.random() < 0.3:
                next(streams[-1], None)
        assert [bits(stream.result()) for stream in streams] == [bits(alone[i]) for i in order]
        assert busy.stats().cached_tokens

        # Nor does it matter whether a token came in a prompt or in a reply.
        (prompt, options), whole = asked[0], alone[0]
        half = len(whole.token_ids) // 2
        options = options | {"max_tokens": len(whole.token_ids) - half, "cache_salt": "anew"}
        rest = busy.generate(prompt + whole.token_ids[:half], **options).result()
        assert rest.logprobs == whole.logprobs[half:]
    return prompt, whole


@pytest.mark.parametrize("case", DECODERS)
def test_every_family(load, monkeypatch, tmp_path, tokenizer, case):
    settings = CASES[case]
    names = {"n_positions", "max_position_embeddings", "original_max_position_embeddings"}
    longer = dict.fromkeys(names & settings.keys(), CONTEXT)
    if "text_config" in settings:
        longer = {"text_config": settings["text_config"] | {"max_position_embeddings": CONTEXT}}
    original = build(case, tmp_path, tokenizer, **longer)
    folder = ct2stream.convert_model(tmp_path, quantization="float32", progress=False)
    draw = random.Random(case)
    prompt, reply = check(load, monkeypatch, folder, draw)
    right = expected(original, prompt + reply.token_ids)[len(prompt) - 1 :]
    np.testing.assert_allclose(reply.logprobs, right, 0, 1e-3)
    check(load, monkeypatch, folder, draw, compute_type="int8")


def test_a_table_of_rotations_that_has_grown(load, tmp_path):
    model = load(write_tiny(tmp_path, max_position_embeddings=5000), prefix_cache_mb=0)
    before = model.generate(ids(2040), max_tokens=30, logprobs=True).result()
    model.generate(ids(4900), max_tokens=1).result()
    assert bits(model.generate(ids(2040), max_tokens=30, logprobs=True).result()) == bits(before)


def test_a_real_model_in_int8(load):
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = [f"Tell me about {thing}." for thing in ("otters", "rain", "the sea", "Lisbon")]
    options = {"max_tokens": 12, "logprobs": True, "temperature": 0.8, "seed": 1}
    alone = [model.chat(q, cache_salt=q, **options).result() for q in questions]
    assert list(map(bits, model.chat_batch(questions, **options).results())) == list(
        map(bits, alone)
    )
