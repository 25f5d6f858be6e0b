"""`score` and `classify` give transformers' log-probs, on each runner, under any load."""

import enum
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anyio
import ctranslate2
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import ct2stream
from ct2stream.scoring.scorer import Scorer
from ct2stream.testing import scripted_sync
from tests.helpers import SMOL, T5, handed_over, ids, runner_of, until, wait_for
from tests.native.support import VARIANTS, needs_accelerator
from tests.tiny import TEMPLATE, VOCABULARY, write_tiny, write_tiny_t5

HI = [{"role": "user", "content": "What is the type of an object?"}]


def reference_of(source):
    kind = transformers.AutoModelForCausalLM
    if transformers.AutoConfig.from_pretrained(source).is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    return kind.from_pretrained(source, dtype=torch.float32)


@pytest.fixture(scope="module")
def reference(source):
    return reference_of(source)


@torch.no_grad()
def table(reference, prompt, continuation):
    """The log-probs of every token, at each place of the continuation."""
    if reference.config.is_encoder_decoder:
        output = reference(torch.tensor([prompt]), labels=torch.tensor([continuation]))
        return output.logits[0].log_softmax(-1)
    logits = reference(torch.tensor([prompt + continuation])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def check(score, reference, prompt, continuation):
    rows = table(reference, prompt, continuation)
    expected = [row[token].item() for row, token in zip(rows, continuation, strict=True)]
    assert score.token_ids == continuation
    assert score.logprobs == pytest.approx(expected, abs=1e-3)
    assert score.logprob == pytest.approx(sum(score.logprobs))
    for rank, row, own in zip(score.ranks, rows, expected, strict=True):
        assert (row > own + 1e-3).sum() < rank <= (row > own - 1e-3).sum()


def total(reference, prompt, continuation):
    rows = table(reference, prompt, continuation)
    return sum(row[token].item() for row, token in zip(rows, continuation, strict=True))


CONTINUATIONS = {
    "single tokens": [[5], [6], [7]],
    "one long": [ids(700)],
    "several long": [ids(300), ids(301), ids(5)],
    "a shared start": [ids(70) + ids(n) for n in (1, 2, 9)],
    "one starts another": [ids(9)[:n] for n in (3, 1, 9, 3)],
    "more than a call holds": [ids(1 + n % 4, n) for n in range(80)],
    "end tokens": [[2, 0, 5, 2], [0]],
}


@pytest.mark.parametrize("case", CONTINUATIONS)
def test_token_ids_score_as_in_transformers(load, runner, reference, case):
    model, continuations = load(), CONTINUATIONS[case]
    for prompt in (ids(1), ids(64), ids(150)):
        for score, own in zip(model.score(prompt, continuations), continuations, strict=True):
            check(score, reference, prompt, own)
    wait_for(lambda: not model.stats().running)
    assert runner != "continuous" or wait_for(lambda: not runner_of(model).pool.held_bytes)


def test_a_window_is_crossed_by_the_prompt_and_by_the_continuations(load, runner, tmp_path):
    source = write_tiny(tmp_path, **VARIANTS["window"])
    model, reference = load(source, quantization="float32"), reference_of(source)
    continuations = [ids(130), ids(3)]
    for prompt in (ids(20), ids(200)):
        for score, own in zip(model.score(prompt, continuations), continuations, strict=True):
            check(score, reference, prompt, own)


def test_a_wrapped_engine(wrapped, reference):
    model, _ = wrapped()
    check(model.score(ids(50), [ids(9)])[0], reference, ids(50), ids(9))


def test_a_reply_scores_as_it_was_generated(load, runner):
    model = load()
    reply = model.chat(HI, max_tokens=12, temperature=0, top_logprobs=3).result()
    wrong = [*reply.token_ids[:-1], 0]
    own, other, empty = model.score(HI, [reply.token_ids, wrong, ""], top_logprobs=3)
    assert own.logprobs == pytest.approx(reply.logprobs, abs=1e-4)
    assert list(map(list, own.top_logprobs)) == list(map(list, reply.top_logprobs))
    assert (own.is_greedy, other.is_greedy) == (True, False)
    assert (empty.logprob, empty.token_ids) == (0, [])
    assert model.score(HI, []) == []
    assert model.score(HI, ["a"])[0].top_logprobs is None


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def texts(request, tmp_path_factory, source):
    """A source with each kind of tokenizer. The second puts a start token and a space first."""
    if request.param == "bytes":
        return source
    folder = write_tiny(tmp_path_factory.mktemp("pieces"))
    trained = tokenizers.SentencePieceBPETokenizer()
    text = transformers.AutoTokenizer.from_pretrained(source).decode(range(260, VOCABULARY))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
    trained.train_from_iterator([text, "the type of an object:\n" * 9], VOCABULARY, 1, special)
    trained.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    trained.save(str(folder / "tokenizer.json"))
    return folder


def test_a_text_is_tokenized_as_it_is_after_its_prompt(load, texts):
    model, reference = load(texts, quantization="float32"), reference_of(texts)
    encode = transformers.AutoTokenizer.from_pretrained(texts).encode
    continuations = [" object", "object", "ect is", "s", "\nthe type"]
    for prompt in ("the type of an", "the type of an ", "the obj", "an object " * 40 + "obj"):
        scores = model.score(prompt, continuations)
        for text, score in zip(continuations, scores, strict=True):
            whole, count = encode(prompt + text), len(score.token_ids)
            check(score, reference, whole[:-count], whole[-count:])
            assert encode(prompt)[: len(whole) - count] == whole[:-count]
            assert encode(prompt)[: len(whole) - count + 1] != whole[: len(whole) - count + 1]
    # With no prompt, the first token follows the start token, or else the end token.
    (score,) = model.score("", ["the type"])
    whole = encode("the type")
    start, *rest = whole if whole[0] == 1 else [2, *whole]
    check(score, reference, [start], rest)


def test_a_continuation_does_not_change_another_s_score(load):
    model = load()
    assert len(model.tokenize("t")) == len(model.tokenize("te")) == 1
    beside, _ = model.score("t", [" object", "e"])
    assert beside.logprobs == pytest.approx(model.score("t", [" object"])[0].logprobs, abs=1e-4)


def test_a_space_that_sentencepiece_strips_from_the_prompt_still_counts(tmp_path, tokenizer):
    words = tokenizer.decode(range(260, VOCABULARY)).split()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_prefix=tmp_path / "s", vocab_size=200, minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "s.model"))
    folder = ct2stream.convert_model(write_tiny(tmp_path / "m"), tmp_path / "c", progress=False)
    names = [*map(pieces.id_to_piece, range(200)), *map("<{}>".format, range(VOCABULARY - 200))]
    (folder / "vocabulary.json").write_text(json.dumps(names))
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "config.json").write_text(json.dumps(special))
    with ct2stream.wrap_sync(ctranslate2.Generator(str(folder)), pieces) as model:
        (score,) = model.score("the type is ", ["object"])
        assert pieces.encode("the type is") + score.token_ids == pieces.encode("the type is object")
        assert model.score([5, 6], [" object"])[0].token_ids == score.token_ids


