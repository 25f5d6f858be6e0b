"""Replies side by side on a terminal, as they are written."""

import math
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

import ct2stream
from ct2stream.cli.terminal import harmless

_NARROWEST = 30  # the least width of a pane, in columns
_SHORTEST = 4  # the least height of a pane, in lines
_FRAME = 2  # the lines that a pane's border takes


class _Panes:
    def __init__(self, prompts: list[str]) -> None:
        self.console = Console(highlight=False)
        self._prompts = [" ".join(harmless(prompt).split()) for prompt in prompts]
        self.texts = [""] * len(prompts)
        self.notes = [""] * len(prompts)

    def _columns(self) -> int:
        rows = math.ceil(len(self.texts) / max(1, self.console.width // _NARROWEST))
        return math.ceil(len(self.texts) / rows)

    def live(self) -> Table:
        """What fits on the screen: the first panes, and the last lines of each."""
        columns, room = self._columns(), self.console.height - 1
        rows = min(math.ceil(len(self.texts) / columns), max(1, room // _SHORTEST))
        return self.grid(min(len(self.texts), rows * columns), max(1, room // rows - _FRAME))

    def grid(self, count: int, most_lines: int = 0) -> Table:
        columns = self._columns()
        width = self.console.width // columns
        table = Table.grid()
        for start in range(0, count, columns):
            row = range(start, min(start + columns, count))
            texts = [Text(harmless(self.texts[index]).strip("\n")) for index in row]
            bodies = [t.wrap(self.console, max(1, width - 2 * _FRAME))[-most_lines:] for t in texts]
            panels = [
                Panel(
                    Text("\n").join(lines),
                    title=Text(self._prompts[index], "bold", overflow="ellipsis"),
                    subtitle=Text(self.notes[index], "dim") or None,
                    border_style="blue",
                    width=width,
                    height=max(map(len, bodies)) + _FRAME,
                )
                for index, lines in zip(row, bodies, strict=True)
            ]
            table.add_row(*panels)
        return table


def show_panes(prompts: list[str], batch: ct2stream.SyncBatch) -> None:
    """Read the batch to its end. The caller reports any requests that failed."""
    panes = _Panes(prompts)
    live = Live(
        console=panes.console, get_renderable=panes.live, refresh_per_second=8, transient=True
    )
    try:
        with live, suppress(ExceptionGroup):
            for index, piece in batch:
                panes.texts[index] += piece
        for index, outcome in batch.completed():
            if isinstance(outcome, ct2stream.Result):
                tokens, seconds = outcome.usage.completion_tokens, outcome.timings.finished
                panes.notes[index] = f"{tokens} tokens, {seconds:.1f} s"
            else:
                panes.notes[index] = "failed"
    finally:
        panes.console.print(panes.grid(len(prompts)))
