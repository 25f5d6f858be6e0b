"""What int8 costs: it is kept low, measured and recorded, and never handed over in silence."""

import json
import logging
import math
import os
import pydoc_data.topics
import shutil
from pathlib import Path

import ctranslate2
import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import ct2stream
from ct2stream.convert import cache as cache_module
from ct2stream.convert.loss import LIMITS, perplexity_rise
from ct2stream.convert.weights import read_contents
from tests.helpers import COMMAND, SMOL, ids, run
from tests.native.support import needs_accelerator
from tests.tiny import write_tiny, write_tiny_t5
from tests.tiny_encoders import write_json, write_tiny_encoder

LIMIT = LIMITS["int8"]
PROSE = pydoc_data.topics.topics["objects"]
HUB_ID = "example/tiny"
MLP = "model.layers.0.mlp"


def convert(source, *output, **options):
    return ct2stream.convert_model(source, *output, progress=False, **options)


def manifest(folder):
    return json.loads((folder / "ct2stream.json").read_text())


def change_weights(folder, change):
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def change_json(path, change):
    change(value := json.loads(path.read_text()))
    path.write_text(json.dumps(value))


def warnings(caplog):
    ours = (record for record in caplog.records if record.name == "ct2stream")
    found = [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
    caplog.clear()
    return found


def engine_loss(exact, rounded, rows):
    """As the plain engine has it."""
    both = [np.array(ctranslate2.Generator(str(f)).forward_batch(rows)) for f in (exact, rounded)]
    return perplexity_rise([tuple(logits.reshape(-1, logits.shape[-1]) for logits in both)])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Where the files of HUB_ID go, as if they had been downloaded."""
    repository = tmp_path / "hub" / "models--example--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setenv("CT2STREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    return repository / "snapshots" / ("a" * 40)


def list_files(snapshot):
    """As a download records what the Hub has at that commit."""
    files = {path.name: {"size": 1, "blob_id": "b"} for path in snapshot.iterdir()}
    listing = {"format_version": 1, "files": files}
    write_json(snapshot.parent.with_name("trees") / f"{snapshot.name}.json", listing)


def test_the_loss_is_the_divergence_however_the_vocabulary_is_cut():
    random = np.random.default_rng(0)
    exact = random.normal(0, 4, (9, 50)).astype(np.float32)
    rounded = exact + random.normal(100, 0.5, exact.shape).astype(np.float32)
    a, b = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True, dtype=float) for x in (exact, rounded)
    )
    wanted = math.expm1((np.exp(a) * (a - b)).sum(axis=1).mean())
    for cuts in ([], [1, 2, 30]):
        blocks = zip(np.hsplit(exact, cuts), np.hsplit(rounded, cuts), strict=True)
        assert perplexity_rise(blocks) == pytest.approx(wanted, abs=1e-4)
    assert perplexity_rise([(exact, exact)]) == 0
    assert LIMIT < perplexity_rise([(exact, exact * np.nan)]) < math.inf


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_a_real_model_loses_little_and_about_what_was_recorded(name):
    exact, rounded = convert(name, quantization="float32"), convert(name)
    tokenizer = tokenizers.Tokenizer.from_file(str(exact / "tokenizer.json"))
    text = tokenizer.encode(PROSE).ids
    loss = engine_loss(exact, rounded, [text[:100], text[100:200]])
    assert loss < 0.025 and loss / 2 < manifest(rounded)["int8_loss"] < loss * 2
    assert manifest(exact)["int8_loss"] is None
    lone = [tokenizer.encode(word).ids for word in ("Hello", "Once", "Thank", "The", "def")]
    assert engine_loss(exact, rounded, lone) < 0.1


@needs_accelerator
def test_a_real_model_loses_less_with_the_accelerator_than_without(load, monkeypatch):
    def likeliest(quantization):
        """The log-probs of the likeliest tokens after each of some prompts."""
        model, words = load(SMOL, quantization=quantization), PROSE.split()
        prompts = [" ".join(words[start : start + 1 + start % 9]) for start in range(0, 400, 10)]
        replies = [model.generate(p, max_tokens=1, top_logprobs=5).result() for p in prompts]
        return np.array([list(reply.top_logprobs[0].values()) for reply in replies])

    exact, on = likeliest("float32"), likeliest("int8")
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    assert abs(on - exact).mean() < abs(likeliest("int8") - exact).mean()


@pytest.mark.parametrize("write", [write_tiny, write_tiny_t5, write_tiny_encoder])
def test_every_kind_of_model_is_measured(write, tmp_path, caplog):
    recorded = manifest(convert(write(tmp_path)))
    assert recorded["quantization"] == "int8" and 0 < recorded["int8_loss"] < LIMIT
    assert not warnings(caplog)


def test_a_loud_channel_is_split(tmp_path):
    def make_loud(weights):
        """Two neurons that cancel out, and are as large in the weights that read them."""
        for name in ("gate_proj", "up_proj"):
            weights[f"{MLP}.{name}.weight"][[3, 9]] = 25 * weights[f"{MLP}.{name}.weight"][3]
        weights[f"{MLP}.down_proj.weight"][:, 9] = -weights[f"{MLP}.down_proj.weight"][:, 3]

    source = change_weights(write_tiny(tmp_path, intermediate_size=2048), make_loud)
    folder = convert(source)
    shapes = read_contents(folder / "model.bin").shapes
    widths = [shapes[f"decoder/layer_{i}/ffn/linear_1/weight"][1] for i in range(2)]
    assert 2048 < widths[0] < 2048 * 1.08 and widths[1] == 2048
    rows = [ids(60, seed) for seed in range(3)]
    assert engine_loss(convert(source, quantization="float32"), folder, rows) < 0.03


def make_fragile(weights):
    """One huge weight in each row of the output matrix, which adds the same to every logit."""
    weights["lm_head.weight"][:, 0] = 1e4


@pytest.fixture(scope="module", params=["direct", "official"])
def fragile(request, tmp_path_factory):
    unknown = {"trained_by": "me"} if request.param == "official" else {}
    source = change_weights(write_tiny(tmp_path_factory.mktemp("fragile"), **unknown), make_fragile)
    return source, request.param


def test_past_the_limit_the_default_is_float32_and_int8_is_obeyed(fragile, load, caplog):
    source, converter = fragile
    wide = convert(source)
    (warning,) = warnings(caplog)
    assert (manifest(wide)["quantization"], manifest(wide)["converter"]) == ("float32", converter)

    narrow = convert(source, quantization="int8")
    (obeyed,) = warnings(caplog)
    loss = manifest(narrow)["int8_loss"]
    assert manifest(narrow)["quantization"] == "int8" and loss > LIMIT
    assert f"{loss:,.1%}" in warning and "float32 is used" in warning
    assert f"{loss:,.1%}" in obeyed and "float32 is used" not in obeyed

    def reply(*given, **options):
        return load(*given, **options).generate(ids(9), max_tokens=9).result().token_ids

    assert reply(source) == reply(wide)
    assert warnings(caplog) == [warning]
    assert reply(source, quantization="int8") == reply(narrow) != reply(wide)
    assert reply(source, compute_type="int8") == reply(narrow)
    assert ["float32 is used" in one for one in warnings(caplog)] == [False] * 4


def test_a_folder_that_is_too_lossy_in_int8_is_written_in_float32(tmp_path, load, caplog):
    source = change_weights(write_tiny(tmp_path / "in"), make_fragile)
    done = run(*COMMAND, "convert", source, "--output", tmp_path / "out")
    recorded = manifest(tmp_path / "out")
    assert (done.returncode, recorded["quantization"]) == (0, "float32")
    assert f"by {recorded['int8_loss']:,.1%}" in done.stderr
    assert ct2stream.verify_model(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    load(tmp_path / "out")
    assert not warnings(caplog)
    load(tmp_path / "out", quantization="int8")
    assert len(warnings(caplog)) == 1


def test_a_lossy_conversion_from_the_hub_is_opened_with_a_warning(hub, tmp_path, caplog):
    convert(change_weights(write_tiny(tmp_path / "in"), make_fragile), hub, quantization="int8")
    list_files(hub)
    caplog.clear()
    assert manifest(convert(HUB_ID))["quantization"] == "int8"
    (warning,) = warnings(caplog)
    assert "raises the perplexity" in warning and "float32 is used" not in warning


def test_the_official_converter_is_checked_in_float32_where_float16_overflows(tmp_path):
    def to_half(weights):
        weights["model.layers.0.post_attention_layernorm.weight"] *= 300
        weights.update({name: weight.astype(np.float16) for name, weight in weights.items()})

    source = change_weights(write_tiny(tmp_path, trained_by="me", dtype="float16"), to_half)
    recorded = manifest(convert(source, quantization="int8"))
    assert recorded["converter"] == "official" and 0 < recorded["int8_loss"] < 1


@pytest.fixture(params=["folder", "hub"])
def outdated(request, source, hub, tmp_path):
    """A source's name, its files, and its entry as it was written before losses were measured."""
    name, original = (HUB_ID, hub) if request.param == "hub" else [tmp_path / "tiny"] * 2
    shutil.copytree(source, original)
    if request.param == "hub":
        list_files(hub)
    entry = convert(name)
    change_json(entry / "ct2stream.json", lambda recorded: recorded.pop("int8_loss"))
    return name, original, entry


def test_an_outdated_entry_is_made_again_once(outdated, load, caplog, monkeypatch):
    name, _, entry = outdated
    before = manifest(entry)
    assert load(name).generate("the", max_tokens=3).result().token_ids
    after = manifest(entry)
    assert after.pop("int8_loss") > 0 and after == before
    monkeypatch.setattr(cache_module, "run_job", None)
    assert convert(name) == entry and not warnings(caplog)


def test_a_hub_entry_that_may_lack_a_file_is_made_again_offline(source, hub):
    list_files(shutil.copytree(source, hub))
    entry = convert(HUB_ID)
    change_json(entry / "ct2stream.json", lambda recorded: recorded.pop("complete"))
    write_json(hub / "generation_config.json", {"top_k": 7})
    assert manifest(convert(HUB_ID))["complete"]
    assert json.loads((entry / "generation_config.json").read_text()) == {"top_k": 7}


def test_an_outdated_entry_stays_if_it_cannot_be_made_again(outdated, load, caplog):
    name, original, entry = outdated
    weights = original / "model.safetensors"
    if isinstance(name, Path):  # damaged, in a way that leaves the folder looking the same
        status = weights.stat()
        weights.write_bytes(bytes(status.st_size))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        weights.unlink()
    before = manifest(entry)
    assert load(name).generate("the", max_tokens=3).result().token_ids
    (warning,) = warnings(caplog)
    assert "--force" in warning and ("damaged" in warning or "not on this machine" in warning)
    assert manifest(entry) == before and ct2stream.verify_model(entry)
