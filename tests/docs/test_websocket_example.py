"""The WebSocket example's stop button, in Chromium."""

import runpy

from playwright.sync_api import expect

from tests.helpers import PATIENCE, ROOT, serving, wait_for


def test_the_stop_button(browser, spied, monkeypatch):
    app = runpy.run_path(str(ROOT / "examples/websocket_chat.py"))["app"]
    model, spy = spied()
    heard = []
    model.on_result(lambda result: heard.append(result.usage.prompt_tokens))
    monkeypatch.setattr("ct2stream.load", lambda _: model)
    spy.allow(30)
    with serving(app) as url, browser.new_page() as page:
        page.goto(url)
        page.wait_for_function("socket.readyState === WebSocket.OPEN")
        page.fill("#box", "Hi")
        page.press("#box", "Enter")
        wait_for(spy.holds)
        page.click("#halt")
        expect(page.locator("#log")).to_contain_text("[cancelled]", timeout=PATIENCE * 1000)
        spy.allow()
        page.fill("#box", "Go on")
        page.press("#box", "Enter")
        expect(page.locator("#log")).to_contain_text("[length]", timeout=PATIENCE * 1000)
    assert heard[1] > heard[0] + 20  # the stopped reply is history
