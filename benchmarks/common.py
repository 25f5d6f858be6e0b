"""What the benchmarks share."""

import inspect
import multiprocessing
import pydoc_data.topics
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"


def prose() -> str:
    """English that comes with Python: its language reference."""
    return "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))


def code() -> str:
    return inspect.getsource(statistics)


def checkpoint(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(huggingface_hub.snapshot_download(name, **patterns))


def open_generator(folder: Path, threads: int, **options: Any) -> Any:
    """A bare engine at its best.

    Loading leaves idle OpenMP threads behind for as long as its own thread lives, and with those
    around, the engine's threads sleep at each barrier instead of spinning.
    """
    import ctranslate2

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(
            ctranslate2.Generator, str(folder), intra_threads=threads, **options
        ).result()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
