"""PEFT adapters against peft's own merged model, and what is refused."""

import dataclasses
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import ct2stream
from ct2stream import ModelLoadError
from ct2stream.convert.job import Source
from tests.convert.test_direct import IDS, Engine, build, expected, reread
from tests.helpers import COMMAND, convert_here, ids, run
from tests.tiny import TEMPLATE, VOCABULARY, WIDTH, write_tiny, write_tiny_adapter
from tests.tiny_encoders import text, write_json, write_tiny_encoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")

ALL = {"target_modules": "all-linear"}
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*": 6},
    "alpha_pattern": {"0.mlp.up_proj": 30, "proj": 99, "v_proj": 1.5},
}
POOLING = {"embedding_dimension": 1, "pooling_mode": "cls"}
OFFICIAL = {"some_new_setting": 3}
# The base, the tokens that are added to it, and the adapter's configuration.
CASES = {
    "patterns": ("llama", 0, ALL | PATTERNS),
    "rslora": ("qwen3", 0, ALL | PATTERNS | {"use_rslora": True}),
    "some layers": ("qwen2", 0, {"layers_to_transform": [1], "bias": "all"}),
    "norms": ("gemma2", 0, ALL | {"modules_to_save": ["norm", "input_layernorm"]}),
    "with images": ("gemma3", 0, {"target_modules": ["q_proj", "v_proj"]}),
    "fused": ("phi3 longrope", 0, ALL),
    "tables": ("llama", 0, {"target_modules": TABLES}),
    "tied tables": ("llama tied", 0, {"target_modules": TABLES}),
    "tied LoRA": ("llama tied", 0, {"target_modules": TABLES, "ensure_weight_tying": True}),
    "tied, output": ("llama tied", 5, {"target_modules": ["lm_head"]}),
    "tied, saved output": ("llama tied", 0, {"modules_to_save": ["lm_head"]}),
    "tied, saved embeddings": ("llama tied", 0, {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("llama tied", 0, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "more tokens": ("llama tied", 5, {"modules_to_save": TABLES}),
    "more tokens, not trained": ("llama", 5, {}),
    "transposed": ("gpt2", 0, {"target_modules": ["c_attn", "c_proj", "wpe", "lm_head"]}),
    "t5": ("t5", 5, ALL | {"modules_to_save": ["lm_head"]}),
    "flan": ("t5 flan", 0, {"target_modules": ["q", "wi_0", "embed_tokens"]}),
    "flan, unused table": ("t5 flan", 0, {"target_modules": ["q", "shared"]}),
    "bart": ("bart", 0, ALL | {"bias": "lora_only"}),
    **{
        start: ("llama", 0, {"init_lora_weights": start})
        for start in ("gaussian", "orthogonal", "mica", "nora")
    },
}


def train(make_base, folder, settings, **saving):
    """Save an adapter with random weights, and give what peft merges from its files."""
    torch.manual_seed(0)
    model = peft.get_peft_model(make_base(), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn(weight.shape) * 0.1
    model.save_pretrained(folder, **saving)
    trained = peft.PeftModel.from_pretrained(make_base(), folder).eval()
    # peft's merge adds a LoRA on one table to all that are tied to it, which changes the model.
    for layer in trained.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.clone())
    return trained.merge_and_unload()


def train_case(case, folder, tokenizer, **changes):
    family, added, settings = CASES[case]
    build(family, folder / "base", tokenizer, **changes)

    def make_base():
        model = reread(folder / "base")
        if added:
            model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        return model

    return train(make_base, folder / "adapter", settings)


def converted(source, quantization="float32"):
    (output := source.with_name(f"{source.name}-{quantization}")).mkdir(exist_ok=True)
    convert_here(Source(str(source), None, quantization, False, False), source, None, output)
    return output


def assert_equal(folder, merged, converter="direct"):
    assert json.loads((folder / "ct2stream.json").read_text())["converter"] == converter
    tokens = [*IDS[:10], len(merged.get_input_embeddings().weight) - 1, *IDS[10:30]]
    assert Engine(folder).score(tokens) == pytest.approx(expected(merged, tokens), abs=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_it_equals_peft(case, tmp_path, tokenizer):
    merged = train_case(case, tmp_path, tokenizer)
    assert_equal(converted(tmp_path / "adapter"), merged)


@pytest.mark.parametrize(
    "case", ["patterns", "tied tables", "tied, saved output", "more tokens", "transposed", "t5"]
)
def test_so_does_the_official_converter(case, tmp_path, tokenizer):
    merged = train_case(case, tmp_path, tokenizer, **OFFICIAL)
    assert_equal(converted(tmp_path / "adapter"), merged, "official")


@pytest.mark.parametrize("case", ["tied tables", "tied LoRA"])
def test_a_lora_on_a_tied_table_gives_the_model_that_was_trained(case, tmp_path, tokenizer):
    train_case(case, tmp_path, tokenizer)
    unmerged = peft.PeftModel.from_pretrained(reread(tmp_path / "base"), tmp_path / "adapter")
    assert_equal(converted(tmp_path / "adapter"), unmerged.eval())


def test_a_family_of_the_official_converter_in_half_precision(tmp_path, tokenizer):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.GPTNeoXConfig(vocab_size=VOCABULARY, num_hidden_layers=3, **sizes)
    transformers.GPTNeoXForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    merged = train(lambda: reread(tmp_path / "base"), tmp_path / "adapter", ALL)
    assert_equal(converted(tmp_path / "adapter"), merged, "official")
    rounded = Engine(converted(tmp_path / "adapter", "int8")).score(IDS)
    exact, unadapted = expected(merged, IDS), expected(reread(tmp_path / "base"), IDS)
    assert np.abs(rounded - exact).mean() < np.abs(unadapted - exact).mean() / 3


def test_bart_with_more_tokens_needs_no_other_converter(tmp_path, tokenizer):
    def make_base():
        model = reread(tmp_path / "base")
        model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
        return model

    base = build("bart", tmp_path / "base", tokenizer)
    base.final_logits_bias.zero_()  # as the published ones have it
    base.save_pretrained(tmp_path / "base")
    merged = train(make_base, tmp_path / "adapter", ALL)
    assert_equal(converted(tmp_path / "adapter"), merged)


def test_a_pickled_adapter_on_a_base_that_stores_a_tied_table_twice(tmp_path, tokenizer):
    base = build("llama tied", tmp_path / "base", tokenizer)
    (tmp_path / "base/model.safetensors").unlink()
    torch.save(base.state_dict(), tmp_path / "base/pytorch_model.bin")
    settings, adapter = {"target_modules": ["q_proj", "embed_tokens"]}, tmp_path / "adapter"
    merged = train(lambda: reread(tmp_path / "base"), adapter, settings, safe_serialization=False)
    assert (adapter / "adapter_model.bin").exists()
    assert_equal(converted(adapter), merged)


def test_rounding_comes_after_the_merge(tmp_path, tokenizer):
    merged = train_case("tables", tmp_path, tokenizer)
    merged.save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    exact = expected(merged, IDS)
    ours, theirs = (
        np.abs(Engine(converted(tmp_path / name, "int8")).score(IDS) - exact).mean()
        for name in ("adapter", "merged")
    )
    unadapted = np.abs(expected(reread(tmp_path / "base"), IDS) - exact).mean()
    assert ours == pytest.approx(theirs, rel=0.3) and ours < unadapted / 3


def test_an_encoder_takes_the_adapter_s_pooling(tmp_path):
    base, adapter = write_tiny_encoder(tmp_path / "base"), tmp_path / "adapter"
    settings = {"target_modules": ["query", "dense", "word_embeddings"]}
    merged = train(lambda: transformers.AutoModel.from_pretrained(base), adapter, settings)
    pooled = write_tiny_encoder(tmp_path / "cls", modules=[("Pooling", POOLING)])
    shutil.copy(pooled / "modules.json", adapter)
    shutil.copytree(pooled / "1_Pooling", adapter / "1_Pooling")
    inputs = transformers.AutoTokenizer.from_pretrained(base)(text(9), return_tensors="pt")
    vector = merged(**inputs)[0][0, 0].detach().numpy()
    with ct2stream.load_encoder_sync(converted(adapter)) as encoder:
        assert encoder.embed(text(9)) == pytest.approx(vector, abs=1e-4)


def test_a_reranker_and_a_classifier_that_the_base_lacks(tmp_path):
    base, adapter = write_tiny_encoder(tmp_path / "base", reranker=True), tmp_path / "adapter"
    kind = transformers.AutoModelForSequenceClassification
    merged = train(lambda: kind.from_pretrained(base), adapter, ALL | {"task_type": "SEQ_CLS"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    score = merged(**tokenizer(text(3), text(9), return_tensors="pt")).logits.sigmoid().item()
    with ct2stream.load_encoder_sync(converted(adapter)) as encoder:
        assert encoder.rerank(text(3), [text(9)])[0] == pytest.approx(score, abs=1e-4)
    write_tiny_encoder(base)
    with pytest.raises(ModelLoadError, match="it adds a classifier"):
        converted(adapter)


def test_the_adapter_s_own_files_win(tmp_path):
    def opened():
        shutil.rmtree(tmp_path / "adapter-float32", ignore_errors=True)
        folder = converted(adapter)
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        generation = json.loads((folder / "generation_config.json").read_text())
        return saved.chat_template, "<new>" in saved.get_vocab(), generation["top_k"]

    base = write_tiny(tmp_path / "base", template=None, vocab_size=VOCABULARY + 1)
    (base / "chat_template.jinja").write_text(TEMPLATE)
    write_json(base / "generation_config.json", {"top_k": 1})
    adapter = write_tiny_adapter(tmp_path / "adapter", base)
    write_json(adapter / "config.json", {"model_type": "llama"})  # as some trainers leave it
    assert opened() == (TEMPLATE, False, 1)
    own = transformers.AutoTokenizer.from_pretrained(base)
    own.add_tokens(["<new>"])
    own.chat_template = None
    own.save_pretrained(adapter)
    assert opened() == (TEMPLATE, True, 1)
    settings = json.loads((adapter / "tokenizer_config.json").read_text())
    write_json(adapter / "tokenizer_config.json", settings | {"chat_template": "{{ 1 }}"})
    write_json(adapter / "generation_config.json", {"top_k": 2})
    assert opened() == ("{{ 1 }}", True, 2)
    for path in adapter.glob("tokenizer*"):
        path.unlink()
    (adapter / "chat_template.jinja").write_text("{{ 2 }}")
    assert opened() == ("{{ 2 }}", False, 2)


def test_an_adapter_with_a_vocabulary_alone_keeps_the_base_s_end_token(tmp_path, source):
    adapter = write_tiny_adapter(tmp_path / "adapter", source)
    shutil.copy(source / "tokenizer.json", adapter)
    assert transformers.AutoTokenizer.from_pretrained(converted(adapter)).eos_token == "<|im_end|>"


def test_an_adapter_beside_a_whole_model_is_left_out_with_a_warning(tmp_path, source, caplog):
    both = write_tiny_adapter(shutil.copytree(source, tmp_path / "both"), source)
    assert_equal(converted(both), reread(source))
    assert "the adapter beside it is not merged" in caplog.text


def test_the_command_needs_no_torch_and_the_cache_follows_both_folders(tmp_path, load):
    def check(model):
        merged = peft.PeftModel.from_pretrained(reread(base), adapter).merge_and_unload()
        reply = merged.generate(torch.tensor([ids(9)]), max_new_tokens=9)[0, 9:].tolist()
        assert model.generate(ids(9), max_tokens=9).result().token_ids == reply
        return tuple(reply)

    (base := tmp_path / "latest").symlink_to(write_tiny(tmp_path / "first"))
    adapter = write_tiny_adapter(tmp_path / "adapter", base)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    arguments = ["convert", adapter, "--quantization", "float32"]
    done = run(*COMMAND, *arguments, env={"PYTHONPATH": tmp_path})
    assert done.returncode == 0, done.stderr
    replies = {check(load(done.stdout.strip()))}
    write_tiny_adapter(adapter, base, lora_alpha=40)
    replies.add(check(load(adapter, quantization="float32")))
    base.unlink()
    base.symlink_to(write_tiny(tmp_path / "second", seed=1))
    replies.add(last := check(load(adapter, quantization="float32")))
    assert len(replies) == 3
    shutil.rmtree(tmp_path / "second")
    model = load(adapter, quantization="float32")
    assert tuple(model.generate(ids(9), max_tokens=9).result().token_ids) == last


@pytest.fixture
def weightless(tmp_path):
    """A refusal that came after reading the base's weights would name them."""
    (write_tiny(tmp_path / "base") / "model.safetensors").unlink()
    return tmp_path / "base"


# What the tests above apply, and what has no part in a merge.
ACCEPTED = """
    r lora_alpha rank_pattern alpha_pattern use_rslora modules_to_save bias ensure_weight_tying
    fan_in_fan_out target_modules exclude_modules layers_to_transform layers_pattern
    base_model_name_or_path revision auto_mapping peft_version inference_mode runtime_config
    lora_dropout eva_config megatron_core qalora_group_size
""".split()


def test_every_other_field_that_peft_has_is_refused_by_name(weightless, tmp_path):
    names = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert names > set(ACCEPTED)
    for name in names - set(ACCEPTED) | {"some_new_setting"}:
        adapter = write_tiny_adapter(tmp_path / "adapter", weightless, **{name: "other"})
        with pytest.raises(ModelLoadError, match=f"cannot be merged: .*{name}.*merge_and_unload"):
            converted(adapter)


Q = "base_model.model.model.layers.0.self_attn.q_proj"
FACTORS = {"lora_A.weight": (2, WIDTH), "lora_B.weight": (WIDTH, 2)}


@pytest.mark.parametrize(
    ("changes", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "sets use_dora to True"),
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights to 'pissa'"),
        ({"task_type": "SEQ_CLS"}, {}, "adds a classifier"),
        ({"r": 3}, {}, "not a matrix of its stated rank, 3"),
        ({"rank_pattern": ["q_proj"]}, {}, "sets rank_pattern"),
        ({"alpha_pattern": {"(": 2}}, {}, r"pattern '\('"),
        ({"lora_alpha": "8"}, {}, "sets lora_alpha to '8'"),
        ({}, {f"{Q}.lora_magnitude_vector": (WIDTH,)}, "has the tensor .*lora_magnitude_vector"),
        ({}, {f"{Q}.lora_B.bias": (WIDTH,)}, r"has the tensor .*lora_B\.bias"),
        ({}, {f"{Q}x.lora_A.weight": (2, WIDTH)}, r"no tensor .*q_projx\.lora_B"),
        ({}, {f"{Q}x.{n}": shape for n, shape in FACTORS.items()}, "base has no tensor .*q_projx"),
        ({}, {f"{Q}.lora_A.weight": (2, 9)}, r"does not fit its base: .*\(64, 9\)"),
        ({}, {"base_model.model.score.weight": (1, WIDTH)}, "base has no tensor score"),
        ({"base_model_name_or_path": None}, {}, "names no base model.*set base_model_name_or_path"),
        ({"base_model_name_or_path": "/home/them/llama"}, {}, "/home/them/llama.*set base_model"),
        ({"base_model_name_or_path": r"C:\models\llama"}, {}, "neither a folder.*set base_model"),
    ],
)
def test_refusals(weightless, tmp_path, changes, tensors, cause):
    adapter = write_tiny_adapter(tmp_path / "adapter", weightless, **changes)
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {name: np.ones(shape) for name, shape in tensors.items()}, path)
    with pytest.raises(ModelLoadError, match=cause):
        converted(adapter)


def test_an_adapter_s_file_is_named_in_place_of_its_folder_or_is_cut_short(tmp_path, source):
    file = write_tiny_adapter(tmp_path / "adapter", source) / "adapter_model.safetensors"
    with pytest.raises(ModelLoadError, match="is a file") as refusal:
        ct2stream.load_sync(file)
    assert str(refusal.value).endswith(f"folder, {file.parent}.")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelLoadError, match=r"damaged or incomplete.*Restore it") as refusal:
        converted(file.parent)
    assert "delete" not in str(refusal.value).lower()


def test_a_base_or_an_adapter_that_cannot_serve(tmp_path, tiny):
    quantized = write_tiny(tmp_path / "bnb", quantization_config={"quant_method": "bitsandbytes"})
    deep = write_tiny(tmp_path / "deep", num_hidden_layers=1, **OFFICIAL)
    renamed = write_tiny(tmp_path / "renamed", model_type="granite")
    weights = load_file(renamed / "model.safetensors")
    weights["table"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, renamed / "model.safetensors")
    for base, cause in [
        (renamed, "it has no tensor embed_tokens"),
        (quantized, r"is a quantized copy \(bitsandbytes\).*unquantized"),
        (tiny, "is converted already"),
        (tmp_path / "adapter", "no config.json"),
        (deep, "does not fit its base: the base has no tensor layers.1"),
    ]:
        with pytest.raises(ModelLoadError, match=cause):
            converted(adapter := write_tiny_adapter(tmp_path / "adapter", base))
    save_file({}, adapter / "adapter_model.safetensors")
    with pytest.raises(ModelLoadError, match="has no tensors"):
        converted(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(ModelLoadError, match=r"no weights: neither adapter_model\.safetensors"):
        converted(adapter)
