"""The chat page, in Chromium: text goes where it was meant to, and the reader stays put."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.page.pages import PHONE, button, configure, idle, send, shows, visits

FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture
def visit(browser, shared_model):
    with visits(browser, shared_model) as visit:
        yield visit


def holds(page, text):
    expect(page.locator("#message")).to_have_value(text)


def regenerate(site, page, answer, nth=0):
    button(page, "Regenerate").nth(nth).click()
    site.reply().end(answer)
    idle(page)


def test_a_rewrite_waits_with_its_message(visit):
    site, page = visit()
    site.exchange(page, "A", "a1")
    regenerate(site, page, "a2")
    site.exchange(page, "B", "b")
    page.fill("#message", "Draft")
    for nth, text in enumerate(["A rewritten", "B rewritten"]):
        button(page, "Edit").nth(nth).click()
        page.fill("#message", text)
    button(page, "Previous version").click()  # which hides both
    holds(page, "Draft")
    assert site.exchange(page, "C", "c").contents == ["A", "a1", "C"]
    page.reload()
    button(page, "Next version").click()
    expect(page.locator(".rewrite")).to_have_count(2)
    button(page, "Edit").last.click()
    holds(page, "B rewritten")
    button(page, "Edit").first.click()
    holds(page, "A rewritten")
    regenerate(site, page, "a3")  # which hides them too
    expect(page.locator("#mode")).to_be_empty()
    holds(page, "")


def test_escape_cancels_an_edit_or_a_renaming(visit):
    site, page = visit()
    site.exchange(page, "A", "a")
    page.fill("#title", "Named")
    page.fill("#message", "Draft")
    button(page, "Edit").click()
    page.fill("#title", "Mistake")
    page.keyboard.press("Escape")
    expect(page.locator("#title")).to_have_value("Named")
    holds(page, "A")
    page.keyboard.press("Escape")
    page.reload()
    holds(page, "Draft")
    expect(page.locator("#title")).to_have_value("Named")


def test_leaving_an_edit_keeps_the_rewrite(visit):
    site, page = visit()
    site.exchange(page, "A", "a")
    button(page, "Edit").click()
    for leave in lambda: page.keyboard.press("Escape"), button(page, "Cancel").click:
        page.keyboard.type("!")
        leave()
        holds(page, "")
        page.reload()
        expect(page.locator(".rewrite")).to_be_visible()
        button(page, "Edit").click()
    holds(page, "A!!")
    page.fill("#message", "")
    page.keyboard.press("Escape")
    expect(page.locator("#mode")).to_be_empty()
    expect(page.locator(".rewrite")).to_have_count(0)


def test_a_version_comes_back_with_the_branch_that_was_left(visit):
    site, page = visit()
    site.exchange(page, "A", "a1")
    site.exchange(page, "B", "b1")
    site.exchange(page, "C", "c")
    regenerate(site, page, "b2", nth=1)
    button(page, "Previous version").click()
    regenerate(site, page, "a2")
    for _ in "left for a new version", "left by the arrow":
        page.reload()
        button(page, "Previous version").click()
        shows(page, "A", "a1", "B", "b1", "C", "c")
        button(page, "Next version").first.click()
        shows(page, "A", "a2")


def test_a_result_stays_with_the_reply_that_asked_for_it(visit):
    site, page = visit()
    page.select_option("#count", "2")
    reply = site.ask(page, "Weather?")
    reply.call("Lyon", '"Lyon"')
    reply.call("Oslo", '"Oslo"', choice=1)
    reply.end(reason="tool_calls")
    idle(page)
    page.select_option("#count", "1")
    site.exchange(page, "Sun", "Warm")
    button(page, "Use this").click()
    expect(page.locator("#mode")).to_contain_text('weather("Oslo")')
    *_, result = site.exchange(page, "Snow", "Cold").body["messages"]
    assert result == {"role": "tool", "tool_call_id": "Oslo", "content": "Snow"}
    expect(page.locator(".versions")).to_have_count(0)
    button(page, "Use this").click()
    shows(page, "Weather?", "", "", "Sun", "Warm")
    reply = site.ask(page, "Thanks")
    assert reply.body["messages"][2] == {"role": "tool", "tool_call_id": "Lyon", "content": "Sun"}


def test_calls_on_a_phone(visit):
    site, page = visit(device=PHONE)
    reply = site.ask(page, "Weather?")
    for index, city in enumerate(["Lyon", "Oslo"]):
        reply.call(city, f'{{"unit": "celsius", "days": 3, "city": "{city}"}}', index=index)
    reply.end(reason="tool_calls")
    idle(page)
    send(page, "Sun")
    expect(page.locator("#mode span")).to_have_text(re.compile("Result 2 of 2: .*Oslo"))
    expect(page.locator("#mode code")).to_be_in_viewport(ratio=1)
    button(page, "Skip").tap()
    page.fill("#message", "Never mind")
    page.reload()
    button(page, "Send").tap()
    assert site.reply().body["messages"][-1] == {"role": "user", "content": "Never mind"}


def test_enter_twice_on_a_control_sends_no_draft(visit):
    site, page = visit()
    page.clock.set_fixed_time(1e9)  # however slow the machine, two presses are close together
    page.select_option("#count", "2")
    site.exchange(page, "A", "a1")
    regenerate(site, page, "a2")
    page.fill("#message", "Draft")

    def twice(control):
        control.press("Enter")
        page.keyboard.press("Enter")

    for name, text in ("Previous version", "a1"), ("Next version", "a2"):
        twice(button(page, name))
        shows(page, "A", text, "")
        expect(button(page, name)).to_be_focused()
    twice(button(page, "Use this"))
    expect(button(page, "In use")).to_be_focused()
    for control in button(page, "Edit"), button(page, "Cancel"), page.locator("#title"):
        twice(control)
    twice(page.get_by_role("link", name="A"))
    page.keyboard.type("!")
    page.keyboard.press("Enter")
    assert site.reply().contents == ["A", "", "Draft!"]


def test_a_mistake_in_the_settings_on_a_phone(visit):
    _, page = visit(device={**PHONE, "viewport": {"width": 360, "height": 420}})  # with a keyboard
    configure(page, system="Kept")
    configure(page, system="Changed", schema="{")
    for part in page.locator("#mistake"), page.locator("#schema"), button(page, "Cancel"):
        expect(part).to_be_in_viewport(ratio=1)
    page.locator("#schema").tap(trial=True)  # nothing covers it
    button(page, "Cancel").tap()
    expect(page.locator("#dialog")).to_be_hidden()
    page.reload()
    expect(page.locator("#system")).to_have_value("Kept")
    expect(page.locator("#schema")).to_have_value("")


def test_the_log_follows_until_the_reader_moves(visit):
    site, page = visit()
    reply, log = site.ask(page, "Hi"), page.locator("#log")

    def grow(word):
        reply.write("Line\n\n" * 30 + f"*{word}*\n\n")
        expect(page.locator(".text em").last).to_have_text(word)
        return page.locator(".text em").last

    expect(grow("One")).to_be_in_viewport()
    page.keyboard.insert_text("A draft\nof\nseveral\nlines")
    expect(grow("Two")).to_be_in_viewport()
    page.set_viewport_size({"width": 900, "height": 500})
    expect(grow("Three")).to_be_in_viewport()
    place = log.evaluate("log => log.scrollTop -= 5")
    page.keyboard.type("!")
    grow("Four")
    assert log.evaluate("log => log.scrollTop") == place
    log.evaluate("log => log.scrollTop = log.scrollHeight")
    expect(grow("Five")).to_be_in_viewport()


def test_the_arrows_stay_in_place_when_the_version_changes(visit):
    site, page = visit()
    site.exchange(page, "A", "Line\n\n" * 40)
    site.exchange(page, "B", "Line\n\n" * 40 + "*Long*")
    regenerate(site, page, "*Short*", nth=1)
    expect(page.locator(".text em")).to_have_text("Short")

    def change(name, text):
        place = page.locator(".versions").bounding_box()["y"]
        button(page, name).click()
        expect(page.locator(".text em")).to_have_text(text)
        page.evaluate(FRAMES)
        assert page.locator(".versions").bounding_box()["y"] == pytest.approx(place, abs=1)

    change("Previous version", "Long")
    page.locator("#log").evaluate("log => log.scrollTop += 300")
    change("Next version", "Short")


def test_conversations_that_start_alike(visit):
    site, page = visit()
    start = "Please translate this into French. " * 10
    for text in "Other", f"{start}The cat", f"{start}The cow", "Hi", "Hi":
        site.exchange(page, text, "Done")
        button(page, "New chat").click()
    time = re.compile(r"\d:\d\d:\d\d")
    expect(page.locator(".hint")).to_have_text([time, time, "…cow Done", "…cat Done"])
