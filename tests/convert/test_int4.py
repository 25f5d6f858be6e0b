"""Weights on 4-bit grids: an ordinary int8 model, which the accelerator holds in fewer bits."""

import random
import sys

import numpy as np
import pytest
import tokenizers

import ct2stream
from ct2stream.convert.direct.grid import Moments
from ct2stream.convert.loss import LIMITS
from ct2stream.convert.weights import read_contents
from tests.continuous import test_same_bits
from tests.convert import test_direct
from tests.convert.test_int8 import PROSE, change_weights, convert, engine_loss, manifest, warnings
from tests.helpers import COMMAND, GPT2, ids, run
from tests.native.support import needs_accelerator
from tests.tiny import write_tiny, write_tiny_t5
from tests.tiny_encoders import write_tiny_encoder


def is_on_grids(levels):
    def is_grid(run):
        above = run - run.min(axis=1, keepdims=True)
        return (above.max(axis=1) <= 15 * np.gcd.reduce(above, axis=1)).all()

    levels = levels.astype(int)
    return all(is_grid(levels[:, at : at + 32]) for at in range(0, levels.shape[1], 32))


def matrices(folder):
    """Those of the layers."""
    contents, data = read_contents(folder / "model.bin"), np.fromfile(folder / "model.bin", np.int8)
    for name, span in contents.spans.items():
        if "/linear_" in name and name.endswith("/weight"):
            shape = contents.shapes[name]
            yield data[span.stop - shape[0] * shape[1] : span.stop].reshape(shape)


def rounded(weights, x):
    moments = Moments(weights.shape[1])
    moments.add(x.astype(np.float32))
    (result,) = moments.round([weights.astype(np.float32)])
    return result


@pytest.fixture(scope="module")
def tiny4(tmp_path_factory):
    source = write_tiny(tmp_path_factory.mktemp("int4"), max_position_embeddings=330)
    return convert(source, quantization="int4")


@pytest.mark.parametrize("inputs", [2, 31, 64, 81, 2600])
@pytest.mark.parametrize("kind", ["normal", "spiky", "positive", "zero"])
def test_any_matrix_lands_on_grids_that_the_plain_engine_does_not_clip(inputs, kind):
    draw = np.random.default_rng(0)
    weights = {
        "normal": draw.normal(size=(9, inputs)),
        "spiky": draw.standard_t(1, (9, inputs)),
        "positive": draw.uniform(0.9, 1, (9, inputs)),
        "zero": np.zeros((9, inputs)),
    }[kind]
    x = draw.normal(size=(40, inputs)) * draw.choice([0, 1, 1e3], inputs)
    levels, scales = rounded(weights, x)
    assert (levels == np.rint(levels)).all() and is_on_grids(levels)
    assert abs(levels).max() <= 127 and (abs(levels[:, :-1:2] + levels[:, 1::2]) <= 127).all()
    errors = x @ (levels / scales[:, None] - weights).T
    assert np.linalg.norm(errors) <= 0.2 * np.linalg.norm(x @ weights.T)


def test_inputs_that_move_together_make_up_for_each_other():
    draw = np.random.default_rng(0)
    weights, causes = draw.normal(size=(64, 256)), draw.normal(size=(16, 256))
    seen, new = draw.normal(size=(2, 500, 16)) @ causes + draw.normal(size=(2, 500, 256))

    def error(x):
        levels, scales = rounded(weights, x)
        return np.linalg.norm(new @ (levels / scales[:, None] - weights).T)

    assert error(seen) < error(np.eye(256)) / 2


@pytest.mark.parametrize(
    "case", ["qwen2", "gemma2", "gemma3_text", "phi3", "gpt2", "t5 flan", "bart", "marian"]
)
def test_the_families_keep_their_function(case, tmp_path, tokenizer):
    original = test_direct.build(case, tmp_path, tokenizer)
    folder = test_direct.convert(tmp_path, tokenizer, "int4")
    assert all(map(is_on_grids, matrices(folder)))
    right = test_direct.expected(original, reply := test_direct.IDS[:-1])
    assert np.std(test_direct.Engine(folder).score(reply) - right) < np.std(right) / 2


