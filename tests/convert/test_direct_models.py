"""Models as their makers publish them, converted and streamed with torch out of reach."""

import json
import os
import pydoc_data.topics
import sys
from pathlib import Path

import ctranslate2
import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import transformers

from ct2stream import convert_model
from tests.convert.test_direct import BART, expected, reread, rewrite_config, torch
from tests.helpers import SMOL, run

PROSE = pydoc_data.topics.topics["objects"]
STREAM = """
import json, sys
import ct2stream

name, quantization, method, prompt, options = json.loads(sys.argv[1])
with ct2stream.load_sync(name, quantization=quantization, progress=False) as model:
    stream = getattr(model, method)(prompt, max_tokens=12, temperature=0, logprobs=True, **options)
    print(json.dumps(["".join(stream), stream.result().token_ids, stream.result().logprobs]))
"""


@pytest.fixture
def stream(tmp_path):
    """Gives the text, the ids and their log-probs. The converting process has no torch either."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def reply(name, prompt, quantization="float32", method="generate", **options):
        job = json.dumps([str(name), quantization, method, prompt, options])
        done = run(sys.executable, "-c", STREAM, job, env={"PYTHONPATH": path})
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return json.loads(done.stdout)

    return reply


@pytest.mark.parametrize(
    ("name", "length"),
    [("distilbert/distilgpt2", 1010), ("google/flan-t5-small", 510), ("google-t5/t5-small", 510)],
)
def test_real_weights_equal_transformers_at_the_end_of_their_context(name, length, stream):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.encode(f"summarize: {PROSE}", truncation=True, max_length=length)
    text, reply, logprobs = stream(name, ids)
    assert len(ids) == length and len(reply) > 5
    assert text.strip() == tokenizer.decode(reply, skip_special_tokens=True).strip()
    model = reread(os.path.dirname(huggingface_hub.hf_hub_download(name, "model.safetensors")))
    right = expected(model, reply if model.config.is_encoder_decoder else ids + reply, ids)
    assert logprobs == pytest.approx(right[-len(reply) :], abs=1e-3)


def test_granite_answers(stream):
    question = "What is the capital of France?"
    assert "Paris" in stream("ibm-granite/granite-4.0-350m", question, "int8", "chat")[0]


def pieces(folder, special, last=(), text=PROSE):
    """A SentencePiece model, and a vocabulary that numbers its pieces in another way."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_prefix=folder / "pieces",
        vocab_size=200,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(str(folder / "pieces.model"))
    tokens = [*special, *sorted(processor.id_to_piece(list(range(3, 200)))), *last]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    return str(folder / "pieces.model"), str(folder / "vocab.json")


def publish(model, tokenizer, folder, **more):
    """As pytorch_model.bin alone, in the format from before 2020, with that time's fields."""
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rewrite_config(folder, lambda config: config | more)
    path = folder / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    return folder


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_with_its_own_tokenizer(stream, load, tmp_path):
    (other := tmp_path / "target").mkdir()
    target_spm, target_pieces = pieces(other, [], text=PROSE[::-1])
    spm, vocabulary = pieces(tmp_path, ["</s>", "<unk>"])
    both = json.loads(Path(vocabulary).read_text()) | json.loads(Path(target_pieces).read_text())
    Path(vocabulary).write_text(json.dumps({t: i for i, t in enumerate([*both, "<pad>"])}))
    tokenizer = transformers.MarianTokenizer(spm, target_spm, vocabulary)
    pad = tokenizer.pad_token_id
    ids = {"vocab_size": pad + 1, "pad_token_id": pad, "decoder_start_token_id": pad}
    torch.manual_seed(0)
    model = transformers.MarianMTModel(
        transformers.MarianConfig(**BART, **ids, init_std=0.2)
    ).eval()
    model.final_logits_bias[0, pad] = 50  # it would win, if it were not banned
    older = {"add_bias_logits": False, "normalize_before": False, "classif_dropout": 0.0}
    older |= {"static_position_embeddings": True, "bad_words_ids": [[pad]], "num_beams": 4}
    _, reply, _ = stream(publish(model, tokenizer, tmp_path / "in", **older), "an object")
    source = tokenizer("an object", return_tensors="pt")
    right = model.generate(**source, max_new_tokens=13, bad_words_ids=[[pad]])
    assert reply == right[0, 1:13].tolist()

    loaded, words = load(tmp_path / "in", quantization="float32"), "the value of an object"[::-1]
    target = tokenizer(text_target=words, add_special_tokens=False).input_ids
    assert len(target) < len(tokenizer.tokenize(words))
    for forced in ({"target_prefix": words}, {"choices": [words]}):
        result = loaded.generate("an object", max_tokens=30, **forced).result()
        assert result.token_ids[: len(target)] == target
    assert loaded.tokenize(words) == tokenizer.encode(words)


def test_m2m100_with_its_own_tokenizer(stream, tmp_path):
    spm, vocabulary = pieces(tmp_path, ["<s>", "<pad>", "</s>", "<unk>"])
    languages = list(transformers.M2M100Tokenizer(vocabulary, spm).lang_token_to_id)
    settings = {"src_lang": "de", "additional_special_tokens": languages}
    tokenizer = transformers.M2M100Tokenizer(vocabulary, spm, **settings)
    size = max(tokenizer.lang_token_to_id.values()) + 1 + tokenizer.num_madeup_words
    torch.manual_seed(0)
    config = transformers.M2M100Config(**BART, vocab_size=size, init_std=0.2)
    model = transformers.M2M100ForConditionalGeneration(config).eval()
    folder = publish(model, tokenizer, tmp_path / "in", num_hidden_layers=2, early_stopping=True)
    _, reply, logprobs = stream(folder, "an object", source_lang="de", target_lang="fr")
    target = [tokenizer.get_lang_id("fr"), *reply]
    assert len(reply) == 12
    right = expected(model, target, tokenizer.encode("an object"))
    assert logprobs == pytest.approx(right[1:], abs=1e-3)


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2", "google/flan-t5-small"])
def test_smoothing_halves_the_error_of_int8(name):
    folder = convert_model(name, quantization="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    engine, sides = ctranslate2.Generator, [[tokenizer.tokenize(PROSE)[:200]]]
    if "t5" in name:
        source = "translate English to German: We took the train, as the old bridge was closed."
        texts = [f"{source}</s>", "Wir nahmen den Zug, da die alte Brücke geschlossen war."]
        engine, sides = ctranslate2.Translator, [[tokenizer.tokenize(text)] for text in texts]
    exact, plain, smoothed = (
        np.array(engine(str(path), compute_type=kind).score_batch(*sides)[0].log_probs)
        for path, kind in [(folder, "float32"), (folder, "int8"), (convert_model(name), "default")]
    )
    assert np.square(smoothed - exact).mean() < np.square(plain - exact).mean() / 2