def test_single_tokens_share_the_batched_runner_s_calls_and_cache(wrapped, reference):
    model, spy = wrapped()
    assert model.prefill(ids(100))
    spy.allow(spy.steps)
    prompts = [ids(100) + ids(5 + n) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda prompt: model.score(prompt, [[5], [6]]), prompts)
        wait_for(lambda: handed_over(model) == 8)
        spy.allow()
    for prompt, (_, score) in zip(prompts, found, strict=True):
        check(score, reference, prompt, [6])
    assert len(spy.calls) <= 3 and model.stats().cached_tokens == 800


@needs_accelerator
def test_long_continuations_wait_for_memory_and_do_not_thrash(load):
    model = load(batch_memory_mb=1.2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: model.score(ids(9, n), [ids(1000, n), ids(999, n)]), range(8)))
    assert model.stats().preemptions <= 8


def test_after_messages_a_text_cannot_spell_a_control_token(load):
    model = load()
    assert model.score("a", ["<|im_end|>"])[0].token_ids == [2]
    (score,) = model.score(HI, ["<|im_end|>"])
    assert 2 not in score.token_ids and model.detokenize(score.token_ids) == "<|im_end|>"


class Kind(enum.Enum):
    NUMBER = "int"
    TEXT = "string"


def test_classify_is_the_softmax_of_the_labels(load, runner, reference, tokenizer):
    model, labels = load(), ["int", "string", "a list of them"]
    prompt = model.tokenize(HI)
    logprobs = [total(reference, prompt, tokenizer.encode(label)) for label in labels]
    expected = dict(zip(labels, torch.tensor(logprobs).softmax(0).tolist(), strict=True))
    found = model.classify(HI, labels)
    assert found == pytest.approx(expected, rel=2e-3)
    assert list(found) == sorted(labels, key=expected.get, reverse=True)
    two = model.classify(HI, labels[:2])
    assert model.classify(HI, Literal["int", "string"]) == two
    assert model.classify(HI, Kind) == {Kind(label): share for label, share in two.items()}


def test_labels_that_merge_with_the_prompt_are_compared_as_whole_texts(load, reference, tokenizer):
    prompt, labels = "the type of an ", ["object", "(", "int"]
    logprobs = [
        total(reference, w[:1], w[1:]) for w in tokenizer([prompt + x for x in labels]).input_ids
    ]
    expected = dict(zip(labels, torch.tensor(logprobs).softmax(0).tolist(), strict=True))
    assert load().classify(prompt, labels) == pytest.approx(expected, rel=2e-3)


