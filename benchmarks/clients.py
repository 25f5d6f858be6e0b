"""200 HTTP clients at once on a tiny model: a third disconnect, and a tenth never read."""

import asyncio
import json
import random

import httpx
import psutil

import ct2stream
from benchmarks.common import print_table, tiny_model
from benchmarks.contenders import OursOverHttp

CLIENTS, TOKENS, ROUNDS = 200, 200, 6


async def one_round(server: OursOverHttp, prompts: list[list[int]], texts: list[str]) -> list[int]:
    unread, whole = [], []

    async def client(index: int) -> None:
        body = {"prompt": prompts[index], "max_tokens": TOKENS, "logprobs": 0, "stream": True}
        if index % 3 and index % 7:
            events = [event async for event in server.events("/v1/completions", body)]
            whole.append("".join(event["choices"][0]["text"] for event in events) == texts[index])
            return
        url, data = httpx.URL(server.url), json.dumps(body).encode()
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        if index % 3:
            writer.transport.pause_reading()
            unread.append(writer)
        else:
            await reader.readexactly(random.choice([0, 100, 2000]))
            writer.close()

    await asyncio.gather(*map(client, range(CLIENTS)))
    for writer in unread:
        writer.close()
    await asyncio.sleep(3)
    return [CLIENTS - len(whole) - len(unread), len(unread), len(whole), sum(whole)]


def main() -> None:
    folder, draw = tiny_model(), random.Random(0)
    prompts = [[draw.randrange(3, 1000) for _ in range(20)] for _ in range(CLIENTS)]
    with ct2stream.load_sync(folder) as model:
        texts = [r.text for r in model.generate_batch(prompts, max_tokens=TOKENS).results()]
    server = OursOverHttp(str(folder))
    try:
        process = psutil.Process(server.process.pid)
        rows = [["before", "", "", "", "", process.memory_info().rss / 2**20]]
        for number in range(1, ROUNDS + 1):
            counts = asyncio.run(one_round(server, prompts, texts))
            rows.append([number, *counts, process.memory_info().rss / 2**20])
    finally:
        server.process.terminate()
    print_table(["round", "left", "never read", "read", "whole", "server's memory, MB"], rows)


if __name__ == "__main__":
    main()
