"""Language tokens steer a translation model, and never show."""

import json
import shutil

import ctranslate2
import pycountry
import pytest
import tokenizers
import torch
import transformers
from transformers.models.m2m_100 import tokenization_m2m_100
from transformers.models.mbart50 import tokenization_mbart50
from transformers.models.nllb import tokenization_nllb

import ct2stream
from converters.tiny_families import build
from ct2stream.translation.languages import Side
from tests.convert.test_direct import BART, expected
from tests.convert.test_direct_models import pieces
from tests.helpers import wait_for
from tests.tiny import write_tiny_t5

LANGUAGES = ["eng_Latn", "deu_Latn", "fra_Latn"]
TEXT = "the type of an object"
CODES = {
    "nllb": tokenization_nllb.FAIRSEQ_LANGUAGE_CODES,
    "m2m100": tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"],
    "mbart50": tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES,
    "marian": "cmn cmn_Hant cmn_Hans yue_Hans ara_Latn ara pt pt_BR pt_PT ind jpn_Hira jpn".split(),
}


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    trained = tokenizers.SentencePieceBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trained.train_from_iterator([TEXT, tokenizers.__doc__ or "", ct2stream.__doc__], 99, 1, special)
    tokenizer = transformers.NllbTokenizer(trained.get_vocab(), [], extra_special_tokens=LANGUAGES)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.M2M100Config(
        vocab_size=len(tokenizer),
        d_model=32,
        init_std=0.4,
        max_position_embeddings=64,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
    )
    torch.manual_seed(0)
    reference = transformers.M2M100ForConditionalGeneration(config).eval()
    folder = tmp_path_factory.mktemp("nllb")
    reference.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ct2stream.convert_model(folder, quantization="float32"), tokenizer, reference


def test_pairs_of_languages_in_one_batch(load, nllb):
    folder, tokenizer, reference = nllb
    model = load(folder)
    pairs = [("eng_Latn", "deu_Latn"), ("fra_Latn", "deu_Latn"), ("deu_Latn", "fra_Latn")]
    options = {"max_tokens": 8, "logprobs": True}
    streams = [model.generate(TEXT, source_lang=a, target_lang=b, **options) for a, b in pairs]
    for (source, target), stream in zip(pairs, streams, strict=True):
        tokenizer.src_lang = source
        output = reference.generate(
            **tokenizer(TEXT, return_tensors="pt"),
            forced_bos_token_id=tokenizer.convert_tokens_to_ids(target),
            max_new_tokens=9,
            output_logits=True,
            return_dict_in_generate=True,
        )
        result = stream.result()
        assert result.token_ids == output.sequences[0, 2:].tolist()
        best = [step.log_softmax(-1).max().item() for step in output.logits[1:]]
        assert result.logprobs == pytest.approx(best, abs=1e-3)
        assert target not in result.text
    with pytest.raises(ValueError, match="languages: deu_Latn, eng_Latn, fra_Latn"):
        model.generate(TEXT, target_lang="German")
    with pytest.raises(ct2stream.ContextLengthError):
        model.generate(TEXT * 9).result()


def test_a_translation_is_scored_after_its_language_token(load, nllb):
    folder, tokenizer, _ = nllb
    languages = {"source_lang": "eng_Latn", "target_lang": "fra_Latn"}
    reply = load(folder).generate(TEXT, max_tokens=8, logprobs=True, **languages).result()
    with ct2stream.wrap_sync(ctranslate2.Translator(str(folder)), tokenizer) as wrapped:
        for model in (load(folder), wrapped):
            (score,) = model.score(TEXT, [reply.token_ids], **languages)
            assert score.is_greedy and score.logprobs == pytest.approx(reply.logprobs, abs=1e-4)
            (first,) = model.score(TEXT, [reply.token_ids[:1]], **languages)
            assert first.logprob == pytest.approx(reply.logprobs[0], abs=1e-4)


def test_a_model_with_no_start_token_scores_its_own_reply(load, tmp_path):
    build("mBART", tmp_path)
    model = load(tmp_path, quantization="float32")
    reply = model.generate([9, 8, 2], max_tokens=8, logprobs=True).result()
    for count in (1, 8):
        (score,) = model.score([9, 8, 2], [reply.token_ids[:count]])
        assert score.logprobs == pytest.approx(reply.logprobs[:count], abs=1e-4)


def test_a_reply_that_ends_at_once_keeps_its_end_token(load, tmp_path):
    """mBART has no start token of its own, and is started with the end token."""
    build("mBART", tmp_path)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    reference.final_logits_bias[0, 2] = 20
    reference.save_pretrained(tmp_path)
    result = load(tmp_path, quantization="float32").generate([9, 8, 2]).result()
    assert (result.token_ids, result.finish_reason) == ([2], "stop")


