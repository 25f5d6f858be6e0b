"""Questions of four answers on one shared instruction, beside transformers in float32."""

import argparse
import asyncio
import random
import statistics
import time
from typing import Any

import ct2stream
from benchmarks.common import SMALL, apart, checkpoint
from benchmarks.results import print_table
from benchmarks.translation import sentences
from ct2stream.host import usable_cores

Question = tuple[str, list[str]]  # a whole prompt, and its answers
Run = tuple[float, list[list[float]]]  # questions a second, and each answer's log-prob
_WORDS = 3  # of an answer
_PACKED = 6  # questions in one of transformers' passes


def questions(count: int) -> tuple[str, list[Question]]:
    """The instruction, with examples; and sentences to finish, whose first answers are right."""
    texts = [text.split() for text in dict.fromkeys(sentences(2000)) if len(text.split()) >= 12]
    random.Random(0).shuffle(texts)
    starts = [f"Sentence: {' '.join(words[:-_WORDS])}\nEnding:" for words in texts]
    ends = [" " + " ".join(words[-_WORDS:]) for words in texts]
    examples = "".join(f"{starts.pop()}{ends.pop()}\n\n" for _ in range(5))
    instruction = f"Finish each sentence from the Python language reference.\n\n{examples}"
    answers = [[ends[(n + 7 * k) % len(ends)] for k in range(4)] for n in range(count)]
    return instruction, [(instruction + starts[n], answers[n]) for n in range(count)]


def ours(name: str, count: int, quantization: str, prefills: bool) -> Run:
    async def run() -> Run:
        async with ct2stream.load(name, quantization=quantization, progress=False) as model:
            await model.score("Warm", [" up"])
            (instruction, asked), start = questions(count), time.perf_counter()
            if prefills:  # or else it is shared only to the end of its last whole page
                await model.prefill(instruction)
            found = await asyncio.gather(*(model.score(*question) for question in asked))
            rate = count / (time.perf_counter() - start)
        return rate, [[score.logprob for score in scores] for scores in found]

    return asyncio.run(run())


def _open(name: str) -> tuple[Any, Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(usable_cores())
    torch.set_grad_enabled(False)
    folder = checkpoint(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([[1, 2, 3]]))
    return torch, model, transformers.AutoTokenizer.from_pretrained(folder).encode


def whole_texts(name: str, count: int) -> Run:
    """As evaluation harnesses do it: each answer after its whole prompt, a question a batch."""
    torch, model, encode = _open(name)
    asked, start, found = questions(count)[1], time.perf_counter(), []
    for prompt, answers in asked:
        before, rows = encode(prompt), list(map(encode, answers))
        longest = max(map(len, rows))
        ids = torch.tensor([before + row + [0] * (longest - len(row)) for row in rows])
        table = model(ids[:, :-1], logits_to_keep=longest).logits.log_softmax(-1)
        found.append([table[n, range(len(row)), row].sum().item() for n, row in enumerate(rows)])
    return count / (time.perf_counter() - start), found


def nothing_twice(name: str, count: int) -> Run:
    """At its best: the instruction is cached, and one mask lets answers share their question."""
    torch, model, encode = _open(name)
    (instruction, asked), start, found = questions(count), time.perf_counter(), []
    shared = len(encode(instruction.rstrip()))
    cache = model(torch.tensor([encode(instruction.rstrip())]), logits_to_keep=1).past_key_values
    for first in range(0, count, _PACKED):
        ids: list[int] = []
        sees: list[list[int]] = []  # for each token, the places of those up to it in its text
        wanted = []  # for each answer: the places whose logits predict it, and its tokens
        for prompt, answers in asked[first : first + _PACKED]:
            question = _append(ids, sees, [], encode(prompt)[shared:])
            for row in map(encode, answers):
                wanted.append((_append(ids, sees, question, row[:-1])[-len(row) :], row))
        mask = torch.zeros(len(ids), shared + len(ids), dtype=torch.bool)
        for place, seen in enumerate(sees):
            mask[place, :shared] = mask[place, [shared + other for other in seen]] = True
        kept = sorted({place for places, _ in wanted for place in places})
        logits = model(
            torch.tensor([ids]),
            attention_mask=mask[None, None],
            position_ids=torch.tensor([[shared + len(seen) - 1 for seen in sees]]),
            cache=cache,
            logits_to_keep=torch.tensor(kept),
        ).logits
        cache.crop(-len(ids))
        table = logits[0].log_softmax(-1)
        sums = [table[list(map(kept.index, places)), row].sum().item() for places, row in wanted]
        found += [sums[n : n + 4] for n in range(0, len(sums), 4)]
    return count / (time.perf_counter() - start), found


def _append(ids: list[int], sees: list[list[int]], before: list[int], more: list[int]) -> list[int]:
    for token in more:
        before = [*before, len(ids)]
        ids.append(token)
        sees.append(before)
    return before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--few", type=int, default=10, help="questions for the whole texts")
    parser.add_argument("--no-float32", action="store_true", help="leave out ct2stream's")
    args = parser.parse_args()
    contenders: dict[str, tuple[Any, ...]] = {
        "ct2stream, int8": (ours, args.questions, "int8", True),
        "ct2stream, int8, with no prefill": (ours, args.questions, "int8", False),
        "ct2stream, float32": (ours, args.questions, "float32", True),
        "transformers, nothing computed twice": (nothing_twice, args.questions),
        "transformers, whole texts": (whole_texts, args.few),
    }
    if args.no_float32:
        del contenders["ct2stream, float32"]
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(args.runs):
        for name, (function, *arguments) in contenders.items():
            runs[name].append(apart(function, args.model, *arguments))
    rates = {name: statistics.median(rate for rate, _ in each) for name, each in runs.items()}
    exact, rows = runs["transformers, nothing computed twice"][0][1], []
    for name, each in runs.items():
        pairs = list(zip(each[0][1], exact, strict=False))
        errors = [abs(a - b) for own, right in pairs for a, b in zip(own, right, strict=True)]
        same = sum(own.index(max(own)) == right.index(max(right)) for own, right in pairs)
        lead = next(iter(rates.values())) / rates[name]
        agreed = f"{same} of {len(pairs)}"
        rows.append([name, rates[name], lead, agreed, f"{statistics.mean(errors):.4f}"])
    header = ["Contender", "Questions/s", "int8's lead", "Same answer", "Mean error of a log-prob"]
    print_table(header, rows, f"scoring {args.model.rpartition('/')[2]}")


if __name__ == "__main__":
    main()
