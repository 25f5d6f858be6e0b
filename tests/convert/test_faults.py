"""A model equals transformers over its whole context, or it is refused by name.

That holds for a new conversion, for a folder that CTranslate2's own converter wrote, for one that
the first release stored, and for a wrapped engine. `make families` does the first for every family.
"""

import copy
import json
import shutil
import sys

import ctranslate2
import numpy as np
import pytest
import transformers

import ct2stream
from ct2stream import ModelLoadError
from ct2stream.convert.faults import likely_faults
from ct2stream.convert.job import Source
from ct2stream.convert.weights import copy_with, read_contents
from tests.helpers import run

pytest.importorskip("torch")

from converters.compare import errors_over_context, logprob_errors, reference
from converters.tiny_families import build
from ct2stream.convert.official import convert_officially

# What the official converter gets wrong, and the context in which it can be made right.
CASES = {
    "Gemma 4": 256,
    "Mistral, with a window": 256,
    "Phi-3, with a window": 256,
    "Qwen2, with a window": 256,
    "Qwen3, with a window": 256,
    "T5Gemma": 48,
    "T5Gemma 2": 24,
    "Phi-3, LongRoPE": 128,
    "Falcon, with its own RoPE base": 256,
    "Llama, GELU": 256,
    "GPT-NeoX, linear RoPE": 256,
}
# With heads of two sizes, Gemma 4 is beyond the official converter as it comes.
CHANGES = {"Gemma 4": {"global_head_dim": 16}}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CT2STREAM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a family's tiny model, and the folder that ct2-transformers-converter makes of it."""
    root = tmp_path_factory.mktemp("families")

    def make(name):
        source, folder = root / name / "source", root / name / "converted"
        if not folder.exists():
            build(name, source, **CHANGES.get(name, {}))
            ctranslate2.converters.TransformersConverter(str(source)).convert(str(folder))
        return source, folder

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)  # the converter spends most of its time there
        yield make


def with_tokenizer(source, folder, output, **manifest):
    shutil.copytree(folder, output)
    for path in source.glob("tokenizer*"):
        shutil.copy(path, output)
    if manifest:  # as the release wrote it
        manifest = {"format": 1, "source": str(source), "converter": "official", **manifest}
        (output / "ct2stream.json").write_text(json.dumps(manifest))
    return output


