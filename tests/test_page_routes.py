"""The chat page's routes, with no browser."""

import pytest
from starlette.testclient import TestClient

from ct2stream.server import create_app
from ct2stream.server.page import markdown


@pytest.fixture
def client(shared_model):
    app = create_app(shared_model, api_key="sesame")
    return TestClient(app, headers={"Authorization": "Bearer sesame"})


def parse(client, *texts):
    answer = client.post("/page/markdown", json={"texts": texts}).json()
    return [[node for _, node in blocks] for blocks in answer]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def test_only_markdown_needs_the_key(client):
    del client.headers["Authorization"]
    assert client.post("/page/markdown", json={"texts": []}).status_code == 401
    assert client.get("/page/main.js").headers["content-type"].startswith("text/javascript")
    assert client.get("/page/markdown.py").status_code == 404
    policies = {client.get("/").headers["content-security-policy"] for _ in range(2)}
    assert len(policies) == 2  # a nonce is used once


@pytest.mark.parametrize("body", [{}, {"texts": "a"}, {"texts": [1]}])
def test_a_bad_body(client, body):
    response = client.post("/page/markdown", json=body)
    assert response.status_code == 400 and "list of strings" in response.text


@pytest.mark.parametrize(
    "address", ["javascript:x", "JaVa&#115;cript:x", "data:image/png;base64,x", "//x", "x", "tel:1"]
)
def test_links_lead_only_to_the_web_and_to_mail(client, address):
    nodes = parse(client, f"[a]({address}) ![b]({address}) <{address}>\n\n[c]: {address}")
    assert "href" not in str(nodes) and "src" not in str(nodes)


def test_code_keeps_its_text_in_every_language(client):
    code = '\n\tif x < 1: "é" # <b>\n  '
    languages = [*markdown._LANGUAGES, "Python", "unknown", ""]
    blocks = parse(client, *(f"```{language}\n{code}\n```" for language in languages))
    assert {text_of(node) for [node] in blocks} == {code}


def test_what_is_too_deep_or_too_long_stays_plain(client):
    deep, long = "*" * 2000 + "a" + "*" * 2000, "*a*" + " " * markdown.MAX_PARSED
    assert parse(client, deep, long) == [[["p", {}, deep]], [["p", {}, long]]]
