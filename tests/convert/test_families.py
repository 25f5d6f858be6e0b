"""Which families are taken, and what is particular to Qwen3.5, Gemma 4, Phi-4-mini and Falcon."""

import json

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ct2stream import ModelLoadError
from ct2stream.convert import families, worker
from ct2stream.convert.job import Source
from ct2stream.convert.weights import read_contents
from tests.helpers import convert_here, runner_of

pytest.importorskip("torch")

from ctranslate2.converters.transformers import _MODEL_LOADERS
from transformers.models.auto import modeling_auto

from converters.compare import errors_over_context, logprob_errors, reference
from converters.tiny_families import FAMILIES, build
from ct2stream.convert import official

QWEN = "Qwen3.5, from an image model"


def convert(source, quantization="float32"):
    output = source.with_name(quantization)
    output.mkdir()
    convert_here(Source(source.name, None, quantization, False, False), source, None, output)
    return output


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_families_are_the_generators_in_the_engine_s_registry():
    generators = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    others = {"bert", "camembert", "roberta", "xlm-roberta", "whisper"}  # these can have a decoder
    others.add("gpt-sw3")  # a tokenizer's name: its models call themselves gpt2
    registered = {family for family, name in CONFIG_MAPPING_NAMES.items() if name in _MODEL_LOADERS}
    taken = set(filter(families.is_official, CONFIG_MAPPING_NAMES)) - set(families.REMOTE_CODE)
    assert taken == (registered & generators) - others
    assert taken <= {family for family, _ in FAMILIES.values()}, "check_families.py needs a row"


def gemma4(family="gemma4", **text):
    settings = {"hidden_size_per_layer_input": 0, "num_hidden_layers": 6, **text}
    return {"model_type": family, "text_config": {"model_type": f"{family}_text", **settings}}


def qwen3_5(**text):
    return {"model_type": "qwen3_5", "text_config": {"model_type": "qwen3_5_text", **text}}


E2B = gemma4(hidden_size_per_layer_input=256, num_kv_shared_layers=20)


@pytest.mark.parametrize(
    ("config", "quantization", "cause"),
    [
        ({"model_type": "whisper"}, None, "whisper, .*is audio.*These work.*qwen3_5,"),
        ({"model_type": "camembert"}, None, "camembert, .*is an encoder"),
        ({"model_type": "mamba"}, None, "mamba, .*no converter"),
        ({"model_type": "qwen3_5_moe"}, None, "qwen3_5_moe, .*mixture of experts"),
        ({"model_type": "mixtral"}, None, "mixtral, .*mixture of experts"),
        ({"model_type": "deepseek_v3", "n_routed_experts": 256}, None, "mixture of experts"),
        (qwen3_5(rope_parameters={"rope_type": "yarn"}), None, "no yarn RoPE scaling"),
        (qwen3_5() | {"quantization_config": {"quant_method": "fp8"}}, None, "quantized weights"),
        (qwen3_5(vocab_size=248320, hidden_size=5120), "float32", "4.7 GiB.*smaller type"),
        ({"model_type": "llama", "rope_scaling": {"long_factor": []}}, None, "no longrope RoPE"),
        (E2B, None, "embeddings for each layer and layers that share keys and values"),
        (E2B, "int4", "embeddings for each layer.*Gemma 4 .*12B or 31B"),
        (gemma4(enable_moe_block=True), None, "has a mixture of experts"),
        (gemma4("gemma4_unified", num_kv_shared_layers=2), None, "share keys and values"),
    ],
)
def test_a_refusal_needs_no_weights_and_no_tokenizer(tmp_path, config, quantization, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelLoadError, match=cause):
        worker.convert(Source("it", None, quantization, False, False), tmp_path, None, tmp_path)