def convert(source, output, quantization="float32"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    asked = Source(source.name, None, quantization, False, False)
    return convert_officially(asked, source, tokenizer, output, quantization)


def assert_exact(model, source, context):
    original = reference(source)
    errors, cached = errors_over_context(model, original)
    assert model.context_length == context and max(errors) < 2e-4
    return cached


@pytest.mark.parametrize(("name", "context"), CASES.items())
def test_the_official_tool_s_folder(made, load, name, context):
    source, folder = made(name)
    before = (folder / "model.bin").read_bytes()
    cached = assert_exact(load(folder, tokenizer=source, threads=1), source, context)
    assert cached or name.startswith("T5")
    assert (folder / "model.bin").read_bytes() == before
    if context < 256:
        with pytest.raises(ValueError, match=f"at most {context} .* (sliding window|LongRoPE)"):
            load(folder, tokenizer=source, context_length=context + 1)
    else:
        assert load(folder, tokenizer=source, context_length=999).context_length == 999


@pytest.mark.parametrize("name", ["Qwen2, with a window", "Falcon, with its own RoPE base"])
def test_a_stored_conversion_is_held_against_its_source(made, load, name, tmp_path, caplog):
    source, folder = made(name)
    family = json.loads((source / "config.json").read_text())["model_type"]
    stored = with_tokenizer(source, folder, tmp_path / "stored", family=family, context_length=256)
    assert_exact(load(stored), source, 256)
    (patched,) = ct2stream.cached_models()
    assert str(patched.path) in caplog.text and ct2stream.verify_model(patched.path)
    caplog.clear()
    load(stored)
    assert not caplog.records and ct2stream.remove_cached_model(str(stored)) == [patched]

    manifest = stored / "ct2stream.json"
    manifest.write_text(manifest.read_text().replace(str(source), str(tmp_path / "gone")))
    load(stored)
    assert "may lack a sliding window or a RoPE setting" in caplog.text


@pytest.mark.parametrize(
    ("name", "context"),
    [("Gemma 4", 256), ("Mistral, with a window", 256), ("Phi-3, LongRoPE", 128)],
)
def test_faults_that_show_in_the_weights_need_no_source(made, load, name, context, tmp_path):
    source, folder = made(name)
    alone = with_tokenizer(source, folder, tmp_path / "alone")
    assert_exact(load(alone, context_length=context), source, context)


def test_with_no_original_a_phi_3_ends_before_any_window_that_it_may_have_lost(
    made, load, tmp_path, caplog
):
    source, folder = made("Phi-3")
    alone = with_tokenizer(source, folder, tmp_path / "alone")
    assert load(alone).context_length == 2047 and "Name it with tokenizer=" in caplog.text
    with pytest.raises(ValueError, match=r"at most 2047 .* perhaps a sliding window.* tokenizer="):
        load(alone, context_length=3000)
    assert load(alone, tokenizer=source, context_length=3000).context_length == 3000


def test_a_window_is_left_alone_within_it_or_if_no_copy_can_be_made(made, load, tmp_path, caplog):
    source, folder = made("Mistral, with a window")
    assert_exact(load(folder, tokenizer=source, context_length=48), source, 48)
    assert not (tmp_path / "cache").exists()
    (tmp_path / "cache").write_text("a file is in the way")
    assert load(folder, tokenizer=source).context_length == 48 and "ends at 48" in caplog.text
    with pytest.raises(ModelLoadError, match="Cannot write"):
        load(folder, tokenizer=source, context_length=256)


def test_a_stored_direct_mistral_had_its_window_in_its_context_alone(made, load, tmp_path):
    source, folder = made("Mistral, with a window")
    manifest = {"converter": "direct", "family": "mistral", "context_length": 48}
    stored = with_tokenizer(source, folder, tmp_path / "stored", **manifest)
    scopes = ["decoder", *(f"decoder/layer_{i}/self_attention" for i in (0, 1))]
    no_windows = {f"{scope}/sliding_window": np.int32(0) for scope in scopes}
    copy_with(folder / "model.bin", stored / "model.bin", no_windows)
    assert load(stored).context_length == 48
    assert_exact(load(stored, context_length=200), source, 200)
    (stored / "ct2stream.json").write_text(json.dumps({"format": 1, **manifest}))
    with pytest.raises(ValueError, match="at most 48"):
        load(stored, context_length=200)


def test_another_model_s_configuration_mends_nothing(made, load, tmp_path):
    source, folder = made("Qwen2")
    other, _ = made("Mistral, with a window")
    assert_exact(load(folder, tokenizer=other, context_length=256), source, 256)


@pytest.mark.parametrize("name", ["Llama, GELU", "GPT-NeoX, linear RoPE", "Gemma 4"])
def test_a_new_int8_conversion_is_right(made, name, tmp_path):
    deep = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    build(name, tmp_path / "in", **(deep if name == "Gemma 4" else {"num_hidden_layers": 3}))
    length, limit, loss = convert(tmp_path / "in", tmp_path / "out", "int8")
    assert (length, limit) == (256, None) and 0 < loss < 0.2
    convert(tmp_path / "in", tmp_path / "exact")
    tokens = [json.loads((tmp_path / "out" / "vocabulary.json").read_text())[4:204]]
    engines = (
        ctranslate2.Generator(str(tmp_path / n), compute_type="float32") for n in ("out", "exact")
    )
    rounded, exact = (np.array(engine.score_batch(tokens)[0].log_probs) for engine in engines)
    assert 0 < np.abs(rounded - exact).mean() < 0.15
    stored, checked = (read_contents(tmp_path / n / "model.bin") for n in ("out", "exact"))
    assert stored.settings == checked.settings


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("GPT-2", {"scale_attn_by_inverse_layer_idx": True, "n_layer": 3}, "disagrees"),
        ("Llama", {"hidden_act": "relu2"}, "the activation relu2"),
        ("GPT-NeoX", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn RoPE scaling"),
    ],
)
def test_what_cannot_be_patched_is_refused_even_in_int8(made, name, changes, cause, tmp_path):
    build(name, tmp_path / "in", **changes)
    with pytest.raises(ModelLoadError, match=cause):
        convert(tmp_path / "in", tmp_path / "out", "int8")


def test_a_folder_from_which_the_official_tool_left_out_the_experts_is_refused(made, load):
    source, folder = made("Gemma 4 26B-A4B")
    with pytest.raises(ModelLoadError, match="a mixture of experts"):
        load(folder, tokenizer=source)


