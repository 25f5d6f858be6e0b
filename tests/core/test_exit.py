"""However a program ends, it neither aborts nor hangs."""

import signal
import sys

import pytest

from tests.helpers import PATIENCE, run, started

PRELUDE = """
import asyncio, os, sys, threading, time, ct2stream
folder, endless = sys.argv[1], dict(max_tokens=500_000, boundary="token")
settings = dict(context_length=600_000, batch_memory_mb=10**6)
"""
ASYNC = """
async def main():
    async with ct2stream.load(folder, **settings) as model:
        async for _ in model.generate_batch(["a b", "c d e"], **endless):
            print("streaming", flush=True)
            {then}
"""
SYNC = """
model = ct2stream.load_sync(folder, **settings)
streams = [model.generate("a b", temperature=t, min_tokens=500_000, **endless) for t in (0, 1)]
next(streams[0])
"""
WRAPPED = """
import ctranslate2, tokenizers
engine = ctranslate2.Generator(folder)
tokenizer = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")
model = ct2stream.wrap(engine, tokenizer, end_tokens=[], **settings)
stream = model.generate("a b", **endless)
async def main(): await anext(stream)
asyncio.run(main())
"""
READER = """
batch = model.generate_batch(["a"], **endless)
threading.Thread(target=batch.results, args=[True], daemon=True).start()
"""
FORK = """
done, batch = model.generate("a", max_tokens=1), model.generate_batch(["a"] * 999, **endless)
result, held = done.result(), threading.Event()
def hold():  # as an engine's thread may be doing at the moment of the fork
    with streams[1]._cursor.request._lock, batch._feed._mutex:
        held.set(), time.sleep(0.2)
threading.Thread(target=hold).start()
held.wait()
if not os.fork():
    assert model.closed and not model.healthy and done.result() == result
    for use in [lambda: model.generate("a"), lambda: list(streams[0]), batch.results,
                lambda: list(batch), batch[998].result]:
        try: sys.exit(use())
        except ct2stream.ClosedError as error: assert "fork" in str(error)
    streams[1].cancel(), batch.cancel(), model.close()
    sys.exit(7)
batch.cancel(), model.generate("a", max_tokens=1).result()
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [
        (ASYNC.format(then="sys.exit(3)") + "asyncio.run(main())", 3),
        (SYNC, 0),
        (SYNC + READER, 0),
        (SYNC + "del model, streams", 0),
        (WRAPPED, 0),
        (SYNC + FORK, 7),
    ],
    ids=["mid-stream", "never closed", "daemon reader", "dropped", "wrapped", "forked"],
)
def test_exit(tiny, program, status):
    done = run(sys.executable, "-W", "ignore", "-c", PRELUDE + program, tiny)
    assert (done.returncode, done.stderr) == (status, "")


@pytest.mark.parametrize(
    "program",
    [
        ASYNC.format(then="await asyncio.sleep(999)") + "asyncio.run(main())",
        ASYNC.format(then="await trio.sleep(999)") + "import trio; trio.run(main)",
        SYNC + "print('streaming', flush=True); streams[0].result()",
    ],
    ids=["asyncio", "trio", "sync"],
)
def test_ctrl_c(tiny, program):
    with started(sys.executable, "-c", PRELUDE + program, tiny) as process:
        assert process.stdout.readline() == "streaming\n"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGINT
    assert errors.strip().endswith("KeyboardInterrupt")


TWO_LOADS = """
import asyncio, sys, ct2stream

async def main():
    for model in await asyncio.gather(*(ct2stream.load(sys.argv[1]) for _ in range(3))):
        print(len((await model.chat("Hi", max_tokens=2).result()).token_ids))

asyncio.run(main())
"""


def test_a_fresh_process_loads_several_models_at_once(tiny):
    done = run(sys.executable, "-c", TWO_LOADS, tiny)
    assert done.stdout.split() == ["2"] * 3, done.stderr