def test_the_models_own_ban_on_repeats_holds(load, nllb, tmp_path):
    """Without it, BART's summarizers may write nothing but their start token."""
    folder, tokenizer, reference = nllb
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"no_repeat_ngram_size": 2}')
    model, ids = load(tmp_path / "model"), tokenizer.encode(TEXT)
    banned, free = (
        reference.generate(torch.tensor([ids]), max_new_tokens=21, no_repeat_ngram_size=size)
        for size in (2, 0)
    )
    options = {"max_tokens": 20, "target_prefix": ""}  # as the reference, with no language
    assert model.generate(ids, **options).result().token_ids == banned[0, 1:21].tolist()
    unbanned = model.generate(ids, no_repeat_ngram_size=0, **options).result()
    assert unbanned.token_ids == free[0, 1:21].tolist() != banned[0, 1:21].tolist()


@pytest.mark.anyio
async def test_a_wrapped_translator(load, nllb):
    folder, tokenizer, _ = nllb
    options = {"source_lang": "eng_Latn", "target_lang": "fra_Latn", "max_tokens": 8}
    async with ct2stream.wrap(ctranslate2.Translator(str(folder)), tokenizer) as model:
        result = await model.generate(TEXT, target_prefix="the", **options).result()
    assert result.text.startswith("the")
    assert result.text == load(folder).generate(TEXT, target_prefix="the", **options).result().text


@pytest.mark.parametrize(
    ("model", "pairs"),
    [
        ("nllb", "DE:deu_Latn zh:zho_Hans zh-Hans:zho_Hans zh-TW:zho_Hant pt-BR:por_Latn"),
        ("nllb", "ar:arb_Arab ko-KR:kor_Hang no:nob_Latn nn:nno_Latn fa:pes_Arab ps:pbt_Arab"),
        ("nllb", "tl:tgl_Latn tw:twi_Latn ak:aka_Latn qu:quy_Latn iw:heb_Hebr la: sr-Latn: xx:"),
        ("m2m100", "zh-Hans:zh zh-Hant: nb:no nn: fil:tl deu_Latn:de es-419:es ns:ns German:"),
        ("mbart50", "en:en_XX pt-BR:pt_XX zh:zh_CN ar:ar_AR da:"),
        ("marian", "zh:cmn_Hans zh-Hant:cmn_Hant ar:ara pt:pt pt-br:pt_BR pt-AO:pt ja:jpn ms:"),
    ],
)
def test_a_usual_code_leads_to_the_models_own(model, pairs):
    side, wanted = Side("target_lang", CODES[model]), dict(p.split(":") for p in pairs.split())
    assert {code: side.find(code) or "" for code in wanted} == wanted


@pytest.mark.parametrize("model", CODES)
def test_every_language_is_listed_by_a_code_that_leads_to_it(model):
    side = Side("target_lang", CODES[model])
    assert sorted(map(side.find, side.listed())) == sorted(CODES[model])


def test_every_language_of_nllb_that_has_two_letters_is_known_by_them():
    side, own = Side("target_lang", CODES["nllb"]), {code[:3] for code in CODES["nllb"]}
    table = [one for one in pycountry.languages if hasattr(one, "alpha_2") and one.alpha_3 in own]
    assert [side.find(one.alpha_2)[:3] for one in table] == [one.alpha_3 for one in table]
    assert len(table) > 100


def sent(model, **options):
    """What a translation's one sentence comes to, token for token."""
    results = []
    stop = model.on_result(results.append)
    model.translate(TEXT, max_tokens=6, **options).result()
    wait_for(lambda: results)
    stop()
    return results[0].token_ids


def test_nllb_needs_a_target(load, nllb):
    model = load(nllb[0])
    assert model.languages == {"de": ["en", "fr"], "en": ["de", "fr"], "fr": ["de", "en"]}
    for options in ({}, {"source_lang": "de"}, {"prefix": "deu_Latn "}):
        with pytest.raises(ValueError, match=r"needs target_lang\. Give one of: de, en, fr"):
            model.translate(TEXT, **options)
    own = {"source_lang": "fra_Latn", "target_lang": "deu_Latn", "min_tokens": 1, "max_tokens": 6}
    right = model.generate(TEXT, **own).result().token_ids
    assert sent(model, source_lang="fr-CA", target_lang="de") == right


