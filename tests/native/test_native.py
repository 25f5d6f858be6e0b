"""The accelerator in the real engine: it changes no result of ours, and no bit of anyone else's."""

import ctypes
import json
import shutil
import sys
from dataclasses import replace
from functools import partial

import ctranslate2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ct2stream
from ct2stream.backend import opening
from ct2stream.convert.weights import copy_with, read_contents
from ct2stream.native import build
from ct2stream.native.accelerator import find_accelerator
from tests.helpers import ids, run, runner_of, wait_for
from tests.native.support import (
    VARIANTS,
    Kernels,
    LinearKernels,
    PagedKernels,
    kernels_address,
    needs_accelerator,
)
from tests.tiny import write_tiny, write_tiny_t5
from tests.tiny_encoders import write_tiny_encoder

pytestmark = needs_accelerator


@pytest.fixture
def load_with(load, monkeypatch):
    def loaded(setting, *folder, **options):
        if setting in build.INSTRUCTION_SETS and not kernels_address(setting):
            pytest.skip(f"this processor has no {setting}")
        monkeypatch.setenv("CT2STREAM_NATIVE", setting)
        model = load(*folder, **options)
        assert model.accelerated == (setting != "0")
        return model

    return loaded


def convert(source):
    return ct2stream.convert_model(source, quantization="float32", progress=False)


def workout(model):
    """Rows of many lengths, that leave at different steps; then a prefix."""
    greedy = {"logprobs": True, "ignore_eos": True}
    cases = [(3, 150), (20, 9), (21, 80), (22, 140), (300, 70), (700, 5)]
    streams = [model.generate(ids(n), max_tokens=count, **greedy) for n, count in cases]
    results = [stream.result() for stream in streams]
    assert model.prefill(ids(260))
    streams = [model.generate(ids(260) + ids(n), max_tokens=70, **greedy) for n in (2, 3, 40)]
    results += [stream.result() for stream in streams]
    assert results[-1].usage.cached_tokens >= 260
    return [i for r in results for i in r.token_ids], [p for r in results for p in r.logprobs]


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], 0, 2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_equals_the_engine_alone(load_with, tmp_path, variant):
    folder = convert(write_tiny(tmp_path, **VARIANTS[variant]))
    wanted = workout(load_with("0", folder, threads=1))
    for setting in filter(kernels_address, build.INSTRUCTION_SETS):
        assert_same(workout(load_with(setting, folder, threads=2)), wanted)


@pytest.mark.parametrize("variant", VARIANTS)
def test_so_it_does_on_the_batched_runner(load_with, tmp_path, variant, monkeypatch):
    folder = convert(write_tiny(tmp_path, **VARIANTS[variant]))
    monkeypatch.setattr("ct2stream.loading.paged_layers", lambda _: [])
    assert_same(workout(load_with("1", folder)), workout(load_with("0", folder)))


def test_a_soft_cap_in_one_layer(load_with, tiny, tmp_path):
    capped = shutil.copytree(tiny, tmp_path / "capped")
    setting = {"decoder/layer_1/self_attention/attn_logit_softcapping": np.float32(2)}
    copy_with(tiny / "model.bin", capped / "model.bin", setting)
    wanted = workout(load_with("0", capped))
    assert wanted != workout(load_with("0"))
    assert_same(workout(load_with("1", capped)), wanted)


def first_logprobs(model, length=20):
    """Of the likeliest token after each of some prompts."""
    replies = (model.generate(ids(length, i), max_tokens=1, logprobs=True) for i in range(20))
    return np.array([reply.result().logprobs[0] for reply in replies])


@pytest.mark.parametrize("length", [20, 100])
@pytest.mark.parametrize("kind", ["int8", "int16"])
def test_integer_types_lose_about_as_much_as_in_the_engine_alone(load_with, source, kind, length):
    """Random weights make no outliers, and without VNNI such rows get half a bit less."""
    if kind not in ctranslate2.get_supported_compute_types("cpu"):
        pytest.skip(f"the engine has no {kind} on this processor")
    folder = ct2stream.convert_model(source, progress=False) if kind == "int8" else convert(source)
    exact = first_logprobs(load_with("0"), length)
    off, on = (first_logprobs(load_with(s, folder, compute_type=kind), length) for s in "01")
    assert (
        abs(on - exact).mean() < (1.5 if kind == "int8" else 1.2) * abs(off - exact).mean() + 1e-4
    )


@pytest.mark.parametrize("setting", build.INSTRUCTION_SETS)
def test_weights_that_would_saturate_do_not(load_with, tmp_path, setting):
    path = write_tiny(tmp_path) / "model.safetensors"
    # Each is then 127 or -127 in int8, with nothing lost.
    signs = {name: np.sign(w) / 8 if w.ndim == 2 else w for name, w in load_file(path).items()}
    save_file(signs, path, {"format": "pt"})
    folder = convert(tmp_path)
    rounded = first_logprobs(load_with(setting, folder, compute_type="int8"))
    assert abs(rounded - first_logprobs(load_with("0", folder))).mean() < (
        0.06 if setting in ("avx2", "avx512") else 0.04
    )


