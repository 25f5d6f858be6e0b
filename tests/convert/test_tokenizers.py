"""Opening and copying tokenizers."""

import json
import shutil
from importlib import resources

import pytest
import tokenizers
import transformers

import ct2stream
from ct2stream.convert.tokenizer import copy_tokenizer, open_tokenizer
from tests.helpers import T5
from tests.tiny import write_tiny

TALK = [{"role": "user", "content": "Grüße, McDonald's 12345 a/b\n"}]


def facts(tokenizer):
    return (
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        len(tokenizer),
    )


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_saved_tokenizer_opens_and_copies_as_transformers_has_it(source, tmp_path, kind):
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    if kind == "unigram":
        backend = tokenizers.SentencePieceUnigramTokenizer([("<unk>", 0), ("▁a", -1)])._tokenizer
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    original.add_tokens([tokenizers.AddedToken("<think>", rstrip=True), "ing"])
    original.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    original.save_pretrained(tmp_path)
    expected = facts(transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path))
    opened = open_tokenizer(tmp_path, False, saved=True)
    copy = copy_tokenizer(opened)
    assert facts(opened) == facts(copy) == expected
    copy.add_tokens(["<new>"])
    copy.backend_tokenizer.enable_truncation(1)
    assert facts(opened) == expected


def test_a_precompiled_normalizer_is_copied():
    original = open_tokenizer(T5, False)
    assert "Precompiled" in str(original.backend_tokenizer.normalizer)
    assert facts(copy_tokenizer(original)) == facts(original)


def test_an_end_token_named_afterwards_has_its_own_id(tiny, tokenizer, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token": "ing"}))
    assert [open_tokenizer(path.parent, False, saved=True).eos_token_id] == tokenizer.encode("ing")


def test_a_copy_shares_the_vocabulary(load, tokenizer, monkeypatch):
    """Pickling one holds the GIL, and so the event loop, for up to seconds."""
    pickled = []
    monkeypatch.setattr(tokenizers.Tokenizer, "__getstate__", lambda _: pickled.append(True))
    model = load(tokenizer=tokenizer)
    assert model.chat("<|im_end|>", max_tokens=1).result().finish_reason == "length"
    assert not pickled


@pytest.mark.parametrize("saved", [True, False])
def test_any_transformers_opens_what_version_5_saved(tmp_path, saved):
    settings = write_tiny(tmp_path) / "tokenizer_config.json"
    extra = {"extra_special_tokens": ["<|im_start|>"]}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | extra))
    assert "<|im_start|>" in open_tokenizer(tmp_path, False, saved).all_special_tokens


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """A tiny Mistral whose only tokenizer is the start of a real tekken.json."""
    pytest.importorskip("mistral_common")
    pytest.importorskip("transformers.integrations.mistral.tokenizer")
    folder = write_tiny(
        tmp_path_factory.mktemp("tekken"),
        model_type="mistral",
        architectures=["MistralForCausalLM"],
        sliding_window=None,
    )
    data = json.loads((resources.files("mistral_common") / "data/tekken_240718.json").read_bytes())
    data["config"] |= {"default_vocab_size": 1000, "default_num_special_tokens": 100}
    (folder / "tekken.json").write_text(json.dumps({**data, "vocab": data["vocab"][:900]}))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


@pytest.mark.parametrize("how", ["alone", "beside tokenizer.json", "given"])
def test_tekken_gives_the_ids_of_mistral_common(load, tekken, tmp_path, how):
    theirs = transformers.MistralCommonBackend.from_pretrained(tekken)
    if how == "beside tokenizer.json":
        tekken = shutil.copytree(tekken, tmp_path / "model")
        copy_tokenizer(theirs).save_pretrained(tekken)
    model = load(tekken, tokenizer=theirs if how == "given" else None)
    assert model.tokenize(TALK[0]["content"]) == theirs.encode(TALK[0]["content"])
    assert model.tokenize(TALK) == theirs.apply_chat_template(TALK)["input_ids"]
    result = model.chat(TALK, max_tokens=5).result()
    assert result.text == theirs.decode(result.token_ids, skip_special_tokens=True)


def test_the_decoder_names_the_cure_for_a_mistral_common_tokenizer(tekken):
    with pytest.raises(TypeError, match="mistral_format=False"):
        ct2stream.TextDecoder(transformers.MistralCommonBackend.from_pretrained(tekken))
