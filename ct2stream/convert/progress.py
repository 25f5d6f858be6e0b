"""One bar for a download.

The Hub's client draws up to three, even when it has nothing to fetch, and its releases report
progress in different ways. So its bars are off, and this one follows the growth of its cache.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a file is renamed once it is whole
            size += path.lstat().st_size
    return size


@contextmanager
def download_bar(name: str, folder: Path, sizes: list[int]) -> Iterator[None]:
    """Show files of these sizes arrive in the folder, if there are any and this is a terminal.

    Some mirrors give no sizes. Then the total is 0, and only what has come is shown.
    """
    total, hidden = sum(sizes), None if sizes else True
    with tqdm(desc=name, total=total, unit="B", unit_scale=True, disable=hidden) as bar:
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
