"""In float32, rules give what a plain loop over transformers gives."""

import re
from collections import Counter

import llguidance
import llguidance.hf
import numpy as np
import pytest
import torch
import transformers

from tests.constraints.test_constraints import PERSON, Speller
from tests.helpers import T5, ids, lark_of

END_IDS = [0, 2]
PROMPTS = [ids(5), ids(5, 1), ids(9)]


@pytest.fixture(scope="module")
def logits_after(source):
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: reference(torch.tensor([tokens])).logits[0, -1])


def greedy(logits_after, prompt, count, change, end_ids=END_IDS):
    """`change(logits, reply)` gives the scores of each step, or None to end."""
    reply = []
    while len(reply) < count and not set(reply[-1:]) & set(end_ids):
        if (scores := change(logits_after(prompt + reply), reply)) is None:
            break
        reply.append(int(scores.argmax()))
    return reply


def masks_of(tokenizer, lark):
    """llguidance's masks, from its own reading of the tokenizer."""
    words = llguidance.hf.from_tokenizer(tokenizer, eos_token=END_IDS)

    def change(logits, reply):
        matcher = llguidance.LLMatcher(words, lark)
        assert matcher.consume_tokens(reply)
        allowed = torch.tensor(list(matcher.compute_logit_bias())) > 0
        return None if matcher.is_stopped() else logits.masked_fill(~allowed, -torch.inf)

    return change


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"[A-Za-z]{2,9}( the object [a-z]{1,8}){2}\. [^\n]{20}"},
        {"grammar": 'start: "(" item ~ 4 ")"\nitem: /[a-z]{1,6};/ | "<none>"'},
    ],
    ids=lambda constraint: next(iter(constraint)),
)
@pytest.mark.parametrize("logprobs", [False, True])  # forced tokens are skipped, or decoded
def test_greedy_under_masks(load, logits_after, tokenizer, constraint, logprobs):
    change = masks_of(tokenizer, lark_of(**constraint))
    results = load().generate_batch(PROMPTS, logprobs=logprobs, **constraint).results()
    assert [r.token_ids for r in results] == [greedy(logits_after, p, 99, change) for p in PROMPTS]


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_choice_keeps_to_its_usual_tokens(load, logits_after, tokenizer, logprobs):
    choices = [" the type of a sequence", " the type of é", " a mapping", " zero"]
    spellings = list(map(tokenizer.encode, choices))

    def change(logits, reply):
        allowed = [one[len(reply)] for one in spellings if one[: len(reply)] == reply != one]
        return (
            logits.where(torch.isin(torch.arange(len(logits)), torch.tensor(allowed)), -torch.inf)
            if allowed
            else None
        )

    prompts = [ids(5, seed) for seed in range(12)]
    results = load().generate_batch(prompts, choices=choices, logprobs=logprobs).results()
    assert [r.token_ids for r in results] == [greedy(logits_after, p, 99, change) for p in prompts]


def test_greedy_json(load, logits_after, tokenizer):
    speller = Speller(tokenizer, 2)

    def change(logits, reply):
        matcher = speller.matcher(json_schema=PERSON, end_ids=END_IDS)
        for token in reply:
            matcher.commit(token)
        allowed = torch.tensor(matcher.mask()[: len(logits)])
        return None if matcher.finished else logits.masked_fill(~allowed, -torch.inf)

    results = load().generate_batch(PROMPTS, json_schema=PERSON).results()
    assert [r.token_ids for r in results] == [greedy(logits_after, p, 512, change) for p in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": dict.fromkeys(range(3, 500), -100)},
        {"logit_bias": {**dict.fromkeys(range(400, 440), 2.5), 7: -100, 900: -3}},
        {"logit_bias": {2: 5}, "min_tokens": 6},
        {"logit_bias": {2: 5}, "ignore_eos": True},
        {"frequency_penalty": -0.6},
        {"presence_penalty": -2},
        {"logit_bias": dict.fromkeys(range(50, 54), 7), "frequency_penalty": 0.7},
        {"logit_bias": dict.fromkeys(range(50, 60), 4), "presence_penalty": 1.5},
        {"logit_bias": dict.fromkeys(range(50, 54), 7), "no_repeat_ngram_size": 2},
        {"logit_bias": dict.fromkeys(range(50, 60), 4), "repetition_penalty": 1.8},
    ],
    ids=lambda options: "+".join(options),
)
def test_bias_and_penalties(load, logits_after, options):
    def change(logits, reply):
        scores, said = logits[None], torch.tensor([reply], dtype=torch.long)
        if penalty := options.get("repetition_penalty"):
            scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(said, scores)
        if size := options.get("no_repeat_ngram_size"):
            scores = transformers.NoRepeatNGramLogitsProcessor(size)(said, scores)
        for token, bias in options.get("logit_bias", {}).items():
            scores[0, token] += bias
        for token, count in Counter(reply).items():
            scores[0, token] -= options.get("frequency_penalty", 0) * count
            scores[0, token] -= options.get("presence_penalty", 0)
        if len(reply) < options.get("min_tokens", 0):
            scores[0, END_IDS] = -torch.inf
        return scores[0]

    model, end_ids = load(), [] if "ignore_eos" in options else END_IDS
    wanted = [greedy(logits_after, prompt, 30, change, end_ids) for prompt in PROMPTS]
    results = model.generate_batch(PROMPTS, max_tokens=30, **options).results()
    assert [result.token_ids for result in results] == wanted
    assert wanted != [r.token_ids for r in model.generate_batch(PROMPTS, max_tokens=30).results()]
    if "ignore_eos" in options:
        assert any(2 in reply[:-1] for reply in wanted)


