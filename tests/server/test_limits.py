"""No client of the server takes the time of the others."""

import json
import threading

import httpx
import pytest

from ct2stream.server import create_app, guards
from ct2stream.server.body import Body
from ct2stream.server.page import markdown
from ct2stream.server.protocols.choice_requests import ChatRequest
from tests.helpers import PATIENCE, serving, wait_for
from tests.wire import ASKS, CHAT, HI, MESSAGES, RESPONSES, TEXT, send_raw

COUNT = f"{MESSAGES}/count_tokens"
SMALL = {**ASKS, COUNT: {"messages": HI}, "/tokenize": {"prompt": "a b"}}
SMALL |= {"/detokenize": {"tokens": [5]}}
LARGE = {"user": "x" * 20_000, "max_tokens": 2}


@pytest.fixture(scope="module")
def http(shared_model):
    with serving(create_app(shared_model)) as url, httpx.Client(base_url=url) as client:
        client.timeout = PATIENCE
        yield client


def complaint(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COUNT, "/tokenize"])
def test_counts_are_checked_before_the_items(http, path):
    for name, most in [("input" if path == RESPONSES else "messages", 4096), ("tools", 512)]:
        over, within = (
            complaint(http.post(path, json={**SMALL[path], name: [0] * count}))
            for count in (most + 1, most)
        )
        assert over == f"{name} has {most + 1:,} items, and the limit is {most:,}. Send fewer."
        assert within.startswith(f"{name}.0: ")


@pytest.mark.parametrize("path", [*SMALL, "/page/markdown"])
def test_a_body_holds_a_limited_number_of_values(http, path):
    for filling in ([0] * 100_001, [[]] * 100_001, [{"a": 0}] * 50_001):
        assert "100,000 values" in complaint(http.post(path, json={"x": filling}))


def test_token_ids_and_brackets_in_text_are_not_counted(http):
    many = [5] * 100_001
    assert guards.parse_object(json.dumps({"tokens": many}).encode()) == {"tokens": many}
    for prompt in (many, [many], '\\"[{\\' * 60_000):
        assert "context length" in complaint(http.post(TEXT, json={"prompt": prompt}))


def test_only_the_first_bad_item_of_a_list_is_described():
    bad = [None] * 999
    fields = {"messages": [{"role": "user", "content": bad}], "stop": bad, "tools": bad}
    with pytest.raises(ValueError) as caught:
        ChatRequest.model_validate({**fields, "logit_bias": dict.fromkeys(map(str, range(999)))})
    assert caught.value.error_count() < 10


@pytest.fixture
def gate(monkeypatch):
    """Holds the validation of large bodies, and lists those that have reached it."""
    reached, opened, parse = [], threading.Event(), Body.parse.__func__

    def held(cls, data):
        if "user" in data:
            reached.append(data)
            assert opened.wait(PATIENCE)
        return parse(cls, data)

    monkeypatch.setattr(Body, "parse", classmethod(held))
    yield reached, opened
    opened.set()


@pytest.mark.parametrize("path", SMALL)
def test_large_bodies_delay_no_small_one_and_are_dropped_with_their_clients(
    http, shared_model, gate, caplog, path
):
    caplog.set_level("INFO", "ct2stream.server")
    reached, opened = gate
    with send_raw(http, SMALL[path] | LARGE | {"max_tokens": 900}, path):
        wait_for(lambda: reached)
        for _ in range(3):
            send_raw(http, SMALL[path] | LARGE, path).close()
        wait_for(lambda: caplog.text.count("status=499") == 3)
        for other in ("/tokenize", CHAT):
            assert http.post(other, json=SMALL[other] | {"max_tokens": 1}).status_code == 200
    http.get("/health")
    opened.set()
    wait_for(lambda: caplog.text.count("status=499") == 4)
    assert len(reached) == 1
    assert http.post(path, json=SMALL[path] | LARGE).status_code == 200
    wait_for(lambda: not shared_model.stats().running + shared_model.stats().waiting)


@pytest.mark.parametrize("path", [COUNT, "/tokenize", "/detokenize"])
def test_a_long_conversation_waits_for_no_tokenization(http, gate, path):
    with send_raw(http, SMALL[path] | LARGE, path):
        wait_for(lambda: gate[0])
        long = {"messages": HI, "max_tokens": 1, "metadata": {"padding": LARGE["user"]}}
        assert http.post(CHAT, json=long).status_code == 200


def test_long_markdown_delays_nothing_else_and_is_dropped_with_its_client(
    http, monkeypatch, caplog
):
    caplog.set_level("INFO", "ct2stream.server")
    path, long, to_json = "/page/markdown", {"texts": [LARGE["user"]]}, markdown.to_json
    reached, opened = [], threading.Event()

    def held(texts):
        if texts == long["texts"]:
            reached.append(texts)
            assert opened.wait(PATIENCE)
        return to_json(texts)

    monkeypatch.setattr(markdown, "to_json", held)
    with send_raw(http, long, path):
        try:
            wait_for(lambda: reached)
            send_raw(http, long, path).close()
            wait_for(lambda: "status=499" in caplog.text)
            assert http.post(path, json={"texts": ["a"]}).json() == [[[0, ["p", {}, "a"]]]]
            for other in ("/tokenize", CHAT):
                assert http.post(other, json=SMALL[other] | LARGE).status_code == 200
        finally:
            opened.set()
        assert http.post(path, json=long).status_code == 200
    assert len(reached) == 2
