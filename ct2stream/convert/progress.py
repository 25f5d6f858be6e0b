"""A single progress bar for a download.

The Hub's client draws up to three, even when it has nothing to download, and its releases report
progress in different ways. So its bars are turned off, and this one tracks the size of its cache.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from ct2stream.convert.job import Source


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A file is renamed once it is complete.
            size += path.lstat().st_size
    return size


@contextmanager
def download_bar(source: Source, folder: Path, sizes: list[int]) -> Iterator[None]:
    """On a terminal, show the progress of any files of these sizes as they arrive in the folder.

    Some mirrors report every size as 0. The bar then shows only how much has arrived.
    """
    from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS

    shown = sizes and source.progress and not HF_HUB_DISABLE_PROGRESS_BARS
    total, hidden = sum(sizes), None if shown else True
    with tqdm(desc=source.name, total=total, unit="B", unit_scale=True, disable=hidden) as bar:
        start, ended = _size(folder), threading.Event()

        def arrived() -> float:
            return min(_size(folder) - start, total or math.inf)

        def follow() -> None:
            while not ended.wait(0.2):
                bar.update(max(arrived() - bar.n, 0))

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
        bar.update((total or arrived()) - bar.n)
