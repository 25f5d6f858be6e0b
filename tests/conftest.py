import asyncio
import gc
import json
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import ctranslate2
import pytest
import transformers

import ct2stream
from ct2stream.convert import cache, job
from ct2stream.native import build
from tests.helpers import SMOL, Spy, convert_here, runner_of
from tests.native.support import find_kernels, needs_accelerator
from tests.tiny import write_tiny


def pytest_configure(config):
    # A script's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if library := os.environ.get("SANITIZED_ACCELERATOR"):
        build.LIBRARY = Path(library)
    # xdist's workers inherit this cache, so that a run converts each real model only once.
    if not hasattr(config, "workerinput"):
        os.environ["CT2STREAM_CACHE"] = folder = tempfile.mkdtemp(prefix="ct2stream-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
    cache.run_job = convert_here


def pytest_collection_finish():
    gc.freeze()  # Otherwise every collection would walk through torch and transformers.


@pytest.fixture
def converting_process(monkeypatch):
    """Gives every conversion a process of its own, as it has outside the tests."""
    monkeypatch.setattr(cache, "run_job", job.run_job)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The tiny model, as transformers would save it."""
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(source):
    """The tiny model, converted to float32."""
    return ct2stream.convert_model(source, quantization="float32", progress=False)


@pytest.fixture(scope="session")
def smol():
    return ct2stream.convert_model(SMOL, quantization="float32", progress=False)


@pytest.fixture(scope="session")
def tokenizer(tiny):
    return transformers.PreTrainedTokenizerFast.from_pretrained(tiny)


@pytest.fixture(scope="session")
def alone(tiny):
    """The bare engine's greedy reply to a prompt that runs by itself."""
    engine = ctranslate2.Generator(str(tiny), intra_threads=1)
    tokens = json.loads((tiny / "vocabulary.json").read_text())

    def reply(prompt, count, **options):
        rows = [[tokens[i] for i in prompt]]
        options |= {"max_length": count, "include_prompt_in_result": False}
        return engine.generate_batch(rows, **options)[0].sequences_ids[0][:count]

    return reply


@pytest.fixture
async def model(tiny):
    async with ct2stream.load(tiny) as loaded:
        yield loaded


@pytest.fixture
def load(tiny):
    """Loads the tiny model, or another, for threads."""
    with ExitStack() as stack:
        yield lambda folder=tiny, **options: stack.enter_context(
            ct2stream.load_sync(folder, progress=False, **options)
        )
        Spy.allow_all()


@pytest.fixture(params=[pytest.param("continuous", marks=needs_accelerator), "batched"])
def runner(request, monkeypatch):
    """Runs a test on each. It decides which one a decoder gets as it is loaded."""
    if request.param == "batched":
        monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    return request.param


@pytest.fixture
def wrapped(tiny, tokenizer):
    """Makes a model with the batched runner, over a Spy with so many workers."""
    with ExitStack() as stack:

        def make(workers=1, **options):
            spy = Spy(ctranslate2.Generator(str(tiny), inter_threads=workers, intra_threads=1))
            return stack.enter_context(ct2stream.wrap_sync(spy, tokenizer, **options)), spy

        yield make
        Spy.allow_all()


@pytest.fixture
def stepped(load):
    """Makes a model with the continuous runner, over a Spy, whose steps are not of drafts."""

    def make(*folder, **options):
        with pytest.MonkeyPatch.context() as patch:
            real = ctranslate2.Generator
            patch.setattr(ctranslate2, "Generator", lambda *a, **k: Spy(real(*a, **k)))
            model = load(*folder, **{"speculate": False, **options})
        (spy,) = runner_of(model).engines.each
        spy.calls, spy.steps = [], 0
        return model, spy

    return make


@pytest.fixture
def watched(runner, wrapped, stepped):
    """Makes a model over a Spy, on each runner. While the Spy is held, nothing else starts."""
    return wrapped if runner == "batched" else stepped


@pytest.fixture
def spied(watched):
    """The same, for async tests."""

    def make(**options):
        model, spy = watched(**options)
        return ct2stream.Model(model._handle), spy

    return make


@pytest.fixture(scope="session")
def shared_model(tiny):
    async def load():
        return await ct2stream.load(tiny)

    loaded = asyncio.run(load())
    yield loaded
    asyncio.run(loaded.aclose())


@pytest.fixture(scope="session", params=build.INSTRUCTION_SETS)
def kernels(request):
    return find_kernels(request.param, Path(os.environ["CT2STREAM_CACHE"]))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
