"""The ways to stream the same weights. Each `run` serves a list of jobs as they arrive."""

import argparse
import asyncio
import functools
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httpx

import ct2stream
from benchmarks.common import LARGE, SMALL
from benchmarks.workloads import Job
from ct2stream.host import usable_cores

UNACCELERATED, INT4 = "With no accelerator", "ct2stream int4"


class Concurrent:
    """A contender that takes each job the moment that it arrives."""

    async def serve(self, job: Job) -> None:
        raise NotImplementedError

    def run(self, jobs: list[Job]) -> None:
        async def one(job: Job, start: float) -> None:
            job.arrival = start + job.delay
            await asyncio.sleep(job.arrival - time.perf_counter())
            await self.serve(job)

        async def every() -> None:
            start = time.perf_counter()
            await asyncio.gather(*(one(job, start) for job in jobs))

        asyncio.run(every())


class Ours(Concurrent):
    def __init__(self, model: str = SMALL) -> None:
        async def load() -> ct2stream.Model:
            return await ct2stream.load(model, speculate=False)

        self.model = asyncio.run(load())

    async def serve(self, job: Job) -> None:
        stream = self.model.generate(
            job.ids,
            max_tokens=job.new_tokens,
            min_tokens=job.new_tokens,
            **job.sampling,
        )
        async for _ in stream.steps():
            job.tick()


class Server(Concurrent):
    """A server on the loopback interface, whose events each carry one token."""

    flags = ""

    def start(self, command: list[str], cwd: str | None = None, **variables: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.tls = httpx.create_ssl_context()  # unused, but slow to make for each client
        self.process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=cwd,
            env=os.environ | variables,
        )
        while self.process.poll() is None:
            try:
                if httpx.get(f"{self.url}/health").status_code == 200:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.2)
        raise RuntimeError(f"{command[0]} did not start")

    def memory(self) -> tuple[float, float]:
        """Its resident size in MB: now, and at its peak so far."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        now, peak = (re.findall(rf"{name}:\s*(\d+)", status)[0] for name in ("VmRSS", "VmHWM"))
        return int(now) / 1024, int(peak) / 1024

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    async def events(self, path: str, body: dict[str, object]):
        async with (
            httpx.AsyncClient(timeout=None, verify=self.tls) as client,
            client.stream("POST", self.url + path, json={**body, "stream": True}) as response,
        ):
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])


def gguf_weights(model: str, kind: str = "Q8_0", llama_server: str = "") -> Path:
    """The 4-bit types are made from float16, by the llama-quantize that lies beside the server."""
    weights = Path(tempfile.gettempdir()) / f"ct2stream-{Path(model).name}-{kind}.gguf"
    if not weights.exists():
        partial = weights.with_suffix(".partial")
        if kind.startswith("Q4"):
            program = Path(llama_server).with_name("llama-quantize")
            command = [program, gguf_weights(model, "F16"), partial, kind]
        else:
            script = "import sys; from benchmarks.gguf_weights import *; write_gguf(*sys.argv[1:])"
            command = [sys.executable, "-c", script, model, partial, kind]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        partial.rename(weights)
    return weights


def llama_types(model: str) -> list[str]:
    """The small models are too narrow for Q4_K_M's blocks."""
    return ["Q8_0", "Q4_0", "Q4_K_M"] if model == LARGE else ["Q8_0"]


@functools.cache
def check_build(program: str) -> None:
    """Refuse a llama-server that would understate llama.cpp, as some packaged builds do."""
    command = [program, "-m", "no model", "--host", "127.0.0.1", "--port", "0", "-lv", "4"]
    log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    cpu = Path("/proc/cpuinfo")
    if cpu.exists() and " avx2" in cpu.read_text() and "AVX2 = 1" not in log:
        raise SystemExit(
            f"{program} does not use this processor's AVX2. Build it with -DGGML_NATIVE=ON "
            "-DCMAKE_BUILD_TYPE=Release, and pass that with --llama-server."
        )


class Room(NamedTuple):
    """What llama-server must reserve: for so many requests, the tokens of each, or else of all."""

    slots: int
    each: int
    total: int