@pytest.fixture
def calls(monkeypatch):
    """The kernels that the engine's work reaches."""
    seen, real = set(), Kernels.from_address(kernels_address("avx2"))

    def spy(name, function, *arguments):
        seen.add(name)
        return function(*arguments)

    def spies(table, prefix=""):
        for name, kind in table._fields_:
            member = getattr(table, name)
            if kind in (LinearKernels, PagedKernels):
                yield kind(*spies(member, f"{name} "))
            else:
                yield kind(partial(spy, prefix + name, member)) if callable(member) else member

    table = Kernels(*spies(real))
    spied = replace(find_accelerator(ctranslate2), _kernels=ctypes.pointer(table))
    monkeypatch.setattr(opening, "find_accelerator", lambda _: spied)
    return seen


def test_each_stand_in_acts(calls, load, source, tmp_path, monkeypatch):
    def reached(*folder, **options):
        with load(*folder, **options) as model:
            calls.clear()
            model.generate(ids(20), max_tokens=4, ignore_eos=True).result()
        return set(calls)

    def linear(kind):
        """It packs as it loads, and never again."""
        return {f"{kind} {name}" for name in ("scratch_bytes", "prepare", "multiply")}

    floats, halves = ({f"{kind}_pages put", f"{kind}_pages attend"} for kind in ("float", "half"))
    assert reached() == floats | linear("float32")
    assert reached(ct2stream.convert_model(source, progress=False)) == halves | linear("int8")
    assert reached(compute_type="int8") == halves | linear("int8")
    monkeypatch.setattr("ct2stream.loading.paged_layers", lambda _: [])
    assert reached() == {"attend_many", "attend_few"} | linear("float32")
    windowed = convert(write_tiny(tmp_path, **VARIANTS["window"] | {"sliding_window": 9}))
    assert {"multiply", "multiply_transposed"} <= reached(windowed)
    assert linear("int8") <= reached(write_tiny_t5(tmp_path / "t5"))
    calls.clear()
    with ct2stream.load_encoder_sync(
        write_tiny_encoder(tmp_path / "bert"), progress=False
    ) as encoder:
        encoder.embed("one two")
    assert linear("int8") | {"int8 pack"} <= set(calls)


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_the_number_of_threads_changes_no_bit(load_with, source, kind):
    models = [load_with("1", source, quantization=kind, threads=count) for count in (1, 2, 5)]
    one, *more = (model.generate(ids(600), max_tokens=9, logprobs=True) for model in models)
    assert [s.result().logprobs for s in more] == [one.result().logprobs] * 2


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_embeddings_are_looked_up_in_the_packed_matrix_that_they_are_tied_to(
    load_with, tmp_path, kind
):
    path = write_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    save_file({n: w for n, w in load_file(path).items() if "lm_head" not in n}, path)
    folder = convert(tmp_path)
    assert "decoder/embeddings/weight" not in read_contents(folder / "model.bin").spans
    exact = first_logprobs(load_with("0", folder))
    off, on = (first_logprobs(load_with(s, folder, compute_type=kind)) for s in "01")
    assert abs(on - exact).mean() < 1.5 * abs(off - exact).mean() + 1e-5


def test_a_cached_token_takes_only_its_unrepeated_heads(load_with):
    def cached_bytes(model):
        assert model.prefill(ids(128))
        return wait_for(lambda: model.stats().prefix_cache_mb) * 2**20 / 128

    head = 2 * 2 * 16  # layers, keys and values, and its size
    assert cached_bytes(load_with("0")) == 4 * head * 4
    assert cached_bytes(load_with("1")) == 2 * head * 4
    assert cached_bytes(load_with("1", compute_type="int8")) == 2 * head * 2


def test_int16_is_left_to_the_batched_runner(load_with):
    if "int16" not in ctranslate2.get_supported_compute_types("cpu"):
        pytest.skip("the engine has no int16 on this processor")
    assert runner_of(load_with("1")).engines.step
    assert not runner_of(load_with("1", compute_type="int16")).engines.step


def test_a_wrapped_engine_is_left_alone(load_with, tiny, tokenizer):
    load_with("1")
    with ct2stream.wrap_sync(ctranslate2.Generator(str(tiny)), tokenizer) as model:
        assert not model.accelerated


BESIDE = """
import json, sys
folder, *order = sys.argv[1:]
tokens, engines, ours = json.load(open(folder + "/vocabulary.json")), [], None
for step in order:
    if step == "ours":
        import ct2stream
        ours = ct2stream.load_sync(folder)
        assert ours.accelerated
        busy = ours.generate([5] * 9, max_tokens=1000, min_tokens=1000)
    else:
        import ctranslate2
        engines += [ctranslate2.Generator(folder, compute_type=kind, intra_threads=2)
                    for kind in ("float32", "int8")]
options = dict(max_length=30, return_scores=True, include_prompt_in_result=False)
print(json.dumps([
    [(r.sequences_ids, r.scores) for beams in (1, 3)
     for r in engine.generate_batch([tokens[5:45], tokens[50:60]], beam_size=beams, **options)]
    for engine in engines
]))
"""


def test_another_model_keeps_its_bits_whichever_came_first(tiny):
    def outputs(*order):
        done = run(sys.executable, "-c", BESIDE, tiny, *order)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    alone = outputs("theirs")
    assert outputs("ours", "theirs") == alone
    assert outputs("theirs", "ours", "theirs") == alone * 2
