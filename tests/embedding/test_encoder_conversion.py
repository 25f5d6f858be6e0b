"""Converted encoders against transformers, and what their conversion refuses."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

import ct2stream
from ct2stream.convert.job import Source
from tests.convert.test_direct import LENGTH, build
from tests.helpers import convert_here
from tests.tiny import write_tiny
from tests.tiny_encoders import WIDTH, text, write_json, write_modules, write_tiny_encoder

TEXTS = ["", text(3), text(9, 5).upper(), text(99)]
POOLING = ("Pooling", {"embedding_dimension": WIDTH})
MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
DENSE = {"in_features": 6 * WIDTH, "out_features": 12}
IDENTITY = "torch.nn.modules.linear.Identity"
LAST_TOKEN = [("Pooling", {**POOLING[1], "pooling_mode_lasttoken": True}), ("Normalize", None)]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """Converts in this process, which has imported transformers already."""
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)

    def load(source, quantization="float32"):
        (output := tmp_path / quantization).mkdir()
        convert_here(Source(str(source), None, quantization, False, False), source, None, output)
        return ct2stream.load_encoder_sync(output)

    return load


def forward(source, kind, limit, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager")
    with torch.no_grad():
        return [
            model(
                **tokenizer(
                    *[[part] for part in row],
                    truncation=True,
                    max_length=limit,
                    return_tensors="pt",
                )
            )[0][0].numpy()
            for row in zip(*texts, strict=True)
        ]


@pytest.mark.parametrize(
    ("family", "limit", "changes"),
    [
        ("bert", 64, {}),
        ("roberta", 62, {}),
        ("xlm-roberta", 62, {}),
        ("mpnet", 148, {"max_position_embeddings": 150}),  # past its farthest relative position
        ("distilbert", 64, {"activation": "relu", "sinusoidal_pos_embds": True}),
    ],
)
def test_a_bare_encoder_is_mean_pooled(tmp_path, converted, family, limit, changes):
    source = write_tiny_encoder(tmp_path / "source", family, **changes)
    expected = [states.mean(0) for states in forward(source, "AutoModel", limit, TEXTS)]
    with converted(source) as encoder, converted(source, "int8") as rounded:
        assert encoder.context_length == limit == encoder.count_tokens(TEXTS[-1], truncate="end")
        np.testing.assert_allclose(encoder.embed(TEXTS, truncate="end"), expected, atol=1e-4)
        np.testing.assert_allclose(rounded.embed(TEXTS, truncate="end"), expected, atol=0.2)


@pytest.mark.parametrize("family", ["mpnet", "bert", "distilbert"])
def test_a_pad_token_in_a_text_has_the_position_that_transformers_gives(
    tmp_path, converted, family
):
    source, texts = write_tiny_encoder(tmp_path / "source", family), ["a [PAD] b [PAD][PAD] c", "a"]
    expected = [states.mean(0) for states in forward(source, "AutoModel", 62, texts)]
    with converted(source) as encoder:
        np.testing.assert_allclose(encoder.embed(texts), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "limit", "changes"),
    [
        ("bert", 64, {"sbert_ce_default_activation_function": IDENTITY}),
        ("roberta", 62, {"sentence_transformers": {"activation_fn": IDENTITY}}),
        ("xlm-roberta", 62, {}),
        ("mpnet", 62, {}),
        ("distilbert", 64, {}),
    ],
)
def test_rerankers_score_and_truncate_as_transformers(tmp_path, converted, family, limit, changes):
    source = write_tiny_encoder(tmp_path / "source", family, reranker=True, **changes)
    queries = [text(2, 50), text(26, 50), text(130, 50)]
    pairs = [(query, document) for query in queries for document in TEXTS[1:]]
    kind = "AutoModelForSequenceClassification"
    logits = np.concatenate(forward(source, kind, limit, *zip(*pairs, strict=True)))
    with converted(source) as encoder:
        scores = np.concatenate([encoder.rerank(q, TEXTS[1:], truncate="end") for q in queries])
    np.testing.assert_allclose(scores, logits if changes else 1 / (1 + np.exp(-logits)), atol=1e-4)


@pytest.fixture(scope="module")
def ending(source):
    """A tokenizer that adds an end token, as Qwen3-Embedding's does."""
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left")


def test_truncating_a_huge_text_keeps_its_whitespace(tmp_path, converted, ending):
    build("qwen3", folder := tmp_path / "source", ending, vocab_size=len(ending))
    write_modules(folder, LAST_TOKEN)
    lines = "one line\n\n  and another\n" * LENGTH
    with converted(folder) as encoder:
        short, huge = encoder.embed([lines, lines * 99], truncate="end")
    np.testing.assert_allclose(huge, short, atol=1e-5)