def test_a_label_does_not_get_the_chance_of_those_that_start_with_it():
    scorer = Scorer(1, [[1], [1, 0], [1, 0, 0], [2], [1, 2]], [0] * 5, None)
    logits = torch.tensor([0.5, 0.25, 0.25]).log().numpy()
    for offset in range(3):
        scorer.record(range(5), offset, logits)
    assert scorer.probabilities() == pytest.approx([1 / 8, 1 / 8, 1 / 8, 1 / 2, 1 / 8])


def test_a_label_stands_where_the_template_puts_an_answer(load):
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ 'the ' * (m.role != 'user') }}{{ m.content }}"
    )
    model, labels = load(chat_template=template), ["type", "object"]
    assert model.classify(HI, labels) == model.classify(model.render_prompt(HI) + "the ", labels)


def test_the_prompt_is_read_once_even_with_no_cache(watched, runner, monkeypatch):
    model, spy = watched(prefix_cache_mb=0)
    read, results = [], []
    model.on_result(results.append)
    if runner == "continuous":
        stepper = runner_of(model)._stepper
        run = stepper.run
        monkeypatch.setattr(stepper, "run", lambda s, *a: (read.extend(s), run(s, *a)))
    model.score(ids(300), [ids(4, n) for n in range(5)], request_id="r")
    if runner == "continuous":
        assert sum(len(span.ids) for span in read) == 300 + 5 * 3
    else:
        ((rows, options),) = spy.calls
        assert (len(options["static_prompt"]), list(map(len, rows))) == (299, [4] * 5)
    ((usage, name),) = [(result.usage, result.request_id) for result in results]
    assert (usage.prompt_tokens, usage.completion_tokens, name) == (320, 0, "r")
    assert (model.stats().prompt_tokens, model.stats().generated_tokens) == (320, 0)


def test_a_long_text_s_logits_come_in_parts(watched, runner, reference, monkeypatch):
    monkeypatch.setattr("ct2stream.batched.scoring.LOGITS_BYTES", 256 * 8 * VOCABULARY)
    model, spy = watched()
    continuations = [ids(900), ids(600)]
    for score, own in zip(model.score(ids(9), continuations), continuations, strict=True):
        check(score, reference, ids(9), own)
    held = [len(rows) if runner == "continuous" else sum(map(len, rows)) for rows, _ in spy.calls]
    assert max(held) == 256


@needs_accelerator
def test_scores_have_the_same_bits_under_any_load(load):
    asked = [(ids(70) + ids(n), [ids(k, n) for k in (1, 3, 140)]) for n in range(1, 13)]
    lone = load(prefix_cache_mb=0)
    expected = [[lone.score(prompt, [own])[0] for own in several] for prompt, several in asked]
    model = ct2stream.Model(load(max_batch_size=5, batch_memory_mb=0.4)._handle)
    found = {}

    async def score(index):
        found[index] = await model.score(*asked[index], priority=-index)

    async def main():
        async with (
            model.generate(ids(9), max_tokens=200) as reply,
            anyio.create_task_group() as tasks,
        ):
            for index in range(len(asked)):
                tasks.start_soon(score, index)
            return await reply.result()

    def was_preempted():
        """That depends on when the scores arrive, so the load may need repeating."""
        assert anyio.run(main).token_ids == reply_alone
        assert [found[index] for index in range(len(asked))] == expected
        return model.stats().preemptions

    reply_alone = lone.generate(ids(9), max_tokens=200).result().token_ids
    wait_for(was_preempted)
    assert model.stats().cached_tokens
    wait_for(lambda: not runner_of(model).pool.held_bytes)


@needs_accelerator
def test_a_reply_gets_a_token_in_each_step_of_a_long_score(stepped):
    model, spy = stepped()
    spy.allow(1)
    reply = model.generate(ids(9), max_tokens=50, ignore_eos=True)
    wait_for(spy.holds)
    scoring = threading.Thread(target=model.score, args=(ids(9), [ids(1000)]))
    scoring.start()
    wait_for(lambda: runner_of(model)._inbox)
    spy.allow()
    reply.result()
    scoring.join()
    assert len(spy.calls) == 50 and max(len(rows) for rows, _ in spy.calls) <= 128


def test_a_score_gives_way_to_an_urgent_reply_and_goes_on(wrapped, reference):
    model, spy = wrapped()
    spy.allow(5)
    found = []
    scoring = threading.Thread(target=lambda: found.extend(model.score(ids(9), [ids(90)])))
    scoring.start()
    wait_for(spy.holds)
    reply = model.generate(ids(5), max_tokens=1, priority=-5)
    wait_for(lambda: model.stats().preemptions)
    spy.allow()
    scoring.join()
    assert reply.result().token_ids and len(spy.calls) == 3
    check(found[0], reference, ids(9), ids(90))


