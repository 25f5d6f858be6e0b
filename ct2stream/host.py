"""The cores, the memory and the interpreter that this process may use."""

import ctypes
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.25  # The kernel counts CPU time in hundredths of a second.
_NOTICED = 0.25  # Other programs are noticed once they use this much of a core.
_LOOKS, _LOOK_SECONDS = 5, 2e-4


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup, and of each one above it."""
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
            yield root / "sys/fs/cgroup" / controllers / folder


def _words(group: Path, *names: str) -> list[str]:
    """Read the words of whichever files exist, since cgroups v1 and v2 name them differently."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return words


def usable_cores(root: Path = Path("/")) -> int:
    """Count physical cores, limited by CPU affinity, a container's quota and OMP_NUM_THREADS."""
    bounds: list[float] = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        bounds.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu", root):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                bounds.append(int(quota) / int(period))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        bounds.append(int(asked))
    return max(1, math.floor(min(bounds)))


class Neighbours:
    """Measures how much other programs use the processors that this process may run on."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._since, self._taken = time.monotonic(), self._read()
        self._free = math.inf

    def _read(self) -> float:
        ours = psutil.cpu_times(percpu=True)
        # lxcfs lists only a container's processors, from 0, while the affinity has the host's ids.
        if self._cpus is not None and max(self._cpus) < len(ours):
            ours = [ours[index] for index in self._cpus]
        self._count = len(ours)
        busy = sum(cpu.user + cpu.system + getattr(cpu, "nice", 0.0) for cpu in ours)
        return float(busy) - time.process_time()

    def free_cores(self) -> float:
        """Return the free cores, averaged since the last sample, or right now if that is more."""
        now, since = time.monotonic(), self._since
        if now - since >= _SAMPLE_SECONDS:
            before, self._since = self._taken, now
            self._taken = self._read()
            self._free = self._count - (self._taken - before) / (now - since)
            if self._free < self._count - _NOTICED:  # That load may have ended long ago.
                self._free = max(self._free, self._count - _others_running())
        return self._free


def _others_running() -> float:
    """Count the runnable threads other than this one. Outside Linux, return infinity.

    This takes the least of a few readings, since our own threads wake briefly for each request.
    """
    counts: list[int] = []
    with suppress(OSError):
        while len(counts) < _LOOKS and 0 not in counts:
            time.sleep(_LOOK_SECONDS)
            counts.append(int(Path("/proc/loadavg").read_bytes().split()[3].split(b"/")[0]) - 1)
    return min(counts, default=math.inf)


def free_memory(root: Path = Path("/")) -> int:
    """Return the available bytes of memory, within any container's limit."""
    free = [psutil.virtual_memory().available]
    for group in _groups("memory", root):
        match _words(group, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                free.append(int(limit) - _used(group))
    return max(0, min(free))


def _used(group: Path) -> int:
    """Return the memory that a cgroup uses, less the cached files that the kernel can drop."""
    usage = _words(group, "memory.current", "memory.usage_in_bytes")
    if not usage:
        return psutil.Process().memory_info().rss
    words = _words(group, "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    lists = ("active_file", "inactive_file")
    return int(usage[0]) - sum(int(counts.get(f"total_{n}", counts.get(n, 0))) for n in lists)


def find_python() -> str | None:
    """Find a Python like this one. In uWSGI or a frozen program, sys.executable is not Python."""
    paths = [] if getattr(sys, "frozen", False) else [Path(sys.executable or "")]
    versioned = f"bin/python{sys.version_info.major}.{sys.version_info.minor}"
    for prefix in (sys.prefix, sys.base_prefix):
        paths += [Path(prefix, name) for name in (versioned, "Scripts/python.exe", "python.exe")]
    return next((str(p) for p in paths if "python" in p.name.lower() and shutil.which(p)), None)


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc would otherwise keep the process at its peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
