"""The published figures. They stand in results.json, and `publish` puts them in the docs."""

import json
import os
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("results.json")


def saved() -> dict[str, Any]:
    return json.loads(FILE.read_text("utf-8")) if FILE.exists() else {}


def spelled(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.{1 if cell >= 10 else 2}f}"


def markdown(header: list[str], rows: list[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(spelled, line)) + " |" for line in lines)


def print_table(header: list[str], rows: list[list[object]], name: str | None = None) -> None:
    """With SAVE_RESULTS=1 in the environment, a table that has a name replaces the saved one."""
    print("\n" + markdown(header, rows), flush=True)
    if name and os.environ.get("SAVE_RESULTS") == "1":
        cells = [[round(c, 4) if isinstance(c, float) else c for c in row] for row in rows]
        tables = saved() | {name: [dict(zip(header, row, strict=True)) for row in cells]}
        parts = (
            f" {json.dumps(key)}: [\n  " + ",\n  ".join(map(json.dumps, table)) + "\n ]"
            for key, table in sorted(tables.items())
        )
        FILE.write_text("{\n" + ",\n".join(parts) + "\n}\n", "utf-8")
