"""One bar for a download.

The Hub's client draws up to three, even when it has nothing to fetch, and its releases report
progress in different ways. So its bars are off, and this one follows the growth of its cache.
"""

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
def download_bar(name: str, folder: Path, total: int) -> Iterator[None]:
    """Show `total` bytes arrive in the folder, if there are any and this is a terminal."""
    hidden = None if total else True
    with tqdm(desc=name, total=total, unit="B", unit_scale=True, disable=hidden) as bar:
        start, ended = _size(folder), threading.Event()

        def follow() -> None:
            while not ended.wait(0.2):
                arrived = min(_size(folder) - start, total)
                bar.update(max(arrived - bar.n, 0))

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
        bar.update(total - bar.n)
