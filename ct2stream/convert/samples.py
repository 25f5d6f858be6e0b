"""The texts that conversion uses to calibrate quantization, and to measure its loss."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Running these takes most of a conversion's time, so they are short, and as varied as possible.
_CALIBRATION = """\
The ferry left at 6:45. "Did you bring the map?" Ines asked, and her brother shook his head. They \
had crossed this water every summer since the war, but never in fog.

Enzymes lower the activation energy of a reaction, which is why its rate depends on them. Above \
about 45 °C most proteins unfold, and the rate falls again (see Figure 3).

def median(values):
    \"\"\"Return the middle value of a list.\"\"\"
    if not values:
        raise ValueError("no data")
    return sorted(values)[len(values) // 2]

How can I keep bread fresh?
1. **Freeze** it in slices.
2. Store it in paper, not plastic.

Thanks! Could you also tell me what 17 * 23 is? Sure: 17 * 23 = 391. Let x be the number of \
apples; then 3x + 2 = 14, so x = 4.

Prices rose 2.4% in March, the central bank said on Tuesday, and shares in Tokyo closed lower. \
Officials declined to comment on whether rates would be cut before the election.

{"name": "search", "arguments": {"query": "trains to Leeds", "limit": 10}}
<a href="https://example.org/index.html">Home</a>
for (int i = 0; i < n; ++i) { total += x[i]; }

La ville est calme le dimanche matin. Der Zug hatte zwanzig Minuten Verspätung. ¿Dónde está la \
biblioteca? Сегодня тепло. 今天天气很好。

Dear Sir or Madam,
I am writing to ask for a refund, as the lamp that I ordered arrived broken. Yes, I kept the \
receipt. No, it wasn't a gift. Unless otherwise agreed, the seller shall bear the cost of return.
"""
_HELD_OUT = """\
Bees find flowers by colour and by smell, and then tell the rest of the hive with a dance. Its \
angle gives the direction, and its length gives the distance.

What should I pack for a weekend in the mountains? Bring a warm jacket, good boots and plenty of \
water, because the weather can change within an hour.

class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

The old bridge was closed for the winter, so we took the train. It left at nine, and by noon we \
could see the river again, frozen far below us. "It will thaw in April," the guard told us.

In 1998 the town had 12,400 people. Since then the factory has shut, two schools have merged, and \
the council now hopes that tourists will bring the shops back to life.
"""


class Samples(NamedTuple):
    """Token ids, in many short rows, since a model treats the first token of a row specially."""

    calibration: NDArray[np.int64]
    held_out: NDArray[np.int64]
    # int4 needs more text to estimate how a layer's inputs correlate. Each item is a few rows.
    long: list[NDArray[np.int64]]


def tokenize_samples(
    tokenizer: Any,
    vocabulary_size: int,
    longest: int | None,
    int4: bool = False,
    queries: bool = False,
) -> Samples:
    """Cut the texts into rows, each with the special tokens that the tokenizer adds to any text.

    With `queries`, the held-out rows are many and very short, as those suffer most from rounding.
    """
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = whole.index(bare[0]) if bare and bare[0] in whole else 0
    before, after = whole[:start], whole[start + len(bare) :]

    def rows(text: str, count: int, length: int) -> NDArray[np.int64]:
        ids = np.resize(tokenizer.encode(text, add_special_tokens=False), (count, length))
        whole = np.array([[*before, *row, *after] for row in ids], np.int64)
        return whole[:, :longest] % vocabulary_size

    def with_chats(ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if not before:  # With no start token, a chat starts with one of the special tokens.
            special = np.array(tokenizer.all_special_ids[:4], np.int64)
            ids[: len(special), 0] = special % vocabulary_size
        return ids

    long = []
    if int4:
        text = Path(__file__).with_suffix(".txt").read_text("utf-8") + _CALIBRATION
        long = np.split(with_chats(rows(text, 28, 128)), 7)
    held_out = rows(_HELD_OUT, 96, 2) if queries else rows(_HELD_OUT, 4, 48)
    return Samples(with_chats(rows(_CALIBRATION, 18, 24)), held_out, long)
