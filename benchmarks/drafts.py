"""A lone request to SmolLM2-135M-Instruct, with drafts and without."""

import argparse
import statistics

import ct2stream
from benchmarks.common import SMALL
from benchmarks.results import print_table

ESSAY = (
    "Write a long and detailed essay about the history of the bicycle, from the first wooden "
    "running machines to the electric bicycles of the present day, for young readers."
)
USELESS = "Preheat the oven, whisk two eggs with sugar, and fold in the flour. " * 8
CHATS = ["Why is the sky blue?", "Give me three tips for a job interview.", "What is a hash table?"]
CODE = '''def summarize(orders, tax_rate):
    """Return the number of orders, their total and the largest one."""
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] * (1 + tax_rate)
        total += amount
        if largest is None or amount > largest:
            largest = amount
    return {"count": len(orders), "total": round(total, 2), "largest": largest}
'''
TEXT = (
    "The town libary opens at nine on weekdays and at ten on Saturdays. Members may borrow up to "
    "twelve books at a time, and keep them for three weeks. A book that nobody else has asked for "
    "can be renewed twice, in person or by telephone. The reading room on the first floor is kept "
    "quiet, while the children's corner downstairs holds a story hour every Wednesday afternoon. "
    "Visitors who are not members are welcome to read the newspapers and to use the computers."
)
EDITS = {
    "rename a function": (
        f"```python\n{CODE}```\nRename this function to report. Show the whole code.",
        f"```python\n{CODE}```",
    ),
    "fix a spelling": (f"Copy this text exactly, but correct its spelling:\n\n{TEXT}", TEXT),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    # A repeated prompt would be served from the prefix cache.
    with (
        ct2stream.load_sync(SMALL, prefix_cache_mb=0) as plain,
        ct2stream.load_sync(SMALL, prefix_cache_mb=0, speculate=True) as speculating,
    ):
        rows = compare(plain, speculating, repeats)
    print_table(["Case", "Tokens", "Speed-up", "Accepted", "Rejected", "Same text"], rows, "drafts")


def compare(plain: ct2stream.SyncModel, speculating: ct2stream.SyncModel, repeats: int) -> list:
    right = plain.chat(ESSAY, max_tokens=120).result()
    speculating.chat(ESSAY, max_tokens=16).result()
    print(f"The essay's prompt has {right.usage.prompt_tokens} tokens.")
    words = right.text.split(" ")
    words[len(words) * 7 // 8] = "marmalade"
    cases = {
        "an essay, predicted from an earlier run": (plain, ESSAY, right.text, 120),
        "the same, with one wrong word": (plain, ESSAY, " ".join(words), 120),
        "the same, with a useless prediction": (plain, ESSAY, USELESS, 120),
        "a chat, speculate=True": (speculating, None, None, 120),
    }
    for name, (prompt, original) in EDITS.items():
        cases[f"{name}, the original as prediction"] = (plain, prompt, original, 160)
        cases[f"{name}, speculate=True"] = (speculating, prompt, None, 160)
    rows = []
    for name, (model, prompt, prediction, limit) in cases.items():
        pairs = []
        for repeat in range(repeats):
            question = prompt or CHATS[repeat % len(CHATS)]
            turn = -1 if repeat % 2 else 1  # each goes first in turn
            runs = [(plain, None), (model, prediction)][::turn]
            results = [m.chat(question, max_tokens=limit, prediction=p).result() for m, p in runs]
            pairs.append(results[::turn])
        paces = [[result.timings.finished for result in pair] for pair in pairs]
        counts = ("completion_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
        tokens, *drafted = (
            statistics.median_low(getattr(r.usage, c) for _, r in pairs) for c in counts
        )
        same = f"{sum(a.text == b.text for a, b in pairs)} of {repeats}"
        rows.append([name, tokens, statistics.median(a / b for a, b in paces), *drafted, same])
    return rows


if __name__ == "__main__":
    main()