def test_a_refusal_lists_only_model_types(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(ModelLoadError) as refusal:
        worker.convert(Source("it", None, None, False, False), tmp_path, None, tmp_path)
    listed = set(str(refusal.value).partition("These work: ")[2].partition(";")[0].split(", "))
    assert {"gpt_neox", "llama"} < listed <= {*CONFIG_MAPPING_NAMES, *families.REMOTE_CODE}


@pytest.mark.parametrize(
    "name", ["Qwen3.5", "Falcon 40B and 180B", "Falcon 2 11B", "Gemma 4 12B, text alone"]
)
def test_a_family_equals_transformers(name, load, tmp_path):
    build(name, source := tmp_path / "source")
    errors, cached = errors_over_context(load(convert(source), threads=1), reference(source))
    assert max(errors) < 2e-4 and cached


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As it is published: only its text_config names the token that ends a text."""
    source = tmp_path_factory.mktemp("qwen") / "source"
    build(QWEN, source, text_config=FAMILIES[QWEN][1]["text_config"] | {"eos_token_id": 3})
    (source / "generation_config.json").unlink()
    return convert(source), reference(source)


def test_qwen3_5_ends_where_its_text_config_says(qwen, load):
    assert runner_of(load(qwen[0])).config.end_ids == {2, 3}


def test_qwen3_5_restarts_exactly_under_a_schema(qwen, load):
    folder, original = qwen
    model, shared = load(folder, threads=1), list(range(4, 60))
    model.prefill(shared)
    prompts = [shared + [70] * count for count in (3, 9, 20)]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    options = {"json_schema": schema, "max_tokens": 150, "temperature": 0, "logprobs": True}
    results = model.generate_batch(prompts, **options).results()
    assert model.stats().recomputed_tokens
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.parsed) == 2 and result.usage.cached_tokens == len(shared)
        assert max(logprob_errors(original, prompt, result)) < 2e-4


def test_the_state_of_linear_attention_counts_against_the_prefix_cache(qwen, load, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    # One layer of each kind: four matrices and a convolution's inputs; four heads' keys and values.
    state, token = 4 * (4 * 16 * 24 + 160 * 4), 4 * 2 * 4 * 32
    model = load(qwen[0], prefix_cache_mb=2.5 * (state + 4 * token) / 2**20)
    assert [model.prefill([first] * 4) for first in (5, 6, 7)] == [True, True, False]
    assert model.stats().prefix_cache_mb * 2**20 == pytest.approx(
        2 * (state + 4 * token), abs=token
    )


@pytest.mark.parametrize("name", [QWEN, "Gemma 4 31B", "Phi"])
def test_the_check_before_int8_takes_only_the_first_tokens(name, load, tmp_path, monkeypatch):
    compare, sizes = official._Converter._compare, []

    def watched(converter, folder):
        sizes.append(folder.contents.shapes["decoder/embeddings/weight"][0])
        compare(converter, folder)

    monkeypatch.setattr(official, "_SHALLOW_TOKENS", 100)
    monkeypatch.setattr(official._Converter, "_compare", watched)
    build(name, source := tmp_path / "source")
    model, prompt = load(convert(source, "int8"), threads=1), list(range(300, 340))
    result = model.generate(prompt, max_tokens=20, ignore_eos=True, logprobs=True).result()
    errors = logprob_errors(reference(source), prompt, result)
    assert sizes == [100, 400] and sum(errors) / len(errors) < 0.15


@pytest.mark.parametrize("converter", ["direct", "official"])
@pytest.mark.parametrize(
    ("name", "window", "kept", "context"),
    [
        ("Phi-4-mini", 262144, False, 128),
        ("Phi-4-mini", 128, False, 128),
        ("Phi-4-mini", 127, True, 128),
        ("Phi-3", 260, True, 400),  # only a longer context than the model states reaches it
    ],
)
def test_a_window_that_no_context_reaches_is_dropped(
    load, tmp_path, converter, name, window, kept, context
):
    build(name, source := tmp_path / "source", sliding_window=window)
    if converter == "official":
        edit_config(source, unknown_setting=1)
    folder = convert(source)
    settings = read_contents(folder / "model.bin").settings
    stored = {value for key, value in settings.items() if key.endswith("/sliding_window")}
    assert stored - {0} == ({window} if kept else set())
    prompt = [4 + i % 300 for i in range(context - 8)]
    model = load(folder, context_length=context, threads=1)
    result = model.generate(prompt, max_tokens=8, ignore_eos=True, logprobs=True).result()
    assert max(logprob_errors(reference(source), prompt, result)) < 2e-4