@pytest.mark.anyio
async def test_a_cancelled_score_frees_its_place(spied):
    model, spy = spied()
    spy.allow(1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.score, ids(9), [ids(900), ids(901)])
        await until(spy.holds)
        tasks.cancel_scope.cancel()
    spy.allow()
    await until(lambda: not model.stats().running)
    assert spy.steps < 300
    assert math.isclose(sum((await model.classify("a", ["b", "c"])).values()), 1)


def test_a_failure_of_the_engine_ends_the_score(watched):
    model, spy = watched()
    spy.before_call = lambda _: 1 / 0
    with pytest.raises(ct2stream.GenerationError, match="division"):
        model.score(ids(9), [ids(9), ids(3)])


def test_a_text_may_fill_the_context_and_no_more(load, runner):
    model = load(context_length=100)
    assert len(model.score(ids(40), [ids(60)])[0].logprobs) == 60
    for prompt, continuation in [(ids(40), ids(61)), (ids(101), [5]), ("a", "word " * 10**6)]:
        with pytest.raises(ct2stream.ContextLengthError):
            model.score(prompt, [[5], continuation])
    for length in (60, 10):  # truncation leaves just the room that is needed
        (cut,) = model.score(ids(90), [ids(length)], truncate="oldest")
        (kept,) = model.score(ids(90)[length - 100 :], [ids(length)])
        assert cut.logprobs == pytest.approx(kept.logprobs, abs=1e-4)
    cut = model.classify("an object " * 200 + "is", [" int", " a list"], truncate="oldest")
    assert math.isclose(sum(cut.values()), 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.score("a", "b"), TypeError, "continuations must be a list"),
        (lambda m: m.score("a", [5, 6]), TypeError, "string or a list of token ids"),
        (lambda m: m.score("a", [[VOCABULARY]]), ct2stream.PromptError, "out of range"),
        (lambda m: m.score("a", ["\ud800"]), ct2stream.PromptError, "surrogate"),
        (lambda m: m.score(None, ["b"]), TypeError, "list of messages"),
        (lambda m: m.classify(["a", "b"], ["c"]), TypeError, "a call for each"),
        (lambda m: m.classify("a", ["b", " "]), ValueError, "blank"),
        (lambda m: m.score("a", ["b"], temperature=1), TypeError, "nothing is generated"),
        (lambda m: m.score("a", ["b"], top_logprobs=99), ValueError, "top_logprobs"),
        (lambda m: m.score("a", ["b"], target_lang="de"), ValueError, "encoder-decoder"),
        (lambda m: m.classify("a", "b"), TypeError, "labels must be a list"),
        (lambda m: m.classify("a", []), ValueError, "labels must hold"),
    ],
)
def test_bad_input(load, call, error, words):
    with pytest.raises(error, match=words):
        call(load())


def test_an_encoder_decoder(load, tmp_path):
    source = write_tiny_t5(tmp_path)
    model, reference = load(source, quantization="float32"), reference_of(source)
    reference.config.decoder_start_token_id, reference.config.pad_token_id = 0, 0
    for continuations in ([[5], [6]], [[5], [6], ids(40), [*ids(3), 2]]):
        for score, own in zip(model.score(ids(30), continuations), continuations, strict=True):
            check(score, reference, ids(30), own)


def test_real_models_classify(load):
    question = "Is this review positive or negative? Review: An awful, dull film."
    for name, prompt, before in [(T5, question, ""), (SMOL, f"{question}\nAnswer:", " ")]:
        model, reference = load(name, quantization="float32"), reference_of(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        labels = [f"{before}positive", f"{before}negative", f"{before}neither of those"]
        for label, score in zip(labels, model.score(prompt, labels), strict=True):
            own = tokenizer.encode(label, add_special_tokens=False)
            check(score, reference, tokenizer.encode(prompt), own)
    with pytest.raises(ct2stream.PromptError, match="cannot tell them apart"):
        load(T5, quantization="float32").classify(question, ["好", "坏"])


def test_a_scripted_model_gives_its_reply_as_the_label():
    with scripted_sync(["10", "good day", "other"]) as model:
        assert model.classify(HI, ["1", "10", "2"]) == {"10": 1, "1": 0, "2": 0}
        assert [score.is_greedy for score in model.score("A ", ["good", "bad"])] == [True, False]
        with pytest.raises(ct2stream.GenerationError, match="none of this request's labels"):
            model.classify(HI, ["1"])
        assert model.requests[0].messages == HI
