"""`ct2stream serve` as a process: its flags, its log, and how it ends."""

import asyncio
import signal
import sys
import time
from contextlib import contextmanager
from unittest import mock

import httpx
import pytest

from ct2stream.cli.draining import DrainingServer
from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.helpers import COMMAND, PATIENCE, address, run, serving, started, wait_for
from tests.wire import CHAT, HI, TEXT

# The command, over an engine whose calls never come back, once the model has loaded.
STUCK = """
import threading, ctranslate2, ct2stream.cli

class Generator(ctranslate2.Generator):
    def generate_batch(self, rows, **options):
        if threading.current_thread().name in ("ct2stream-runner", "ct2stream-call"):
            options["callback"] = lambda _: print("stuck", flush=True) or threading.Event().wait()
        return super().generate_batch(rows, **options)

ctranslate2.Generator = Generator
ct2stream.cli.main()
"""


@contextmanager
def serve(*flags, command=COMMAND):
    with started(*command, "serve", *flags, "--port", 0, env={"CT2STREAM_API_KEY": "k"}) as process:
        url = address(process.stderr)
        with httpx.Client(base_url=url, headers={"x-api-key": "k"}, timeout=PATIENCE) as http:
            yield process, http


@pytest.mark.parametrize("setting", ["0", "avx2"])
def test_it_says_at_its_start_whether_it_is_accelerated(tiny, load, monkeypatch, setting):
    monkeypatch.setenv("CT2STREAM_NATIVE", setting)
    wanted = "accelerated with AVX2" if load().accelerated else "not accelerated"
    with started(*COMMAND, "serve", tiny, "--port", 0) as process:
        assert f"The model runs on the CPU, {wanted}." in process.stderr.readline()


def test_flags_and_the_log(tiny, tmp_path, load):
    (tmp_path / "corpus.txt").write_text("Some text that replies may repeat.")
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    flags = ["--corpus", tmp_path / "corpus.txt", "--chat-template", tmp_path / "plain.jinja"]
    flags += ["--system", "Be brief.", "--max-tokens", 7, "--drain", 600]
    with serve(tiny, *flags) as (process, http):
        assert http.base_url.host == "127.0.0.1"
        assert http.get("/metrics", headers={"x-api-key": ""}).status_code == 401
        taken = run(*COMMAND, "serve", tiny, "--port", http.base_url.port)
        assert taken.returncode == 1 and "Change --host or --port" in taken.stderr
        response = http.post(CHAT, json={"messages": HI})
        expected = load().generate("Be brief. Hi ", max_tokens=7).result().text
        assert response.json()["choices"][0]["message"]["content"].strip() == expected.strip()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
        refused, served = process.stderr.read().splitlines()
    assert "GET /metrics" in refused and "status=401" in refused
    assert f"id={response.headers['x-request-id']} status=200" in served


def test_a_drain_keeps_answering_and_lets_replies_finish(tiny):
    flags = ["--drain", 600, "--context-length", 600_000, "--log-level", "warning"]
    with serve(tiny, *flags) as (process, http):
        body = {"prompt": "a", "stream": True}
        with (
            http.stream("POST", TEXT, json={**body, "max_tokens": 500_000}),
            http.stream("POST", TEXT, json={**body, "max_tokens": 300}) as short,
        ):
            process.send_signal(signal.SIGTERM)
            fresh = {"Connection": "close"}
            wait_for(lambda: http.get("/health", headers=fresh).status_code == 503)
            assert "num_requests_running" in http.get("/metrics", headers=fresh).text
            assert http.post(TEXT, json=body).json()["error"]["code"] == "shutting_down"
            assert short.read().endswith(b"data: [DONE]\n\n")
        assert process.wait(PATIENCE) == 0
        (line,) = process.stderr.read().splitlines()
    assert "status=503" in line


def test_the_drain_ends_on_time_though_the_engine_is_stuck(tiny):
    with serve(tiny, "--drain", 1, command=[sys.executable, "-c", STUCK]) as (process, http):
        with http.stream("POST", TEXT, json={"prompt": [5] * 200, "stream": True}) as response:
            assert process.stdout.readline() == "stuck\n"
            process.send_signal(signal.SIGTERM)
            assert b'"shutting_down"' in response.read()
        assert process.wait(PATIENCE) == 0


def test_every_api_key_that_is_given_is_accepted(tiny):
    with serve(tiny, "--api-key", "one", "--api-key", "two") as (_, http):
        replies = [
            http.get("/v1/models", headers={"x-api-key": key}) for key in ("one", "two", "k")
        ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]


def test_the_drain_counts_from_the_first_signal():
    server = DrainingServer(None, None, drain=600)
    server._models = {"m": mock.AsyncMock()}
    server.handle_exit(signal.SIGTERM, None)
    time.sleep(0.1)
    server.handle_exit(signal.SIGTERM, None)
    with mock.patch("os._exit"):
        asyncio.run(server.shutdown())
    (left_for_replies,) = server._models["m"].aclose.call_args.args
    assert 0 < left_for_replies <= 599.4


def test_with_no_key_it_answers_only_to_its_own_names(tiny):
    flags = ["--port", 0, "--allowed-host", "LLM.example", "--allowed-host", "*.team.example"]
    with started(*COMMAND, "serve", tiny, *flags) as process:
        url = address(process.stderr)

        def status(host):
            return httpx.get(f"{url}/v1/models", headers={"host": host}).status_code

        own = ["localhost:1", "127.0.0.1", "[::1]:80", "a.localhost", "llm.example.:443"]
        assert set(map(status, [*own, "a.team.example"])) == {200}
        others = ["other.example", "localhost.example", "127.0.0.1.example", "a@localhost", ""]
        assert set(map(status, others)) == {403}
        assert "--allowed-host" in httpx.get(url, headers={"host": "other.example"}).text


def test_an_app_of_ones_own_checks_names_only_if_asked():
    for options, status in [({}, 200), ({"allowed_hosts": []}, 403)]:
        with serving(create_app(scripted([]), **options)) as url:
            assert httpx.get(url, headers={"host": "other.example"}).status_code == status
    with pytest.raises(ValueError, match="a name alone"):
        create_app(scripted([]), allowed_hosts=["https://llm.example"])
