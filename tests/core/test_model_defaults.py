"""What a request gets when it leaves an option out."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from ct2stream.batched import grouping
from tests.helpers import ids, runner_of
from tests.tiny import write_tiny_t5

PROMPTS = [ids(300), ids(290, 1), ids(5)]


def configured(folder, source, **settings):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2], **settings}))
    return folder


def replies(model, prompts=PROMPTS, **options):
    return [r.token_ids for r in model.generate_batch(prompts, max_tokens=24, **options).results()]


def references(folder, prompts=PROMPTS):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs = (reference.generate(torch.tensor([p]), max_new_tokens=24)[0] for p in prompts)
    return [output[len(p) :].tolist() for output, p in zip(outputs, prompts, strict=True)]


@pytest.mark.parametrize(
    "name", ["repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids"]
)
def test_greedy_output_is_that_of_transformers(load, runner, source, tmp_path, name):
    usual = replies(load())
    value = {
        "repetition_penalty": 1.3,
        "no_repeat_ngram_size": 1,
        "suppress_tokens": [*usual[0][:5], -1, 5000],  # it has no such ids as the last two
        "bad_words_ids": [[usual[1][0]], [2]],
    }[name]
    folder = configured(tmp_path / "model", source, **{name: value})
    model = load(folder, quantization="float32")
    assert replies(model) == references(folder) != usual
    if isinstance(value, int | float):
        assert replies(model, **{name: int(name == "repetition_penalty")}) == usual
        assert replies(model, **{name: value}) == replies(load(), **{name: value})


@pytest.mark.parametrize("settings", [{"min_new_tokens": 9}, {"min_length": 299}], ids=str)
def test_the_shortest_reply(load, runner, source, tmp_path, settings):
    firsts = [reply[0] for reply in replies(load())]
    folder = configured(tmp_path / "model", source, eos_token_id=firsts, **settings)
    model = load(folder, quantization="float32")
    assert replies(model) == references(folder) != [[first] for first in firsts]
    assert replies(model, min_tokens=0) == [[first] for first in firsts]
    assert len(model.generate(ids(5), max_tokens=2).result().token_ids) == 2


def test_min_p_comes_after_top_p(load, runner, source, tmp_path):
    settings = {"do_sample": True, "top_k": 0, "top_p": 0.2, "min_p": 0.3}
    folder = configured(tmp_path / "model", source, **settings)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    shown = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (scores,) = reference.generate(torch.tensor([ids(5)]), **shown).scores
    wanted = set(scores[0].isfinite().nonzero()[:, 0].tolist())
    batch = load(folder, quantization="float32").generate_batch([ids(5)] * 600, max_tokens=1)
    assert Counter(result.token_ids[0] for result in batch.results()).keys() == wanted


def test_an_encoder_decoder(load, tmp_path):
    source = write_tiny_t5(tmp_path / "source")
    start = {"decoder_start_token_id": 1, "eos_token_id": 2}
    usual = replies(load(configured(tmp_path / "usual", source, **start)), [ids(9)])
    settings = {"repetition_penalty": 1.5, "suppress_tokens": usual[0][:1], **start}
    model = load(configured(tmp_path / "model", source, **settings))
    (reply,) = replies(model, [ids(9)])
    bias = {usual[0][0]: -100}
    plain = load(tmp_path / "usual")
    assert [reply] == replies(plain, [ids(9)], repetition_penalty=1.5, logit_bias=bias) != usual
    assert model.generate(ids(9), target_prefix="the", max_tokens=5).result().text.startswith("the")


def test_a_setting_that_is_not_applied_is_named(load, source, tmp_path, caplog):
    load(
        configured(tmp_path / "model", source, typical_p=0.5, eta_cutoff=0, bad_words_ids=[[4, 5]])
    )
    assert "sets typical_p, bad_words_ids of several tokens, which" in caplog.text


def test_a_chat_may_use_its_whole_context(load, runner):
    model = load()
    for result in [model.chat("Hi").result(), *model.chat_batch(["Hi"]).results()]:
        assert (result.finish_reason, result.usage.total_tokens) == ("length", 1024)
    assert model.generate("Hi").result().usage.completion_tokens == 512


def test_truncation_leaves_a_chat_a_quarter_of_a_long_context(load):
    turns = [{"role": role, "content": "the type " * 20} for role in ["user", "assistant"] * 99]
    model = load(context_length=4096)
    with model.chat(turns[:-1], truncate="oldest") as stream:
        next(stream)
    assert 2900 < stream.result().usage.prompt_tokens <= 3072


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"seed": 1, "temperature": 1}])
def test_a_batched_chat_reserves_memory_as_it_grows(load, monkeypatch, options):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    monkeypatch.setattr(grouping, "_RESERVED_STEPS", 16)
    monkeypatch.setattr(grouping, "_SHARE", 0)
    model = load(context_length=70)
    whole = model.chat("Hi", max_tokens=70, **options).result()
    assert model.stats().engine_calls == 1 and not runner_of(model).engines.accelerated
    assert model.chat("Hi", **options).result().token_ids == whole.token_ids
    assert model.stats().engine_calls > 2
