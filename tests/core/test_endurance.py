"""Many requests and clients: every one ends rightly, and the cache keeps its limit."""

import asyncio
import json
import random

import httpx

import ct2stream
from ct2stream.server import create_app
from tests.helpers import ids, room_for, serving, wait_for
from tests.native.support import needs_accelerator


def is_idle(model):
    stats = model.stats()
    return stats.waiting + stats.running == 0


def test_every_stream_ends_though_a_third_are_cancelled(tiny, runner):
    draw = random.Random(0)

    async def request(model, prefix):
        prompt, count = prefix + ids(draw.randint(2, 30), draw.randrange(99)), draw.randint(8, 32)
        heat, fate = draw.choice([0, 0.7, 1]), draw.randrange(6)
        stream = model.generate(prompt, max_tokens=count, ignore_eos=True, temperature=heat)
        if fate == 0:
            await anext(stream.steps())
        if fate < 2:  # while it runs, or else while it waits
            stream.cancel()
        result = await stream.result()
        whole = (result.finish_reason, len(result.token_ids)) == ("length", count)
        assert whole or (fate < 2 and result.finish_reason == "cancelled")

    async def rounds():
        async with ct2stream.load(tiny, prefix_cache_mb=1) as model:
            for _ in range(3):
                prefixes = [ids(draw.randint(1, 120), draw.randrange(999)) for _ in range(20)]
                await asyncio.gather(*(request(model, draw.choice(prefixes)) for _ in range(100)))
                wait_for(lambda: is_idle(model))
                assert model.stats().prefix_cache_mb <= 1

    asyncio.run(rounds())


@needs_accelerator
def test_conversations_keep_hitting_a_cache_that_holds_a_few(load):
    model = load(prefix_cache_mb=room_for(1500))
    for seed in range(40):
        history = ids(100, seed)
        for turn in range(3):
            result = model.generate(history, max_tokens=8, ignore_eos=True).result()
            assert not turn or result.usage.cached_tokens >= 100
            history += result.token_ids + ids(8, turn)
    assert model.stats().prefix_cache_mb <= room_for(1500)


def test_clients_that_leave_or_never_read_spoil_no_other_reply(shared_model, load):
    prompts = [ids(20, seed) for seed in range(42)]
    wanted = [result.text for result in load().generate_batch(prompts, max_tokens=60).results()]
    got, unread = {}, []

    async def client(index, url, http):
        body = {"prompt": prompts[index], "max_tokens": 60, "stream": True}
        if index % 3 and index % 7:
            lines = (await http.post("/v1/completions", json=body)).text.splitlines()
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            got[index] = "".join(event["choices"][0]["text"] for event in events)
            return
        reader, writer = await asyncio.open_connection(url.host, url.port)
        data = json.dumps(body).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n"
        writer.write(head % (url.netloc, len(data)) + data)
        if index % 3:
            writer.transport.pause_reading()
            unread.append(writer)
        else:
            assert await reader.readexactly(12) == b"HTTP/1.1 200"
            writer.close()

    async def everyone(url):
        async with httpx.AsyncClient(base_url=url, timeout=None) as http:
            await asyncio.gather(*(client(i, httpx.URL(url), http) for i in range(len(prompts))))
        for writer in unread:
            writer.close()

    with serving(create_app(shared_model)) as url:
        asyncio.run(everyone(url))
        wait_for(lambda: is_idle(shared_model))
    assert len(got) == 24 and got == {index: wanted[index] for index in got}