def test_generate_needs_a_target_too(load, nllb, tmp_path):
    folder, tokenizer, _ = nllb
    model = load(folder)
    for prompt, options in [(TEXT, {}), (TEXT, {"source_lang": "deu_Latn"}), ([4, 9, 2], {})]:
        with pytest.raises(ct2stream.PromptError, match=r"needs target_lang.* deu_Latn, eng"):
            model.generate(prompt, **options).result()
    right = model.generate(TEXT, target_lang="deu_Latn", max_tokens=6).result().token_ids
    german = tokenizer.convert_tokens_to_ids("deu_Latn")
    result = model.generate(TEXT, target_prefix="deu_Latn", max_tokens=7).result()
    assert result.token_ids == [german, *right]
    shutil.copytree(folder, tmp_path / "model")
    settings = json.dumps({"forced_bos_token_id": german})
    (tmp_path / "model" / "generation_config.json").write_text(settings)
    model = load(tmp_path / "model")
    assert model.generate(TEXT, max_tokens=6).result().token_ids == right
    assert sent(model) == sent(model, target_lang="de")


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_takes_the_languages_that_its_tokenizer_names(load, tmp_path):
    spm, vocabulary = pieces(tmp_path, ["</s>", "<unk>"], [">>cmn_Hans<<", ">>ara<<", "<pad>"])
    tokenizer = transformers.MarianTokenizer(spm, spm, vocabulary, source_lang="mul")
    ids = dict.fromkeys(["pad_token_id", "decoder_start_token_id"], len(tokenizer) - 1)
    config = transformers.MarianConfig(**BART, **ids, vocab_size=len(tokenizer), init_std=0.4)
    torch.manual_seed(0)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model", quantization="float32")
    assert model.languages == {"mul": ["ar", "zh"]}
    chinese = sent(model, source_lang="de", target_lang="zh")
    assert chinese == sent(model, prefix=">>cmn_Hans<< ") != sent(model, target_lang="ar")
    own = model.generate(f">>cmn_Hans<< {TEXT}", min_tokens=1, max_tokens=6)
    assert own.result().token_ids == chinese
    with pytest.raises(ct2stream.PromptError, match=r"needs target_lang.* ara, cmn_Hans"):
        model.generate(TEXT).result()
    for options, cause in [({"prefix": "a"}, "needs"), ({"source_lang": "xx"}, "'xx' is not")]:
        with pytest.raises(ValueError, match=cause):
            model.translate(TEXT, **options)
    tokenizer.source_lang = "zho"
    model = load(tmp_path / "model", quantization="float32", tokenizer=tokenizer)
    assert sent(model, source_lang="zh-Hant", target_lang="zh") == chinese
    with pytest.raises(ValueError, match=r"source_lang 'de' is not .* one of: zh"):
        model.translate(TEXT, source_lang="de", target_lang="ar")


def test_madlad_is_told_by_a_prefix(load, tmp_path):
    path = write_tiny_t5(tmp_path) / "tokenizer.json"
    saved = json.loads(path.read_text())
    for code in ("de", "zh_Hant", "translate"):  # each in place of the last merged token
        vocabulary = saved["model"]["vocab"]
        vocabulary[f"<2{code}>"] = vocabulary.pop("".join(saved["model"]["merges"].pop()))
    path.write_text(json.dumps(saved))
    model = load(tmp_path, quantization="float32")
    assert model.languages == {"de": ["zh"], "zh": ["de"]}
    chinese = sent(model, source_lang="en", target_lang="zh-TW")
    assert chinese == sent(model, prefix="<2zh_Hant> ") != sent(model, target_lang="de")
    with pytest.raises(ValueError, match="needs target_lang"):
        model.translate(TEXT)


def test_mbart50_keeps_its_start_token_though_no_file_names_its_tokenizer(load, tmp_path):
    letters = ["<unk>", "<s>", "</s>", *"\u2581abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.MBart50Tokenizer([(letter, -1.0) for letter in letters])
    sizes = {**BART, "decoder_attention_heads": 4, "vocab_size": len(tokenizer)}
    config = transformers.MBartConfig(**sizes, init_std=0.2, decoder_start_token_id=2)
    torch.manual_seed(0)
    reference = transformers.MBartForConditionalGeneration(config).eval()
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    del settings["tokenizer_class"]
    path.write_text(json.dumps(settings))
    model = load(tmp_path, quantization="float32")
    options = {"source_lang": "de_DE", "target_lang": "sl_SI", "max_tokens": 6, "logprobs": True}
    result, tokenizer.src_lang = model.generate(TEXT, **options).result(), "de_DE"
    reply = [tokenizer.convert_tokens_to_ids("sl_SI"), *result.token_ids]
    right = expected(reference, [*reply, 2], tokenizer.encode(TEXT))  # it starts with the last
    assert result.logprobs == pytest.approx(right[1:-1], abs=1e-3) and len(reply) > 3
