"""Machines that the tests do not run on, as far as a stand-in engine can show them."""

import ctypes
import sys
import time

import ctranslate2
import pytest

import ct2stream
from ct2stream.core.cores import Cores
from ct2stream.host import Neighbours
from tests.helpers import Spy, ids, run, wait_for

REAL = ctranslate2.Generator


@pytest.fixture
def engines(monkeypatch):
    """Each engine that is opened is the CPU's, and says that it is on the device asked for."""
    made = type("Engines", (list,), {"broken": False})()

    def generator(path, device, device_index, **options):
        made.append(Spy(REAL(path, **options)))
        made[-1].device, made[-1].device_index = device, [device_index]
        if device == "cuda" and made.broken:
            made[-1].before_call = lambda _: ctypes.CDLL("libcublas.so.0")
        return made[-1]

    monkeypatch.setattr(ctranslate2, "Generator", generator)
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 2)
    return made


def test_a_gpu_that_cannot_run_gives_way_to_the_cpu(load, engines, alone, caplog):
    engines.broken = True
    assert load().generate(ids(9), max_tokens=5).result().token_ids == alone(ids(9), 5)
    assert [engine.device for engine in engines] == ["cuda", "cpu"]
    assert "Using the CPU" in caplog.text and "libcublas" in caplog.text
    with pytest.raises(ct2stream.ModelLoadError, match=r"on cuda.*libcublas"):
        load(device="cuda")


def test_top_p_on_a_gpu_weighs_no_more_tokens_than_it_can(load, engines, monkeypatch):
    monkeypatch.setattr("ct2stream.sampling.settings._GPU_TOP_P_CLASSES", 100)
    model = load()
    for top_k, top_p in [(0, 0.9), (500, 0.9), (50, 0.9), (0, 1)]:
        model.generate(ids(9), temperature=1, top_k=top_k, top_p=top_p, max_tokens=1).result()
    assert [options["sampling_topk"] for _, options in engines[0].calls[1:]] == [100, 100, 50, 0]


def test_each_gpu_has_its_own_prefix_cache(load, engines):
    model = load(device_index=[0, 1])
    assert [engine.device_index for engine in engines] == [[0], [1]]
    assert model.prefill(ids(100))
    engines[0].allow(0)
    first = model.generate(ids(100) + ids(5), max_tokens=1)
    wait_for(lambda: model.stats().running)
    cached = [model.generate(ids(100) + ids(5), max_tokens=1).result() for _ in range(2)]
    engines[0].allow()
    assert [r.usage.cached_tokens for r in (first.result(), *cached)] == [100, 0, 100]


def test_on_arm_the_engine_s_threads_are_left_alone(load, alone, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("ct2stream.backend.opening.ThreadpoolController", lambda *_, **__: 1 / 0)
    results = load().generate_batch([ids(9), ids(99)], max_tokens=9).results()
    assert [result.token_ids for result in results] == [alone(ids(n), 9) for n in (9, 99)]


@pytest.mark.parametrize(
    ("taken", "running", "width"), [(0.1, 9, 8), (1, 9, 7), (4.2, 9, 4), (9, 9, 1), (4.2, 0, 8)]
)
def test_cores_that_other_programs_use_are_left_to_them(monkeypatch, taken, running, width):
    monkeypatch.setattr("ct2stream.host._others_running", lambda: running)
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Neighbours, "_read", lambda _: taken * clock[0])
    monkeypatch.setattr(Neighbours, "_count", 8, raising=False)
    cores = Cores()
    clock[0] = 1
    assert cores.begin_step(8) == width


SHOW_ALLOCATOR = """
import os, sys
name, seen = "CT2_CPU_ALLOCATOR_CACHE_MB", []
sys.addaudithook(lambda event, args: event == "import" and args[0] == "ctranslate2"
                 and seen.append(os.environ.get(name)))
import ct2stream
ct2stream.load_sync(sys.argv[1]).close()
print(seen[0], os.environ.get(name))
"""


def test_the_allocator_is_set_only_for_the_import_and_never_over_the_user(tiny, load):
    during, after = run(sys.executable, "-c", SHOW_ALLOCATOR, tiny).stdout.split()
    assert (during == "0", after) == (load().accelerated, "None")
    plain = run(sys.executable, "-c", SHOW_ALLOCATOR, tiny, env={"CT2STREAM_NATIVE": 0})
    assert 0 < int(plain.stdout.split()[0]) <= 1024
    theirs = run(sys.executable, "-c", SHOW_ALLOCATOR, tiny, env={"CT2_CPU_ALLOCATOR_CACHE_MB": 7})
    assert theirs.stdout.split() == ["7", "7"]


@pytest.mark.parametrize(
    "options",
    [{"device": 0}, {"device_index": "0"}, {"compute_type": 8}, {"chat_template": 1}],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_refused(tiny, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        ct2stream.load(tiny, **options)