@pytest.mark.parametrize(
    "case", ["qwen3", "qwen2", "llama tied", "mistral one key head", "gemma2", "gemma3_text"]
)
def test_a_decoder_embeds_by_its_end_token(tmp_path, converted, ending, case):
    build(case, folder := tmp_path / "source", ending, vocab_size=len(ending))
    write_modules(folder, LAST_TOKEN)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Query:"}})
    states = forward(folder, "AutoModel", LENGTH, ["Query:" + one for one in TEXTS])
    assert len(states[-1]) == LENGTH
    last = np.array([own[-1] for own in states])
    with converted(folder) as encoder, converted(folder, "int8") as rounded:
        for model, size, tolerance in [
            (encoder, 48, 1e-4),
            (encoder, 8, 1e-4),
            (rounded, 48, 0.05),
        ]:
            expected = last[:, :size] / np.linalg.norm(last[:, :size], axis=1, keepdims=True)
            vectors = model.embed(TEXTS, prompt_name="query", dimensions=size, truncate="end")
            np.testing.assert_allclose(vectors, expected, atol=tolerance)


@pytest.mark.parametrize("massive", [False, True])
def test_a_decoder_s_loss_is_that_of_the_token_that_it_pools(tmp_path, converted, ending, massive):
    """A mean over all the tokens would hide one that int8 ruins."""
    source = write_modules(write_tiny(tmp_path / "source"), LAST_TOKEN)
    ending.save_pretrained(source)
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][0] = 0
    weights["model.embed_tokens.weight"][0] *= 100
    weights["model.embed_tokens.weight"][0, 0] = 1e5 if massive else 0
    save_file(weights, source / "model.safetensors")
    with converted(source) as exact, converted(source, "int8") as rounded:
        error = 1 - exact.embed(text(9)) @ rounded.embed(text(9))
    loss = json.loads((tmp_path / "int8/ct2stream.json").read_text())["int8_loss"]
    assert (loss > 0.05) == (error > 0.05) == massive


def test_a_decoder_is_an_encoder_only_if_it_pools(tmp_path, converted):
    source = write_modules(write_tiny(tmp_path / "source"), LAST_TOKEN)
    converted(source).close()
    for folder in (source, tmp_path / "float32"):
        with pytest.raises(ct2stream.ModelKindError, match="is an encoder"):
            ct2stream.load_sync(folder, progress=False)
    write_modules(source, [("LogitScore", None)])
    with pytest.raises(ct2stream.ModelKindError, match="generates text"):
        converted(source, "int8")


def test_a_decoder_with_its_own_code_is_not_embedded_as_a_plain_one(tmp_path, converted):
    source = write_tiny(tmp_path / "source", auto_map={"AutoModel": "modeling.BothWays"})
    with pytest.raises(ct2stream.ModelLoadError, match=r"its own code.*without modules\.json"):
        converted(write_modules(source, LAST_TOKEN))


def test_a_pooled_decoder_that_cannot_embed_generates_without_its_modules(
    tmp_path, converted, tokenizer, load
):
    build("gpt2", source := tmp_path / "source", tokenizer)
    with pytest.raises(ct2stream.ModelLoadError, match=r"cannot embed.*without modules\.json"):
        converted(write_modules(source, LAST_TOKEN))
    (source / "modules.json").unlink()
    assert len(load(source).generate([5, 6], max_tokens=2, min_tokens=2).result().token_ids) == 2


