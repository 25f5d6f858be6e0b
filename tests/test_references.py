"""Real models in float32 say what transformers says."""

import pytest
import torch
import transformers

import ct2stream
from tests.helpers import GPT2, SMOL, T5

TEXTS = ["The capital of France is", "def add(a, b):", "Once upon a time, in a land far away, a"]
TASKS = ["translate English to German: The house is wonderful.", "Is the sky blue? Explain."]


def expected(reference, ids, count, **options):
    output = reference.generate(
        torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, 1 if reference.config.is_encoder_decoder else len(ids) :].tolist()


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_decoders_alone_and_among_awkward_neighbours(load, name):
    model, tokenizer = (
        load(name, quantization="float32"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [*TEXTS, "The"]
    replies = [expected(reference, tokenizer.encode(text), 16) for text in texts]
    assert len(tokenizer.encode(texts[-1])) == 1
    assert [model.generate(text, max_tokens=16).result().token_ids for text in texts] == replies

    batch = model.generate_batch([*texts, "", "word " * 9000, "A cancelled one"], max_tokens=16)
    next(batch[6])
    batch[6].cancel()
    *good, empty, too_long, _ = batch.results(return_exceptions=True)
    assert [result.token_ids for result in good] == replies
    assert [r.text for r in good] == tokenizer.batch_decode(replies, skip_special_tokens=True)
    assert isinstance(empty, ct2stream.PromptError)
    assert isinstance(too_long, ct2stream.ContextLengthError)


def test_a_row_at_the_last_position_spares_its_neighbour(load):
    model = load(GPT2, quantization="float32")
    results = model.generate_batch([[262] * 1022, [262] * 1018], max_tokens=9).results()
    assert [len(result.token_ids) for result in results] == [2, 6]


def test_flan_t5(load):
    model, tokenizer = (
        load(T5, quantization="float32"),
        transformers.AutoTokenizer.from_pretrained(T5),
    )
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    replies = [expected(reference, tokenizer.encode(text), 24) for text in TASKS]
    assert model.generate(TASKS[0], max_tokens=24).result().token_ids == replies[0]
    batch = model.generate_batch([*TASKS, "", "word " * 600], max_tokens=24)
    *good, empty, too_long = batch.results(return_exceptions=True)
    assert [result.token_ids for result in good] == replies
    assert ["".join(batch[i]) for i in (0, 1)] == tokenizer.batch_decode(replies, True)
    assert isinstance(empty, ct2stream.PromptError)
    assert isinstance(too_long, ct2stream.ContextLengthError)

    start = tokenizer.encode("Dieses Haus", add_special_tokens=False)
    forced = {"decoder_input_ids": torch.tensor([[0, *start]])}
    result = model.generate(TASKS[0], target_prefix="Dieses Haus").result()
    assert result.token_ids == expected(reference, tokenizer.encode(TASKS[0]), 24, **forced)
    assert result.text.startswith("Dieses Haus")
    assert model.generate(TASKS[0], stop=" ist").result().text == good[0].text.partition(" ist")[0]
    assert not model.prefill("An encoder has no prefix to cache.")
    with pytest.raises(ValueError, match="no language tokens"):
        model.generate("Hi", target_lang="de")


def test_an_unknown_token_is_shown(load):
    model = load("google-t5/t5-small")
    result = model.generate("translate English to German: Mr Muñoz is here.").result()
    assert "Mu<unk>oz" in result.text and "</s>" not in result.text
    assert model.detokenize(model.tokenize("x < 5"), skip_special_tokens=True) == "x <unk> 5"
    smol = load(SMOL)  # it calls an end token its unknown one
    assert smol.detokenize([smol.tokenizer.unk_token_id], skip_special_tokens=True) == ""


def test_choices_that_share_a_space(load):
    capitals = {"Portugal": " Lisbon", "Iran": " Tehran", "Kenya": " Nairobi", "Peru": " Lima"}
    prompts = [f"Question: What is the capital of {country}?\nAnswer:" for country in capitals]
    batch = load(SMOL, quantization="float32").generate_batch(prompts, choices=capitals.values())
    assert [result.text for result in batch.results()] == list(capitals.values())
