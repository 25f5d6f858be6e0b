"""The chat page, in Chromium."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from ct2stream.server import create_app
from ct2stream.text.vocabulary import Vocabulary
from tests.helpers import PATIENCE, serving, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def visit(browser, shared_model):
    """Opens the page of an app that is mounted under a path."""
    with ExitStack() as stack:
        requests, errors = [], []

        def visit(model=shared_model, **options):
            app = Starlette(routes=[Mount("/llm", create_app(model, name="tiny", **options))])
            url = stack.enter_context(serving(app))
            page = stack.enter_context(browser.new_page())
            page.on("request", lambda request: requests.append((url, request.url)))
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(f"{url}/llm")
            page.fill("#limit", "30")
            return page

        yield visit
        assert not errors and all(asked.startswith(f"{url}/llm") for url, asked in requests)


def say(page, text, wait=True):
    page.fill("#message", text)
    with page.expect_request("**/completions") as sent:
        page.press("#message", "Enter")
    if wait:
        expect(page.locator("#send")).to_be_visible()
    return sent.value.post_data_json["messages"]


def test_side_by_side_replies_and_the_conversation(visit):
    page = visit()
    expect(page.locator("#model")).to_have_text("tiny")
    page.select_option("#count", "3")
    say(page, "First")
    texts = page.locator(".text").all_text_contents()
    assert len(set(texts)) == 3
    assert len({card.bounding_box()["y"] for card in page.locator(".reply").all()}) == 1
    expect(page.locator(".figures").first).to_have_text(re.compile(r"first token .*tokens/s"))
    page.locator(".pick").nth(1).click()
    page.reload()
    assert [message["content"] for message in say(page, "Second")] == ["First", texts[1], "Second"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("[document.body, log].every(e => e.scrollWidth <= e.clientWidth)")
    page.click("#clear")
    assert len(say(page, "Third")) == 1


def test_it_streams_and_stops(visit, spied):
    model, spy = spied()
    spy.allow(10)
    page = visit(model)
    page.fill("#temperature", "0")
    say(page, "Hi", wait=False)
    expect(page.locator(".text")).not_to_be_empty()
    page.click("#stop")
    expect(page.locator("#send")).to_be_visible()
    wait_for(lambda: not model.stats().running)
    spy.allow()
    kept = page.locator(".text").text_content()
    assert say(page, "Go on")[1] == {"role": "assistant", "content": kept}


def test_text_stays_text(visit, monkeypatch):
    monkeypatch.setattr(Vocabulary, "bytes", lambda *_: MARKUP.encode())
    page = visit()
    page.fill("#limit", "1")
    say(page, MARKUP)
    assert page.locator(".question, .text").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("main img, main b").count() == 0


def test_an_error_gives_the_message_back(visit):
    page = visit(api_key="sesame")
    say(page, "Hi")
    expect(page.locator("#error")).to_contain_text("API key")
    expect(page.locator("#message")).to_have_value("Hi")
    page.fill("#key", "sesame")
    say(page, "x y " * 2000)
    expect(page.locator("#error")).to_contain_text("maximum context length")
    assert len(say(page, "Hi")) == 1
    expect(page.locator(".figures")).to_contain_text("first token")
