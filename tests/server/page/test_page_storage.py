"""The chat page, in Chromium: nothing that was typed or said is lost."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.page.pages import button, configure, idle, shows, tab, visits

BASE = "ct2stream:/llm/"
# As the first release wrote it. The last turn was saved by a reload before its first token.
RELEASED = [
    {
        "question": "Why?\n<b>Really</b>",
        "replies": [
            {"text": "Because.", "figures": "first token 0.43\xa0s · 12.1\xa0tokens/s"},
            {"text": "Who **knows**", "figures": "first token 0.44\xa0s · cut at the limit"},
        ],
        "chosen": 1,
    },
    {"question": "And then?", "replies": [{"text": "", "figures": ""}], "chosen": 0},
]
FILL = """() => {
    for (let size = 2 ** 23, filler = ""; size >= 1; size /= 2) {
        try {
            localStorage.filler = filler + "x".repeat(size);
            filler = localStorage.filler;
        } catch {}
    }
}"""


@pytest.fixture
def visit(browser, shared_model):
    with visits(browser, shared_model) as visit:
        yield visit


def put(page, key, text):
    page.evaluate("([key, text]) => localStorage.setItem(key, text)", [key, text])


def stored(page):
    return page.evaluate("({...localStorage})")


def listed(page, *names):
    expect(page.locator("#chats a span")).to_have_text(list(names))


def reopen(page, name):
    page.get_by_role("link", name=name).click()


def test_two_tabs_keep_their_own_conversations(visit):
    site, first = visit()
    site.exchange(first, "A", "a")
    second = tab(first.context, site.url)
    site.exchange(second, "B", "b")
    listed(first, "B", "A")
    for page, texts in (first, "Aa"), (second, "Bb"):
        page.reload()
        shows(page, *texts)
        listed(page, "B", "A")


def test_one_conversation_in_two_tabs(visit):
    site, first = visit()
    reply = site.ask(first, "A")
    reply.write("a")
    second = tab(first.context, first.url)
    expect(second.locator(".progress")).to_contain_text("another tab")
    expect(second.locator("#send")).to_be_disabled()
    second.fill("#message", "Meanwhile")
    expect(first.locator("#message")).to_have_value("Meanwhile")
    reply.end("a")
    idle(second)
    expect(second.locator("#message")).to_have_value("Meanwhile")
    reply = site.exchange(second, "B", "b")
    assert reply.contents == ["A", "aa", "B"]
    shows(first, "A", "aa", "B", "b")


def test_changes_made_at_once_in_two_tabs_are_both_kept(visit):
    site, first = visit()
    site.exchange(first, "A", "a")
    deaf = first.context.new_page()  # as if the news had yet to reach it
    deaf.add_init_script("addEventListener('storage', event => event.stopImmediatePropagation())")
    deaf.goto(first.url)
    site.exchange(first, "B", "b")
    site.exchange(deaf, "C", "c")
    for page, texts in (first, "AaBb"), (deaf, "AaCc"):
        page.reload()
        shows(page, *texts)


def test_a_reload_before_the_first_token(visit):
    site, page = visit()
    text = "A long text. " * 500
    site.ask(page, text)
    expect(page.locator(".progress")).to_contain_text("Reading the prompt")
    page.reload()
    shows(page, text, "")
    button(page, "Retry").click()
    site.reply().end("Read.")
    shows(page, text, "Read.")
    expect(page.locator(".versions")).to_have_count(0)


def test_a_reply_whose_tab_crashed(visit):
    site, page = visit()
    site.exchange(page, "A", "a")
    [(key, text)] = [item for item in stored(page).items() if ":chat:" in item[0]]
    record = json.loads(text)
    record["turns"][0]["replies"][0]["finish"] = None
    record["saved"] -= 4000
    put(page, key, json.dumps(record))
    page.reload()
    expect(button(page, "Retry")).to_be_enabled()


def test_the_draft_and_the_settings(visit):
    site, page = visit()
    fields = {"system": "Be kind.", "temperature": "0", "limit": "7", "schema": "{}"}
    configure(page, **fields)
    page.select_option("#count", "2")
    page.keyboard.press("Escape")
    page.click("#message")
    page.keyboard.type("One")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.reload()
    for name, value in {**fields, "count": "2", "message": "One\ntwo"}.items():
        expect(page.locator(f"#{name}")).to_have_value(value)
    later = tab(page.context, site.url)
    page.close()
    configure(later, limit="8")
    reopen(later, "One two")
    later.keyboard.press("Enter")
    body = site.reply().body
    assert (body["n"], body["temperature"], body["max_tokens"]) == (2, 0, 7)
    assert body["messages"][-1]["content"] == "One\ntwo"


def test_conversations_stream_while_another_is_open(visit):
    site, page = visit()
    first = site.ask(page, "First")
    first.write("1")
    button(page, "New chat").click()
    second = site.ask(page, "Second")
    assert second.contents == ["Second"]
    expect(page.locator("#chats .replying")).to_have_count(2)
    second.write("2")
    first.end("1")
    expect(page.locator("#chats .replying")).to_have_count(1)
    shows(page, "Second", "2")
    reopen(page, "First")
    shows(page, "First", "11")
    second.end("2")
    page.go_back()
    shows(page, "Second", "22")


def test_renaming_deleting_and_undoing(visit):
    site, page = visit()
    site.exchange(page, "A", "a")
    page.fill("#title", "Named")
    button(page, "New chat").click()
    site.ask(page, "B").write("b")
    shows(page, "B", "b")
    button(page, "Delete “B”").dblclick(delay=60)
    listed(page, "Named")
    button(page, "Undo").click()
    shows(page, "B", "b")
    idle(page)
    button(page, "Delete “Named”").click()
    page.reload()
    listed(page, "B")
    button(page, "Delete “B”").click()
    assert stored(page) == {}


def test_undo_spares_a_conversation_that_took_the_address(visit):
    site, page = visit()
    site.exchange(page, "A", "a")
    button(page, "New chat").click()
    button(page, "Delete “A”").click()
    page.go_back()
    site.exchange(page, "B", "b")
    button(page, "Undo").click()
    page.reload()
    shows(page, "A", "a")
    reopen(page, "B")
    shows(page, "B", "b")


def test_deleting_reaches_the_tab_that_is_streaming(visit):
    site, first = visit()
    site.ask(first, "A").write("a")
    second = tab(first.context, first.url)
    shows(second, "A", "a")
    with first.expect_event("requestfailed", lambda request: "completions" in request.url):
        button(second, "Delete “A”").click()
    listed(first)
    expect(first.locator("#undo")).to_contain_text("Deleted “A”")
    assert site.exchange(first, "B", "b").contents == ["B"]
    listed(second, "B")
    button(second, "Undo").click()
    shows(second, "A", "a")
    listed(first, "B", "A")
    shows(first, "B", "b")
    first.reload()

    # Both tabs offer to undo, which brings it back once.
    button(second, "Delete “B”").click()
    button(first, "Undo").click()
    listed(second, "B", "A")
    button(second, "Undo").click()
    shows(second, "B", "b")
    listed(second, "B", "A")


def test_a_first_message_that_is_taken_back_is_no_deletion(visit):
    site, first = visit()
    site.ask(first, "A")
    second = tab(first.context, first.url)
    shows(second, "A", "")
    button(first, "Stop").click()
    expect(second.locator("#message")).to_have_value("A")
    expect(second.locator("#undo")).to_be_empty()


def test_records_from_before_rewrites_and_skips_were_kept(visit):
    def turn(parent, question, *replies, **rest):
        replies = [
            {"text": text, "reasoning": "", "calls": calls, "finish": "stop"}
            for text, calls in replies
        ]
        return {"parent": parent, "question": question, "replies": replies, "chosen": 0, **rest}

    x, y = ({"id": id, "name": "weather", "arguments": "{}"} for id in "xy")
    turns = [
        turn(None, "Hidden", ("h", [])),
        turn(None, "A", ("x", [x]), ("y", [y]), chosen=1),  # picked after the other was answered
        turn(1, "Sun", ("Fine", []), call={"id": "x", "name": "weather"}),
    ]
    record = {"version": 1, "title": "", "updated": 1, "saved": 1, "turns": turns, "leaf": 2}
    form = {"text": "Draft", "edit": {"turn": 0, "text": "Rewrite"}, "settings": {}, "created": 1}
    site, page = visit()
    put(page, f"{BASE}:chat:old", json.dumps(record))
    put(page, f"{BASE}:form:old", json.dumps(form))
    page = tab(page.context, f"{site.url}/#old")
    shows(page, "A", "x", "y", "Sun", "Fine")
    button(page, "Send").click()
    reply = site.reply()
    assert reply.contents == ["A", "x", "Sun", "Fine", "Draft"]
    assert reply.body["messages"][2]["role"] == "tool"
    reply.end()
    button(page, "Previous version").click()
    button(page, "Edit").click()
    expect(page.locator("#message")).to_have_value("Rewrite")


@pytest.mark.parametrize("full", [False, True])
def test_the_first_releases_conversation_is_brought_over(visit, full):
    site, page = visit()
    put(page, BASE, json.dumps(RELEASED, ensure_ascii=False))
    if full:
        page.evaluate(FILL)
        page.reload()
        expect(page.locator("#storage")).to_contain_text("full")
        assert json.loads(stored(page)[BASE]) == RELEASED
        page.evaluate("localStorage.removeItem('filler')")
    page = tab(page.context, site.url)
    page.reload()
    shows(page, "Why?\n<b>Really</b>", "Because.", "Who knows", "And then?", "")
    expect(page.locator(".figures").nth(1)).to_have_text("first token 0.44 s · cut at the limit")
    expect(page.locator("#chats li")).to_have_count(1)
    button(page, "Retry").click()
    assert site.reply().contents == ["Why?\n<b>Really</b>", "Who **knows**", "And then?"]
    assert BASE not in stored(page)


def test_what_cannot_be_read_is_left_alone(visit):
    site, page = visit()
    empty = {"version": 1, "title": "", "turns": [], "leaf": None}
    records = {
        BASE: '[{"question": 1}]',
        f"{BASE}:chat:cut": '{"version": 1, "tur',
        f"{BASE}:chat:newer": json.dumps({**empty, "version": 2}),
        f"{BASE}:chat:lost": json.dumps({**empty, "leaf": 3}),
        f"{BASE}:form:odd": '{"text": 5}',
        "ct2stream:/llm/other/": json.dumps(RELEASED),
    }
    for key, text in records.items():
        put(page, key, text)
    page = tab(page.context, f"{site.url}/#newer")
    expect(page.locator("#storage")).to_contain_text("left as it is")
    site.exchange(page, "A", "a")
    listed(page, "A")
    assert records.items() <= stored(page).items()


def test_full_storage(visit):
    site, page = visit()
    site.exchange(page, "Old", "words " * 1000)
    button(page, "New chat").click()
    page.evaluate(FILL)
    site.exchange(page, "New", "n")
    expect(page.locator("#storage")).to_contain_text("storage is full")
    button(page, "Delete “Old”").click()
    expect(page.locator("#storage")).to_be_hidden()
    page.reload()
    shows(page, "New", "n")


@pytest.mark.parametrize("getter", ["throw new DOMException('', 'SecurityError')", "return null"])
def test_storage_that_is_off(visit, getter):
    site, page = visit(
        before=f"""for (const name of ["localStorage", "sessionStorage"])
            Object.defineProperty(window, name, {{get() {{ {getter} }}}})"""
    )
    expect(page.locator("#storage")).to_contain_text("Storage is off")
    site.exchange(page, "A", "a")
    button(page, "New chat").click()
    reopen(page, "A")
    shows(page, "A", "a")