class LlamaServer(Server):
    # Which is faster depends on the workload and the machine, so the benchmarks run both.
    TUNINGS = ("-fa on -kvu", "-fa off")

    def __init__(
        self, command: str, model: str = SMALL, kind: str = "Q8_0", room: Room | None = None
    ) -> None:
        slots, each, total = room or Room(16, 1024, 16_384)
        program, *flags = shlex.split(command)
        self.flags = shlex.join(flags)
        context = total if "-kvu" in flags else slots * each
        check_build(program)
        shared = ["-m", gguf_weights(model, kind, program), "-t", usable_cores(), "-np", slots]
        self.start([program, *map(str, shared), "-c", str(context), *flags])

    async def serve(self, job: Job) -> None:
        body = {
            "prompt": job.ids,
            "n_predict": job.new_tokens,
            "ignore_eos": True,
            "cache_prompt": True,
            "samplers": ["top_k", "temperature", "top_p"],
            "top_k": 50,
            **job.sampling,
        }
        async for event in self.events("/completion", body):
            while len(job.times) < event["tokens_predicted"]:
                job.tick()


class OursOverHttp(Server):
    def __init__(
        self,
        model: str = SMALL,
        checkout: str | None = None,
        accelerated: bool = True,
        flags: str = "--no-speculate",
    ) -> None:
        """Like the peers, it checks no drafts unless it is asked to."""
        variables = {} if accelerated else {"CT2STREAM_NATIVE": "0"}
        # With -m, a package in the working directory comes before an installed one.
        command = [sys.executable, "-m", "ct2stream", "serve", model, *shlex.split(flags)]
        self.start(command, checkout, **variables)

    async def serve(self, job: Job) -> None:
        body = {
            "prompt": job.ids,
            "max_tokens": job.new_tokens,
            "min_tokens": job.new_tokens,
            **job.sampling,
            "stream_options": {"include_usage": True},
        }
        async for event in self.events("/v1/completions", body):
            # An event holds a word, so the count of tokens is known only at the end.
            wanted = event["usage"]["completion_tokens"] if event.get("usage") else 1
            while len(job.times) < wanted:
                job.tick()


class OpenVino(Server):
    def __init__(self, python: str, model: str = SMALL) -> None:
        script = Path(__file__).with_name("openvino_server.py")
        files = [script, gguf_weights(model), ct2stream.convert_model(model) / "tokenizer.json"]
        self.start([python, *map(str, files), "--threads", str(usable_cores())])

    async def serve(self, job: Job) -> None:
        body = {"prompt": job.ids, "max_tokens": job.new_tokens, **job.sampling}
        async for event in self.events("/v1/completions", body):
            for _ in range(event.get("tokens", 0)):
                job.tick()


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), metavar="PATH")
    parser.add_argument("--openvino", metavar="PYTHON", help="one that has openvino-genai")


def add_flags(parser: argparse.ArgumentParser, workloads: list[str]) -> None:
    add_peer_flags(parser)
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--skip", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--before", help="another checkout, to run as a contender")


def llama_tunings(program: str, model: str, kind: str, room: Room) -> list[Callable[[], Server]]:
    commands = (f"{shlex.quote(program)} {flags}" for flags in LlamaServer.TUNINGS)
    return [functools.partial(LlamaServer, command, model, kind, room) for command in commands]


def chosen(
    args: argparse.Namespace, model: str, room: Room
) -> dict[str, list[Callable[[], Server]]]:
    """How to start each contender, in each of its tunings."""
    ours = functools.partial(OursOverHttp, model)
    field = {"ct2stream": [ours], UNACCELERATED: [functools.partial(ours, accelerated=False)]}
    if model == LARGE:
        field[INT4] = [functools.partial(ours, flags="--no-speculate --quantization int4")]
    if args.before:
        field["Before"] = [functools.partial(ours, checkout=args.before)]
    for kind in llama_types(model) if args.llama_server else ():
        field[f"llama-server {kind}"] = llama_tunings(args.llama_server, model, kind, room)
    if args.openvino:
        field["OpenVINO"] = [functools.partial(OpenVino, args.openvino, model)]
    if unknown := set(args.skip) - field.keys():
        raise SystemExit(f"No contender is named {min(unknown)}. They are {list(field)}.")
    return {name: starts for name, starts in field.items() if name not in args.skip}