@pytest.mark.parametrize("options", [{}, {"regex": "[a-z]+ the object [a-z]+"}], ids=str)
def test_top_logprobs(load, logits_after, options):
    batch = load().generate_batch(PROMPTS, max_tokens=12, logprobs=True, top_logprobs=20, **options)
    for prompt, result in zip(PROMPTS, batch.results(), strict=True):
        steps = zip(result.token_ids, result.logprobs, result.top_logprobs, strict=True)
        for index, (token, logprob, top) in enumerate(steps):
            wanted = logits_after(prompt + result.token_ids[:index]).log_softmax(-1)
            assert logprob == pytest.approx(wanted[token].item(), abs=1e-3)
            assert list(top) == wanted.topk(20).indices.tolist()
            assert list(top.values()) == pytest.approx(wanted.topk(20).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "[0-2]{2}", "top_k": 0},
        {"regex": "[0-4]{2}", "top_k": 3, "top_p": 0.8},
        {"min_p": 0.5, "top_k": 0},
        {"logit_bias": {60: 4, 61: 5}, "frequency_penalty": 2, "top_k": 3},
    ],
    ids=str,
)
def test_the_distribution_of_two_sampled_tokens(load, logits_after, tokenizer, options):
    prompt, draws, heat = PROMPTS[0], 600, 0.8
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(heat)])
    for name, warper in [("min_p", "MinP"), ("top_k", "TopK"), ("top_p", "TopP")]:
        if options.get(name):
            warpers.append(getattr(transformers, f"{warper}LogitsWarper")(options[name]))
    masked = "regex" in options and masks_of(tokenizer, f"start: /{options['regex']}/")

    def chances(reply):
        scores = logits_after(prompt + reply)
        for token, bias in options.get("logit_bias", {}).items():
            scores[token] += bias
        scores[reply] -= options.get("frequency_penalty", 0)
        if masked and (scores := masked(scores, reply)) is None:
            return {(): 1}
        shares = warpers(None, scores[None])[0].softmax(-1)
        return {(int(token),): shares[token].item() for token in shares.nonzero()}

    wanted = {a + b: p * q for a, p in chances([]).items() for b, q in chances(list(a)).items()}
    model = load(max_queue=draws)
    batch = model.generate_batch([prompt] * draws, max_tokens=2, temperature=heat, **options)
    seen = Counter(tuple(result.token_ids) for result in batch.results())
    assert seen.keys() <= wanted.keys() and len(seen) > 2
    for reply, chance in wanted.items():
        # A right sampler fails this about once in ten million.
        assert abs(seen[reply] - draws * chance) < 5.5 * np.sqrt(draws * chance * (1 - chance)) + 5


def test_an_encoder_decoder_model(load):
    model = load(T5, quantization="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    speller, task = Speller(tokenizer, 1), "translate English to German: The house is wonderful."
    pattern = "(Ein|Mein) [A-Z][a-z]{1,9} war [a-z]{3,12}!"

    @torch.no_grad()
    def logits_after(tokens):
        source = torch.tensor([tokenizer.encode(task)])
        return reference(source, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]

    def change(logits, reply):
        matcher = speller.matcher(regex=pattern)
        for token in reply:
            matcher.commit(token)
        allowed = torch.tensor(matcher.mask()[: len(logits)])
        return None if matcher.finished else logits.masked_fill(~allowed, -torch.inf)

    result, _ = model.generate_batch([task, "Is the sky blue?"], regex=pattern).results()
    assert re.fullmatch(pattern, result.text)
    assert result.token_ids == greedy(logits_after, [0], 40, change, [1])