def test_longrope_holds_when_the_engine_s_table_grows(made, load):
    source, folder = made("Phi-3, LongRoPE from 2,100")
    model, prompt = load(folder, tokenizer=source), [4 + i % 300 for i in range(2060)]
    result = model.generate(prompt, max_tokens=8, logprobs=True).result()
    assert model.context_length == 2100
    assert max(logprob_errors(reference(source), prompt, result)) < 2e-4


def test_alibi_ends_where_the_engine_s_table_does(made, load):
    source, folder = made("BLOOM")
    with pytest.raises(ValueError, match=r"at most 2048 .* ALiBi"):
        load(folder, tokenizer=source, context_length=3000)


def wrap(folder, tokenizer, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    kind = ctranslate2.Translator if "T5" in str(folder) else ctranslate2.Generator
    engine = kind(str(folder), intra_threads=1)
    return ct2stream.wrap_sync(engine, tokenizer, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_wrapped_engine_ends_at_its_fault_or_is_refused(made, name):
    source, folder = made(name)
    if "RoPE" in name or "GELU" in name or name == "T5Gemma":
        with pytest.raises(
            ModelLoadError, match=r"(RoPE|rope_theta|gelu|scalar).*ct2stream.load patches"
        ):
            wrap(folder, source)
        return
    context = min(CASES[name], 48)
    with wrap(folder, source) as model:
        assert_exact(model, source, context)
    with pytest.raises(ValueError, match=f"at most {context} .* sliding window"):
        wrap(folder, source, context_length=200)


def test_the_official_tool_s_qwen3_5_is_loaded_and_wrapped_as_it_is(made, load):
    source, folder = made("Qwen3.5, from an image model")
    assert assert_exact(load(folder, tokenizer=source, threads=1), source, 256)
    with wrap(folder, source, context_length=256) as model:
        assert assert_exact(model, source, 256)
    assert not ct2stream.cached_models()


def test_a_wrapped_engine_of_unknown_make_caches_no_prefix(made, tmp_path):
    """With one, the process would abort. So this runs in another."""
    source, folder = made("Mistral, with a window")
    program = """if True:
        import sys; sys.modules["torch"] = None
        import asyncio, ctranslate2, ct2stream, transformers
        async def main(folder, file):
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="</s>")
            async with ct2stream.wrap(ctranslate2.Generator(folder), tokenizer) as model:
                await model.prefill(shared := list(range(4, 200)))
                for last in range(4, 7):
                    result = await model.generate(shared + [last] * 9, max_tokens=3).result()
                    print(result.usage.cached_tokens)
        asyncio.run(main(*sys.argv[1:]))"""
    done = run(sys.executable, "-c", program, folder, source / "tokenizer.json")
    assert (done.returncode, done.stdout) == (0, "0\n0\n0\n"), done.stderr


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, 4096),
        ({"model_type": "gpt_neox", "rotary_emb_base": 10000}, None),
        ({"model_type": "gpt_neox", "rotary_emb_base": 500}, 0),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}}, 512),
        ({"model_type": "gemma", "hidden_act": "gelu"}, None),
        ({"model_type": "gemma", "sliding_window": 64}, None),
        ({"model_type": "gemma2", "sliding_window": 64}, None),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 168, "rope_scaling": LINEAR}, None),
        ({"model_type": "bloom"}, 2048),
    ],
)
def test_an_older_config_reads_as_transformers_reads_it(config, limit):
    config = {**config, "num_hidden_layers": 2, "max_position_embeddings": 512}
    completed = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    for form in (config, completed):
        assert min((fault.limit for fault in likely_faults(form)), default=None) == limit


def test_a_gemma_3_folder_ends_its_turn_and_tells_of_its_context(load, tmp_path, caplog):
    source, folder = tmp_path / "in", tmp_path / "out"
    build("Gemma 3", source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(source)
    ctranslate2.converters.TransformersConverter(str(source)).convert(str(folder))
    assert json.loads((folder / "config.json").read_text())["eos_token"] == "<end_of_turn>"
    model = load(folder, tokenizer=source)
    assert model.context_length == 256 and not caplog.records

    # Give that name to a token that the model is known to say.
    said = model.generate([5, 6, 7], max_tokens=9).result().token_ids[0]
    name = json.dumps(tokenizer.convert_ids_to_tokens(said))
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"<end_of_turn>"', name))
    model = load(with_tokenizer(source, folder, tmp_path / "alone"))
    result = model.generate([5, 6, 7], max_tokens=9).result()
    assert (result.finish_reason, result.text) == ("stop", "")
    assert model.context_length == 2048 and "context_length=" in caplog.text
