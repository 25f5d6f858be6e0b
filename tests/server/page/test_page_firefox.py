"""The chat page in an ordinary Firefox, which Playwright cannot drive: it speaks WebDriver BiDi."""

import json
import os
import re
import shutil

import pytest
from websockets.sync.client import connect

from tests.helpers import PATIENCE, started, wait_for
from tests.server.page.pages import Site

ENTER, ESCAPE = "\ue007", "\ue00c"


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._command("session.new", capabilities={})
        self._tab = self._command("browsingContext.create", type="tab")["context"]

    def _command(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answer = json.loads(self._socket.recv(PATIENCE))
        assert answer["type"] == "success", answer
        return answer["result"]

    def do(self, method, **params):
        return self._command(method, context=self._tab, **params)

    def evaluate(self, expression):
        target = {"context": self._tab}
        answer = self._command(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def type(self, text):
        keys = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self.do("input.performActions", actions=[{"type": "key", "id": "keys", "actions": keys}])

    def shows(self, selector, text):
        wait_for(lambda: self.evaluate(f"document.querySelector({selector!r})?.innerText") == text)


@pytest.fixture
def firefox(tmp_path):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Firefox is not on PATH")
    # With no DNS, the browser cannot call home.
    (tmp_path / "user.js").write_text('user_pref("network.dns.disabled", true);')
    command = path, "--headless", "--profile", tmp_path, "--remote-debugging-port", 0
    with started(*command, env={"HOME": tmp_path}) as process:
        url = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
        with connect(f"{url}/session", proxy=None) as socket:
            yield Firefox(socket)


def test_it_streams_stops_and_remembers(firefox, shared_model, request):
    site = Site(shared_model)
    request.addfinalizer(site.close)
    firefox.do("browsingContext.navigate", url=site.url, wait="complete")
    firefox.shows("#model-name", "tiny")
    firefox.type(f"Hi{ENTER}")
    reply = site.reply()
    reply.write("Keep **this")
    firefox.shows(".text p", "Keep **this")
    firefox.evaluate("""{
        const text = document.querySelector(".text p").firstChild;
        getSelection().setBaseAndExtent(text, 7, text, 11);
    }""")
    reply.write("** <b>\n\n```python\npass\n```")
    firefox.shows("pre .keyword", "pass")
    assert firefox.evaluate("getSelection().toString()") == "this"
    firefox.type(ESCAPE)
    firefox.shows(".ending", "Stopped.")
    firefox.type(f"More{ENTER}")
    site.reply()
    firefox.shows(".turn + .turn .question", "More")
    wait_for(lambda: "Reading" in firefox.evaluate("document.querySelector('.progress').innerText"))
    firefox.type("Draft")
    firefox.do("browsingContext.reload", wait="complete")
    firefox.shows(".text p", "Keep this <b>")
    firefox.shows(".interrupted button", "Retry")
    assert firefox.evaluate("message.value") == "Draft"
