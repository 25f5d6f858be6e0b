"""The guide's files and the proxy's configuration work as they are printed."""

import os
import re
import shlex
import shutil
import socket
import sys

import httpx
import pytest

from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.helpers import PATIENCE, ROOT, address, free_port, run, serving, started, wait_for
from tests.wire import named_events


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def guide(tmp_path):
    """A folder of its files, each under the name in its first line."""
    for code in blocks("guide.md", "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code, "utf-8")
    return tmp_path


def test_the_programs(guide):
    outputs = {
        "hello.py": r"(?is)scatter.*\nEnded by: (stop|length)\n",
        "many.py": r"(?ms)^(?=.*^otter ')(?=.*^wren ')(?=.*^newt ')",
        "label.py": r"\ANegative: \d+%\nPositive: \d+%\n",
        "review.py": r"Review\(mood='\w+', stars=\d\)",
        "weather.py": r"24 degrees",
    }
    assert {path.name for path in guide.iterdir()} == {*outputs, "app.py", "test_app.py"}
    for name, pattern in outputs.items():
        done = run(sys.executable, name, cwd=guide)
        assert done.returncode == 0 and re.search(pattern, done.stdout), (done.stdout, done.stderr)


def test_the_endpoint(guide):
    (curl,) = (block for block in blocks("guide.md", "sh") if block.startswith("curl"))
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", 0]
    with (
        started(*command, cwd=guide) as process,
        httpx.Client(base_url=address(process.stderr), timeout=PATIENCE) as http,
    ):
        headers = {"content-type": "application/json"}
        first = dict(
            named_events(http.post("/chat", content=shlex.split(curl)[-1], headers=headers))
        )
        assert first["tool_result"] == "Rain, 11 degrees"
        history = [*first["history"], {"role": "user", "content": "Thank you."}]
        second = dict(named_events(http.post("/chat", json=history)))
        assert second["history"][: len(history)] == history
        for messages in ([], [{}], [{"role": "user", "content": 5}]):
            assert http.post("/chat", json=messages).status_code == 400


def test_its_test(guide):
    done = run(sys.executable, "-m", "pytest", "test_app.py", cwd=guide)
    assert "1 passed" in done.stdout, done.stdout


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_nginx_passes_pieces_on_and_a_disconnect_back(tmp_path):
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not (nginx or os.environ.get("CI")):
        pytest.skip("needs nginx")
    # Held in a buffer, its first piece would come after the client has given up.
    model, port = scripted(["word " * 40], delay=PATIENCE / 30), free_port()
    (location,) = blocks("deploying.md", "nginx")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    with serving(create_app(model)) as url:
        server = f"listen 127.0.0.1:{port}; {location.replace('http://127.0.0.1:8000', url)}"
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}"
            f"http {{ access_log off; {folders} server {{ {server} }} }}"
        )
        with (
            started(nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"),
            httpx.Client(base_url=f"http://127.0.0.1:{port}/llm/", timeout=PATIENCE) as http,
        ):
            wait_for(lambda: listening(port))
            assert "<html" in http.get("").text
            body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
            with http.stream("POST", "v1/chat/completions", json=body) as response:
                assert any("word" in line for line in response.iter_lines())
            wait_for(lambda: not model.stats().running)
            assert model.stats().generated_tokens < 40
            padded = b'{"prompt": "Hi"}'.ljust(1_500_000)
            assert http.post("tokenize", content=padded).status_code == 200
