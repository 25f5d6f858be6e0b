"""What the benchmarks share."""

import inspect
import pydoc_data.topics
import statistics

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"


def prose() -> str:
    """English that comes with Python: its language reference."""
    return "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))


def code() -> str:
    return inspect.getsource(statistics)


def print_table(header: list[str], rows: list[list[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{c:.{0 if c >= 100 else 2}f}" if isinstance(c, float) else str(c) for c in row)
        print("| " + " | ".join(cells) + " |", flush=True)
