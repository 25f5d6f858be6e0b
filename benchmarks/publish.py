"""Write the saved results into the pages' tables, and draw the README's chart from them.

A page asks for a table with a comment, `<!-- results: NAME -->`, on the line above it. With several
names, joined by ` + `, it gets all their rows under the last one's columns.
"""

import re
from pathlib import Path

from benchmarks.results import markdown, saved, spelled

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LARGE, MORE, LESS = "SmolLM2-1.7B-Instruct", "more is better", "less is better"
# The title of each, and the table, the workload and the measure of its row.
PANELS = {
    f"Perplexity over float32\n%, {LESS}": (f"perplexity {LARGE}", "Quality", "perplexity"),
    f"A lone request\ntokens/s, {MORE}": (f"serving {LARGE}", "Lone", "tokens/s"),
    f"An 800-token prompt\nseconds, {LESS}": (f"serving {LARGE}", "Long", "first token"),
    f"8 requests, 0.7 s apart\nseconds each, {LESS}": (f"serving {LARGE}", "Apart", "whole"),
    f"Peak memory\nMB, {LESS}": (f"serving {LARGE}", "Memory", "peak"),
}


def filled(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = [row for name in found[2].split(" + ") for row in saved()[name]]
        header = list(rows[-1])
        cells = [[row.get(column, "") for column in header] for row in rows]
        return f"{found[1]}{markdown(header, cells)}\n"

    return re.sub(r"(<!-- results: (.*) -->\n)(?:\|.*\n)*", table, text)


def draw_chart() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.5, 2.8), layout="constrained")
    names = list(saved()[f"serving {LARGE}"][0])[2:]
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, (table, workload, measure)) in zip(panels, PANELS.items(), strict=True):
        rows = (row for row in saved()[table] if row["Workload"] == workload)
        row = next(row for row in rows if row["Measure"].startswith(measure))
        values = [max(0, float(str(row[name]).rstrip("%"))) for name in names]
        colours = ["#1f6feb" if name.startswith("ct2stream") else "#9aa4af" for name in names]
        bars = axes.barh(names, values, color=colours)
        axes.bar_label(bars, [spelled(row[name]) for name in names], padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.35 * max(values)), ylim=(len(names) - 0.4, -0.6))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "peers.png", dpi=100)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
    draw_chart()
