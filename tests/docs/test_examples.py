"""Every example, recipe and documented snippet runs."""

import ast
import asyncio
import json
import re
import sys
from contextlib import contextmanager

import httpx
import pytest
from gradio_client import Client

import ct2stream
from tests.helpers import PATIENCE, ROOT, T5, address, free_port, run, started
from tests.wire import events


def example(name, model):
    done = run(sys.executable, ROOT / "examples" / name, env={"MODEL": model})
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def under_uvicorn(name, model):
    command = [sys.executable, "-m", "uvicorn", "--app-dir", "examples", f"{name}:app", "--port", 0]
    with started(*command, env={"MODEL": model}) as process:
        yield address(process.stderr)


def test_hello(tiny):
    assert set(re.findall(r"^(\d) ['\"]", example("hello.py", tiny), re.MULTILINE)) == set("012")


def test_trio(tiny):
    output = example("with_trio.py", tiny)
    assert "otter: " in output and "wren: " in output and "Engine calls" in output


def test_wrap(source):
    assert "Log-prob: -" in example("wrap_generator.py", source)


def test_translation():
    output = example("translate.py", ct2stream.convert_model(T5, quantization="float32"))
    assert "\n\nDas Haus ist " in output and "`make tea`" in output


def test_speech_keeps_only_what_was_spoken():
    program = """
import runpy, ct2stream.testing
ct2stream.load = lambda _: ct2stream.testing.scripted(["Hi. Then " + "more and " * 40 + "on. Bye."])
runpy.run_path("examples/speech.py")
"""
    with started(sys.executable, "-c", program, env={"PATH": ""}) as process:
        assert process.stdout.readline() == "Saying 'Hi. '\n"
        assert process.stdout.readline().startswith("Saying 'Then")
        output, _ = process.communicate("\n", PATIENCE)
    assert process.returncode == 0
    assert json.loads(output.partition("History:")[2])[1] == {
        "role": "assistant",
        "content": "Hi. ",
    }


def test_documents():
    done = run(sys.executable, "-m", "pytest", ROOT / "examples/test_documents.py")
    assert "1 passed" in done.stdout, done.stdout


def test_fastapi(tiny, load):
    with (
        under_uvicorn("fastapi_sse", tiny) as url,
        httpx.Client(base_url=url, timeout=PATIENCE) as http,
    ):
        *pieces, end = events(http.get("/ask?question=Hi"))
        assert "".join(pieces) == load().chat("Hi").result().text and end["finish_reason"]
        assert http.get("/ask?question=").status_code == 400
        assert http.get("/llm/v1/models").json()["data"][0]["id"] == str(tiny)


def test_gradio(tiny, load):
    environment = {"MODEL": tiny, "GRADIO_SERVER_PORT": free_port(), "GRADIO_ANALYTICS_ENABLED": 0}
    with started(sys.executable, "-u", "examples/gradio_chat.py", env=environment) as process:
        client = Client(address(process.stdout), verbose=False, analytics_enabled=False)
        assert client.predict("Hi", api_name="/reply") == load().chat("Hi").result().text
        assert client.predict("And more?", api_name="/reply")
        client.close()


def test_convert_and_compare(source):
    done = run(
        sys.executable,
        ROOT / "converters/convert_and_compare.py",
        source,
        "--quantization",
        "float32",
    )
    assert float(done.stdout.split("largest ")[-1]) < 1e-3


def snippets():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if page.name in ("guide.md", "tools.md"):  # test_guide.py and test_tools.py run those
            continue
        for index, code in enumerate(
            re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        ):
            yield pytest.param(code, id=f"{page.name}-{index}")


@pytest.mark.parametrize("code", list(snippets()))
def test_documented_snippets(code, source, shared_model, capsys):
    """Each runs on the tiny model, and may take `ct2stream` and an open `model` as given."""
    code = re.sub(r'"HuggingFaceTB/[\w.-]+"', repr(str(source)), code)
    program = compile(code, "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if (waiting := eval(program, {"ct2stream": ct2stream, "model": shared_model})) is not None:
        asyncio.run(waiting)
    assert bool(capsys.readouterr().out) == ("print(" in code)


def test_the_docker_image_serves_only_with_a_key(tiny, monkeypatch):
    """Docker hands a command in this form to sh."""
    command = (ROOT / "examples/Dockerfile").read_text().partition("\nCMD ")[2]
    command = command.replace("/model", str(tiny)).replace("0.0.0.0", "127.0.0.1 --port 0")
    monkeypatch.delenv("CT2STREAM_API_KEY", raising=False)
    for keyless in ({}, {"CT2STREAM_API_KEY": ""}):
        done = run("sh", "-c", command, env=keyless)
        assert done.returncode and "-e CT2STREAM_API_KEY" in done.stderr
    with started("sh", "-c", command, env={"CT2STREAM_API_KEY": "secret"}) as process:
        url = f"{address(process.stderr)}/v1/models"
        assert httpx.get(url).status_code == 401
        assert httpx.get(url, headers={"Authorization": "Bearer secret"}).status_code == 200