def test_a_text_whose_attention_would_not_fit_is_refused(tmp_path, converted, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    monkeypatch.setattr("ct2stream.embedding.backend.free_memory", lambda: 2**29)
    source = write_tiny(tmp_path / "source", max_position_embeddings=8192)
    with converted(write_modules(source, LAST_TOKEN)) as encoder:
        with pytest.raises(ct2stream.PromptError, match=r"8192 tokens needs 1\.0 GiB"):
            encoder.embed([[5] * 8192])
        assert np.linalg.norm(encoder.embed([[5] * 8192], max_length=4096)) == pytest.approx(1)


def test_an_encoder_that_was_stored_with_no_context_limit_opens(tmp_path, converted):
    with converted(write_tiny_encoder(tmp_path / "source")) as encoder:
        expected = encoder.embed(TEXTS, truncate="end")
    manifest = json.loads((file := tmp_path / "float32/ct2stream.json").read_text())
    del manifest["context_limit"]
    write_json(file, manifest)
    with ct2stream.load_encoder_sync(file.parent, context_length=64) as encoder:
        np.testing.assert_allclose(encoder.embed(TEXTS, truncate="end"), expected, atol=1e-6)


def test_the_sentence_transformers_files_are_followed(tmp_path, converted):
    modules = [
        ("Pooling", {**POOLING[1], "pooling_mode": MODES, "include_prompt": False}),
        ("Dense", DENSE),
        ("Dense", {**DENSE, "in_features": 12, "bias": False, "activation_function": IDENTITY}),
        ("Normalize", None),
    ]
    source = write_tiny_encoder(tmp_path / "source", modules=modules)
    write_json(source / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    prompts = {"prompts": {"passage": "a a "}, "default_prompt_name": "passage"}
    write_json(source / "config_sentence_transformers.json", prompts)
    first, second = (load_file(source / f"{i}_Dense/model.safetensors") for i in (2, 3))
    expected = []
    for states in forward(source, "AutoModel", 20, ["a a " + one.lower() for one in TEXTS]):
        own, weights = states[3:], np.arange(4, len(states) + 1)
        pooled = [own[-1], own[0], own.max(0), own.mean(0), own.sum(0) / len(own) ** 0.5]
        vector = np.concatenate([*pooled, weights @ own / weights.sum()])
        vector = np.tanh(first["linear.weight"] @ vector + first["linear.bias"])
        vector = second["linear.weight"] @ vector
        expected.append(vector / np.linalg.norm(vector))
    with converted(source) as encoder:
        np.testing.assert_allclose(encoder.embed(TEXTS, truncate="end"), expected, atol=1e-4)


@pytest.mark.parametrize("truncate_dim", [8, 2 * WIDTH])
def test_a_matryoshka_model_with_empty_settings(tmp_path, converted, truncate_dim):
    """sentence-transformers cuts a vector after its modules, and does not normalize it again."""
    modules = [POOLING, ("Normalize", None)]
    source = write_tiny_encoder(tmp_path / "source", modules=modules, matryoshka_dimensions=[4])
    write_json(source / "sentence_bert_config.json", {"model_args": {}, "tokenizer_args": {}})
    prompts = {
        "prompts": {"query": "a ", "document": "", "x": None},
        "default_prompt_name": "query",
    }
    settings = {**prompts, "truncate_dim": truncate_dim}
    write_json(source / "config_sentence_transformers.json", settings)
    whole = forward(source, "AutoModel", 64, [text(3)])[0].mean(0)
    with converted(source) as encoder:
        assert encoder.dimensions == min(truncate_dim, WIDTH)
        for name in ("document", "x"):
            vector = encoder.embed(text(3), prompt_name=name)
            assert vector == pytest.approx(whole[:truncate_dim] / np.linalg.norm(whole), abs=1e-4)
        shorter = encoder.embed(text(3), prompt_name="document", dimensions=4)
        assert shorter == pytest.approx(whole[:4] / np.linalg.norm(whole[:4]), abs=1e-4)
    write_json(source / "sentence_bert_config.json", {"model_args": {"is_decoder": True}})
    with pytest.raises(ct2stream.ModelLoadError, match="sets model_args"):
        converted(source, "int8")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type to 'relative_key'"),
        ({"is_decoder": True}, "sets is_decoder"),
        (
            {"architectures": ["BertForTokenClassification"]},
            "BertForTokenClassification, has no Pooling",
        ),
        ({"reranker": True, "id2label": {"0": "no", "1": "yes"}}, "into 2 labels"),
        ({"modules": [POOLING], "model_type": "modernbert"}, "modernbert, .*These work: bert"),
        ({"family": "mpnet", "relative_attention_num_buckets": 64}, "num_buckets to 64"),
        ({"modules": [POOLING, ("LayerNorm", None)]}, "modules.json has a LayerNorm module"),
        ({"modules": [("Pooling", {**POOLING[1], "pooling_mode": "x"})]}, "pooling_mode to 'x'"),
        ({"modules": [("Pooling", {**POOLING[1], "new": 1})]}, "1_Pooling/config.json sets new"),
        ({"modules": [POOLING, ("Dense", DENSE)]}, r"linear.weight of shape \(12, 32\)"),
        ({"modules": [POOLING, ("Dense", {**DENSE, "activation_function": "a.B"})]}, "a.B"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, converted, changes, cause):
    with pytest.raises(ct2stream.ModelLoadError, match=cause):
        converted(write_tiny_encoder(tmp_path / "source", **changes))


def test_a_damaged_or_foreign_folder_is_explained(tmp_path, converted):
    converted(write_tiny_encoder(tmp_path / "source")).close()
    for name, cause in [("head.safetensors", "damaged"), ("ct2stream.json", "did not convert")]:
        (copy := shutil.copytree(tmp_path / "float32", tmp_path / name)).joinpath(name).unlink()
        with pytest.raises(ct2stream.ModelLoadError, match=cause):
            ct2stream.load_encoder_sync(copy)


def test_a_real_model_equals_transformers():
    texts = ["The cat sat on the mat.", "Héllo, 世界!", text(400)]
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(
            ct2stream.load_encoder_sync, MINILM, quantization="float32", progress=False
        )
        expected = np.array([states.mean(0) for states in forward(MINILM, "AutoModel", 256, texts)])
    with loading.result() as encoder:
        cosines = (encoder.embed(texts, truncate="end") * expected).sum(1)
    np.testing.assert_allclose(cosines / np.linalg.norm(expected, axis=1), 1, atol=1e-5)
