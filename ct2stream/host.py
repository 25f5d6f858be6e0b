"""The cores and memory that this process may use."""

import ctypes
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.25  # the kernel counts in hundredths
_NOTICED = 0.25  # of a core
_LOOKS, _LOOK_SECONDS = 5, 2e-4


def _limits(controller: str, name: str, root: Path) -> Iterator[list[str]]:
    """The words of a cgroup file, for this process's group and each group above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            try:
                yield (root / "sys/fs/cgroup" / controllers / folder / name).read_text().split()
            except OSError:
                continue


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, cut to the CPU affinity, a container's quota and OMP_NUM_THREADS."""
    bounds: list[float] = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        bounds.append(len(os.sched_getaffinity(0)))
    quotas = list(_limits("cpu", "cpu.max", root))
    version_1 = (_limits("cpu", f"cpu.cfs_{name}_us", root) for name in ("quota", "period"))
    quotas += [quota + period for quota, period in zip(*version_1, strict=False)]
    bounds += [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        bounds.append(int(asked))
    return max(1, math.floor(min(bounds)))


class Neighbours:
    """Watches how much of this process's processors other programs take."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._since, self._taken = time.monotonic(), self._read()
        self._free = math.inf

    def _read(self) -> float:
        times = enumerate(psutil.cpu_times(percpu=True))
        ours = [cpu for index, cpu in times if self._cpus is None or index in self._cpus]
        self._count = len(ours)
        busy = sum(cpu.user + cpu.system + getattr(cpu, "nice", 0.0) for cpu in ours)
        return float(busy) - time.process_time()

    def free_cores(self) -> float:
        """On average since the last look, or at this moment if that is more."""
        now, since = time.monotonic(), self._since
        if now - since >= _SAMPLE_SECONDS:
            before, self._since = self._taken, now
            self._taken = self._read()
            self._free = self._count - (self._taken - before) / (now - since)
            if self._free < self._count - _NOTICED:  # that load may be long over
                self._free = max(self._free, self._count - _others_running())
        return self._free


def _others_running() -> float:
    """How many threads want a processor now, besides the one that asks. Only Linux says.

    It is the least of a few looks, as our own threads are briefly awake when a request comes.
    """
    counts: list[int] = []
    with suppress(OSError):
        while len(counts) < _LOOKS and 0 not in counts:
            time.sleep(_LOOK_SECONDS)
            counts.append(int(Path("/proc/loadavg").read_bytes().split()[3].split(b"/")[0]) - 1)
    return min(counts, default=math.inf)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that are available, cut to what a container's limit leaves this process."""
    limits = [
        int(words[0])
        for name in ("memory.max", "memory.limit_in_bytes")
        for words in _limits("memory", name, root)
        if words[0].isdigit()
    ]
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed, so a process would stay as large as its peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