def test_a_real_model_loses_little_and_says_how_much(tmp_path, load):
    done = run(*COMMAND, "convert", GPT2, "--quantization", "int4", "--output", tmp_path / "out")
    folder, exact = tmp_path / "out", convert(GPT2, quantization="float32")
    recorded = manifest(folder)
    assert recorded["quantization"] == "int4"
    assert f"int4 raises the perplexity of {GPT2} by {recorded['int4_loss']:.1%}." in done.stderr
    text = tokenizers.Tokenizer.from_file(str(exact / "tokenizer.json")).encode(PROSE).ids
    loss = engine_loss(exact, folder, [text[:100], text[100:200]])
    assert loss < 0.07 and loss / 2 < recorded["int4_loss"] < loss * 2
    assert load(folder).generate("one, two, three, four,", max_tokens=1).result().text == " five"


@needs_accelerator
def test_the_accelerator_and_the_plain_engine_agree(tiny4, load, monkeypatch, caplog):
    def likeliest(model):
        replies = model.generate_batch([ids(9, i) for i in range(9)], max_tokens=1, top_logprobs=5)
        return np.array([list(reply.top_logprobs[0].values()) for reply in replies.results()])

    on = likeliest(load(tiny4, quantization="int4"))
    assert not any("no smaller" in warning for warning in warnings(caplog))
    for options, words in [
        ({"compute_type": "float32"}, "no smaller"),
        ({"quantization": "float32"}, "no more accurate"),
    ]:
        load(tiny4, **options)
        assert any(words in warning for warning in warnings(caplog))
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    assert abs(on - likeliest(load(tiny4))).mean() < 0.1
    assert any("no smaller or faster" in warning for warning in warnings(caplog))


@needs_accelerator
def test_a_reply_has_the_same_bits_under_any_load(tiny4, load, monkeypatch):
    test_same_bits.check(load, monkeypatch, tiny4, random.Random(0))


@needs_accelerator
def test_tied_embeddings_that_happen_to_lie_on_grids_are_looked_up(
    tmp_path, tokenizer, load, monkeypatch
):
    def to_signs(weights):
        weights["model.shared.weight"] = np.sign(weights["model.shared.weight"]) / 8

    test_direct.build("bart", tmp_path, tokenizer)
    folder = convert(change_weights(tmp_path, to_signs), quantization="int8")

    def likeliest():
        reply = load(folder).generate(ids(9), max_tokens=1, top_logprobs=9).result()
        return list(reply.top_logprobs[0].values())

    on = likeliest()
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    np.testing.assert_allclose(on, likeliest(), 0, 0.05)


HELD = """
import sys, psutil, ct2stream
from ct2stream.host import return_freed_memory
models = []
for folder in sys.argv[1:]:
    models.append(ct2stream.load_sync(folder, threads=1))
    return_freed_memory()
    print(psutil.Process().memory_info().rss)
"""


@needs_accelerator
def test_the_accelerator_holds_a_weight_in_under_five_bits(tiny4, tmp_path):
    """Zeros lie on grids too, and take no time to round."""

    def clear(weights):
        for name in filter(lambda name: ".mlp." in name, weights):
            weights[name] *= 0

    inner = 2**15
    source = write_tiny(tmp_path, intermediate_size=inner)
    noisy = convert(source, tmp_path / "noisy", quantization="int8")
    on_grids = convert(change_weights(source, clear), tmp_path / "grids", quantization="int8")
    done = run(sys.executable, "-c", HELD, tiny4, on_grids, noisy, env={"LD_PRELOAD": ""})
    small, large = np.diff(list(map(int, done.stdout.split())))
    assert 8 - 8 * (large - small) / (2 * 3 * 64 * inner) < 5


def test_a_model_that_loses_too_much_gets_a_warning(tmp_path, caplog, monkeypatch):
    folder = convert(write_tiny_t5(tmp_path), quantization="int4")
    loss = manifest(folder)["int4_loss"]
    for limit in (2 * loss, loss / 2):
        monkeypatch.setitem(LIMITS, "int4", limit)
        caplog.clear()
        assert convert(tmp_path, quantization="int4") == folder
        assert ["quantization='int8'" in text for text in warnings(caplog)] == [True] * (
            limit < loss
        )


def test_it_is_refused_by_name_where_it_cannot_work(tiny, tmp_path):
    for source, reason in [
        (tiny, "converted already"),
        (write_tiny_encoder(tmp_path / "encoder"), "an encoder"),
        (write_tiny(tmp_path / "other", trained_by="me"), "CTranslate2's own converter"),
    ]:
        load = ct2stream.load_encoder_sync if reason == "an encoder" else ct2stream.load_sync
        with pytest.raises(ct2stream.ModelLoadError, match=f"cannot be made int4: .*{reason}"):
            load(source, quantization="int4", progress=False)
    with pytest.raises(ValueError, match="quantization='int4'"):
        ct2stream.load_sync(tiny, compute_type="int4")
