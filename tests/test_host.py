"""Containers, and files that belong to another user."""

import os
import shutil
import sys
import time
from types import SimpleNamespace

import pytest

from ct2stream.host import Neighbours, free_memory, usable_cores
from tests.helpers import run

MB = 2**20


@pytest.mark.parametrize(
    ("affinity", "busy", "free"),
    [
        ({8, 9, 24, 25}, [0, 0, 0, 0], 4),  # as lxcfs shows them
        ({2, 3, 4, 5}, [1, 0, 0, 0], 3),
        ({2, 3}, [1, 1, 0, 1], 1),
    ],
)
def test_idle_cores_are_found_however_they_are_numbered(monkeypatch, affinity, busy, free):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "process_time", lambda: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity, raising=False)
    monkeypatch.setattr("ct2stream.host._others_running", lambda: 99)
    monkeypatch.setattr(
        "psutil.cpu_times",
        lambda percpu: [SimpleNamespace(user=share * clock[0], system=0) for share in busy],
    )
    neighbours = Neighbours()
    clock[0] = 1
    assert neighbours.free_cores() == free


@pytest.mark.parametrize(
    "files",
    [
        {"a/memory.max": 2000 * MB, "a/memory.current": 1900 * MB, "a/b/memory.max": "max"},
        {
            "a/b/memory.max": 2000 * MB,
            "a/b/memory.current": 2000 * MB,
            "a/b/memory.stat": f"shmem {MB}\nactive_file {30 * MB}\ninactive_file {70 * MB}",
        },
        {
            "memory/memory.limit_in_bytes": 2000 * MB,
            "memory/memory.usage_in_bytes": 1950 * MB,
            "memory/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {50 * MB}",
        },
    ],
    ids=["a parent's limit", "cached files", "version 1"],
)
def test_free_memory_allows_for_a_container_s_other_processes(tmp_path, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "4:memory:/\n0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_memory(tmp_path) == 100 * MB


LOCKED_OUT = """
import os, sys, ct2stream
os.chdir(sys.argv[1])
for use, folder, locked in [
    (ct2stream.load_sync, "source", "source/model.safetensors"),
    (ct2stream.load_sync, "source", "source"),
    (ct2stream.load_sync, "./a/model", "a"),
    (ct2stream.load_sync, "a/model", "a/model/model.bin"),
    (ct2stream.load_sync, "a/model", "a/model/tokenizer.json"),
    (ct2stream.verify_model, "a/model", "a/model/vocabulary.json"),
]:
    os.chmod(locked, 0)
    try: use(folder)
    except ct2stream.ModelLoadError as error: print(error)
    os.chmod(locked, 0o700)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_file_that_may_not_be_read_is_not_called_damaged(source, tiny, tmp_path):
    as_user = []
    if os.geteuid() == 0:  # who reads anything, unless it gives that up
        as_user = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
        if not shutil.which("setpriv") or run(*as_user, "true").returncode:
            pytest.skip("root cannot give up its rights here")
    shutil.copytree(source, tmp_path / "source")
    shutil.copytree(tiny, tmp_path / "a/model")
    done = run(*as_user, sys.executable, "-c", LOCKED_OUT, tmp_path)
    lines = done.stdout.splitlines()
    assert len(lines) == 6, done.stderr
    for line in lines:
        assert line.startswith("Cannot read ") and "denied. Let this user read it" in line


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_affinity_and_container_limits(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in {**files, "memory.max": "9"}.items()}
    for name, text in {**files, "proc/self/cgroup": "3:cpu,cpuacct:/\n0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (cores, 0)
