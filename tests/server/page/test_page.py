"""The chat page, in Chromium: asking, and reading the replies."""

import json
import re
from itertools import pairwise

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.helpers import wait_for
from tests.server.page.pages import PHONE, button, configure, idle, send, shows, visits

RICH = """# Title
Some *emphasis*, `code` and [a link][ref].

1. one

2. two
   - nested

| Left | Right |
|---|--:|
| a | b |

> Quoted

```python
def f():  # a comment that is much too long to fit on the screen of a phone
    return "<b>", 1
```
[ref]: https://example.com/"""


@pytest.fixture
def visit(browser, shared_model):
    with visits(browser, shared_model) as visit:
        yield visit


def say(page, text):
    """Sends to the real model, and gives the contents of the request's messages."""
    with page.expect_request("**/completions") as sent:
        send(page, text)
    idle(page)
    return [message["content"] for message in sent.value.post_data_json["messages"]]


def select(locator, start, end):
    script = """(e, [start, end]) => {
        const text = document.createTreeWalker(e, NodeFilter.SHOW_TEXT).nextNode();
        getSelection().setBaseAndExtent(text, start, text, end);
    }"""
    locator.evaluate(script, [start, end])


def test_side_by_side_replies(visit):
    _, page = visit(scripted=False)
    expect(page.locator("#model-name")).to_have_text("tiny")
    configure(page, limit="30")
    page.select_option("#count", "3")
    say(page, "First")
    assert len({card.bounding_box()["y"] for card in page.locator(".reply").all()}) == 1
    figures = re.compile(r"first\stoken\s[\d.]+\ss\s·\s[\d.]+\stokens/s\s·\s\d+\sof\s\d+\scached")
    expect(page.locator(".figures")).to_have_text([figures] * 3)
    page.locator(".pick").nth(1).click()
    with page.expect_download() as saved:
        button(page, "Download this conversation").click()
    texts = [r["text"] for r in json.loads(saved.value.path().read_text())["turns"][0]["replies"]]
    assert len(set(texts)) == 3
    page.reload()
    assert say(page, "Second") == ["First", texts[1], "Second"]


def test_escape_stops_the_model_and_keeps_the_text(visit, spied):
    model, spy = spied()
    spy.allow(0)
    results = []
    model.on_result(results.append)
    _, page = visit(model, scripted=False)
    configure(page, temperature="0", limit="30")
    page.keyboard.type("Hi")
    page.keyboard.press("Enter")
    expect(page.locator(".progress")).to_contain_text("Reading the prompt")
    spy.allow(10)
    expect(page.locator(".text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(page.locator("#message")).to_be_focused()
    assert wait_for(lambda: results)[0].finish_reason == "cancelled"
    spy.allow()
    assert say(page, "Go on")[1]


def test_the_key(visit):
    _, page = visit(scripted=False, api_key="sésame ключ")
    expect(page.locator("#key")).to_be_focused()
    button(page, "New chat").click()
    expect(page.locator("#key")).to_be_focused()
    configure(page, limit="5")
    expect(page.locator("#key")).to_be_focused()
    with page.expect_response("**/models"):
        send(page, "Hi")
    idle(page)
    expect(page.locator("#error")).to_contain_text("needs its API key")
    expect(page.locator("#message")).to_have_value("Hi")
    page.keyboard.insert_text("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_have_text("That key was refused.")
    page.route("**/models", lambda route: route.abort(), times=1)
    page.fill("#key", "sésame ключ")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("The server cannot be reached")
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_be_focused()
    expect(page.locator("#error")).to_be_hidden()
    page.reload()
    assert say(page, "Hi") == ["Hi"]
    expect(page.locator(".figures")).to_contain_text("first token")
    assert "same" not in page.evaluate("JSON.stringify(localStorage)")


def test_outgrowing_the_context(visit, shared_model):
    _, page = visit(scripted=False)
    configure(page, limit="2")
    say(page, "x y " * 2000)
    expect(page.locator("#error")).to_contain_text("context length")
    expect(page.locator("#message")).to_have_value("x y " * 2000)
    long = "x y " * (shared_model.context_length * 60 // len(shared_model.tokenize("x y " * 100)))
    assert say(page, long) == [long]
    expect(page.locator(".dropped, #error:visible")).to_have_count(0)
    say(page, long)
    expect(page.locator(".dropped")).to_contain_text("The 2 oldest messages were left out")


def test_a_stopped_reply_keeps_the_note_on_what_was_left_out(visit, spied, shared_model):
    model, spy = spied(context_length=shared_model.context_length)
    _, page = visit(model, scripted=False)
    configure(page, limit="20")
    long = "x y " * (shared_model.context_length * 60 // len(shared_model.tokenize("x y " * 100)))
    say(page, long)
    spy.allow(spy.steps + 10)
    send(page, long)
    expect(page.locator(".text").nth(1)).not_to_be_empty()
    button(page, "Stop").click()
    idle(page)
    page.reload()
    expect(page.locator(".dropped")).to_contain_text("The 2 oldest messages were left out")


def test_a_schema_shapes_the_reply(visit):
    _, page = visit(scripted=False)
    configure(page, schema='{"enum": ["*a*"]')
    expect(page.locator("#mistake")).to_contain_text("The schema is not valid JSON")
    page.keyboard.press("Escape")
    send(page, "Hi")
    expect(page.locator("#schema")).to_be_focused()
    page.fill("#schema", '{"enum": ["*a*"]}')
    button(page, "Done").click()
    expect(page.locator("#in-force")).to_have_text("JSON schema")
    say(page, "Hi")
    expect(page.locator(".text pre")).to_have_text('"*a*"')


def test_a_schema_that_constrains_nothing_is_refused(visit):
    _, page = visit(scripted=False)
    configure(page, schema={"city": "string"})
    with page.expect_response("**/completions") as answer:
        send(page, "Hi")
    assert answer.value.status == 400
    expect(page.locator("#error")).to_contain_text("'city' is not a JSON Schema keyword")
    expect(page.locator("#message")).to_have_value("Hi")


def test_only_the_reply_that_fails_its_schema_is_marked(visit, load):
    short, long = "a", "b c " * 20  # the first fails long before the second can end
    options = {"json_schema": {"enum": [short, long]}, "temperature": 2, "max_tokens": 200}
    model = load()
    values = (model.chat("Hi", seed=seed, **options).result().parsed for seed in range(99))
    seed = next(seed for seed, (one, other) in enumerate(pairwise(values)) if one != other)
    _, page = visit(scripted=False, defaults={"seed": seed})
    schema = {"enum": [short, long], "not": {"pattern": "a"}}
    configure(page, schema=schema, temperature="2", limit="200")
    page.select_option("#count", "2")
    say(page, "Hi")
    expect(page.locator("#error")).to_contain_text("breaks '#/not'")
    page.reload()
    expect(page.locator(".reply pre")).to_have_count(2)
    endings = {
        (json.loads(one.locator("pre").text_content()), *one.locator(".ending").all_text_contents())
        for one in page.locator(".reply").all()
    }
    assert endings == {(short, "This reply failed the check against its schema.Retry"), (long,)}


def test_a_server_that_dies_mid_reply(visit):
    site, page = visit()
    reply = site.ask(page, "Hi")
    reply.write("**Half** a")
    expect(page.locator(".text strong")).to_have_text("Half")
    site.close()
    expect(page.locator("#error")).to_have_text("The connection to the server was lost.")
    expect(page.locator(".ending")).to_contain_text("This reply was cut off.")
    button(page, "Retry").click()
    expect(page.locator("#error")).to_contain_text("The server cannot be reached")
    shows(page, "Hi", "Half a")


def test_retry_after_a_failure(visit):
    site, page = visit()
    reply = site.ask(page, "Hi")
    reply.write("Half")
    reply.event({"error": {"message": "The engine failed."}})
    expect(page.locator("#error")).to_have_text("The engine failed.")
    page.reload()
    button(page, "Retry").click()
    again = site.reply()
    assert again.contents == ["Hi"]
    again.end("Whole")
    shows(page, "Hi", "Whole")
    expect(page.locator(".ending")).to_have_count(0)


def test_a_double_click_is_one_action(visit):
    site, page = visit()
    page.fill("#message", "One")
    page.dblclick("#send", delay=60)
    site.reply().write("Going")
    shows(page, "One", "Going")
    page.fill("#message", "Two")
    page.dblclick("#stop", delay=60)
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(page.locator("#message")).to_have_value("Two")
    expect(page.locator("#message")).to_be_focused()
    assert site.replies.empty()


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("Keep this text", " and more.\n\nEnd"),
        ("**Keep this", " bold**\n\nEnd"),
        ("```python\nKeep this = 1", "\n```\nEnd"),
    ],
)
def test_a_selection_stays_while_it_streams(visit, first, rest):
    site, page = visit()
    reply = site.ask(page, "Hi")
    with page.expect_response("**/markdown"):
        reply.write(first)
    place = page.locator(".text code" if "`" in first else ".text p")
    start = place.text_content().index("Keep")
    select(place, start, start + 9)
    reply.end(rest)
    expect(page.locator(".text > p").last).to_have_text("End")
    idle(page)
    assert page.evaluate("getSelection().toString()") == "Keep this"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_markdown_is_drawn_as_it_streams(visit, newline):
    site, page = visit(device={"permissions": ["clipboard-read", "clipboard-write"]})
    text = RICH.replace("\n", newline)
    reply = site.ask(page, "Hi")
    for start in range(0, len(text), 23):
        with page.expect_response("**/markdown") as parsed:
            reply.write(text[start : start + 23])
    assert "Title" not in parsed.value.request.post_data  # only the end is sent again
    expect(page.locator("pre .keyword")).to_have_text(["def", "return"])
    tags = "e => [...e.children].map(child => child.className.trim() || child.localName).join(' ')"
    assert page.locator(".text").evaluate(tags).startswith("h3 p ol table blockquote code")
    expect(page.locator("ol > li")).to_have_text(["one", "twonested"])
    reply.end()
    expect(page.get_by_role("link", name="a link")).to_have_attribute(
        "href", "https://example.com/"
    )
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "\n".join(RICH.split("\n")[-4:-2])
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP
    button(page, "Copy reply").click()
    page.keyboard.press("Control+V")
    expect(page.locator("#message")).to_have_value(RICH)


def test_text_is_plain_while_markdown_is_away(visit):
    site, page = visit()
    reply = site.ask(page, "Hi")
    reply.write("*One*\n\nTwo")
    expect(page.locator(".text em")).to_have_text("One")
    page.route("**/markdown", lambda route: route.abort())
    reply.end(" *three*")
    expect(page.locator(".text p")).to_have_text(["One", "Two *three*"])


def test_markdown_changes_no_text(visit):
    site, page = visit(device=PHONE)
    lines = "[Answer]: 50%\n[City]: Zürich"
    site.exchange(page, "Hi", f"{lines}\n\n|Sign|Use|\n|-|-|\n| `||` | a || b |\n\n12345678.")
    expect(page.locator("td")).to_have_text(["||", "a || b"])
    assert page.locator(".text p").inner_text() == lines
    expect(page.locator(".text li")).to_have_css("list-style-position", "inside")


def test_code_with_no_fence_keeps_its_indentation(visit):
    site, page = visit()
    parts = ["def f():\n    a = 'COUNT(*)', '*'", "  <b>\n\t<i>", "    return a"]
    site.exchange(page, "Hi", "\n\n".join(parts))
    expect(page.locator(".text pre")).to_be_visible()
    assert page.locator(".text :is(p, pre)").all_inner_texts() == parts


def test_text_stays_text(visit):
    site, page = visit()
    markup = "<img src=x onerror=alert(1)><b>bold</b><script>alert(1)</script>"
    reply = site.ask(page, markup)
    call = {"index": 0, "id": markup, "function": {"name": markup, "arguments": markup}}
    reply.write(reasoning_content=markup, tool_calls=[call])
    reply.end(f"{markup} [a](javascript:alert(1)) ![b]({site.url}/b.png)", "tool_calls")
    expect(page.locator(".text a")).to_have_text(["b"])
    shows(page, markup, f"{markup} [a](javascript:alert(1)) b")
    expect(page.locator("body img, body b, body script")).to_have_count(0)
    policy = page.request.get(site.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_editing_and_regenerating_keep_the_earlier_versions(visit):
    site, page = visit()
    configure(page, system="Be brief.")
    site.exchange(page, "A", "a")
    site.exchange(page, "B", "b")
    button(page, "Regenerate").last.click()
    reply = site.reply()
    assert reply.contents == ["Be brief.", "A", "a", "B"]
    assert reply.body["messages"][0]["role"] == "system"
    reply.end("b2")
    page.fill("#message", "A draft")
    button(page, "Edit").first.click()
    page.keyboard.type("2")
    page.reload()
    page.press("#message", "Enter")
    reply = site.reply()
    assert reply.contents == ["Be brief.", "A2"]
    reply.end("a2")
    shows(page, "A2", "a2")
    expect(page.locator("#message")).to_have_value("A draft")
    button(page, "Previous version").click()
    shows(page, "A", "a", "B", "b2")
    button(page, "Previous version").last.click()
    assert site.ask(page, "C").contents == ["Be brief.", "A", "a", "B", "b", "C"]


def call_tools(reply):
    reply.write(reasoning_content="I need the weather.")
    for index, city in enumerate(["Lyon", "Oslo"]):
        for piece in {"name": "weather"}, {"arguments": '{"city": '}, {"arguments": f'"{city}"}}'}:
            reply.write(tool_calls=[{"index": index, "id": city, "function": piece}])
    reply.end(reason="tool_calls")


def test_reasoning_and_tool_calls(visit):
    site, page = visit()
    tools = [{"type": "function", "function": {"name": "weather"}}]
    configure(page, tools=tools)
    reply = site.ask(page, "Weather?")
    assert reply.body["tools"] == tools and reply.body["separate_reasoning"]
    call_tools(reply)
    expect(page.locator(".call pre")).to_have_text(['{"city": "Lyon"}', '{"city": "Oslo"}'])
    expect(page.get_by_text("I need the weather.")).to_be_hidden()
    expect(page.locator(".figures")).to_contain_text(re.compile(r"≈.*16\sof\s20\scached"))
    page.click("summary")
    expect(page.get_by_text("I need the weather.")).to_be_visible()
    send(page, "Sun")
    expect(page.locator("#mode")).to_contain_text('weather({"city": "Oslo"})')
    reply = site.ask(page, "Snow")
    _, assistant, *results = reply.body["messages"]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert assistant["tool_calls"][1] == {"id": "Oslo", "type": "function", "function": function}
    assert results == [
        {"role": "tool", "tool_call_id": "Lyon", "content": "Sun"},
        {"role": "tool", "tool_call_id": "Oslo", "content": "Snow"},
    ]
    call_tools(reply)
    button(page, "Skip").click()
    *_, assistant, last = site.ask(page, "Never mind").body["messages"]
    assert "tool_calls" not in assistant and last["role"] == "user"


def test_right_to_left_text(visit):
    site, page = visit()
    site.exchange(page, "שלום, מה נשמע?", "مرحبا `f(x)`\n\nHello\n\n- واحد\n\n```\nواحد = 1\n```")
    expect(page.locator(".text li")).to_be_visible()
    parts = page.locator(".question, .text > p, .text li, .text code")
    directions = parts.evaluate_all("all => all.map(e => getComputedStyle(e).direction)")
    assert directions == ["rtl", "rtl", "ltr", "ltr", "rtl", "ltr"]


@pytest.mark.parametrize("device", [{"color_scheme": "light"}, {"color_scheme": "dark", **PHONE}])
def test_accessibility(visit, device):
    site, page = visit(device=device)
    phone = "is_mobile" in device

    def check():
        results = Axe().run(page)
        assert not results.violations_count, results.generate_report()
        assert page.evaluate("[document.body, log].every(e => e.scrollWidth <= e.clientWidth)")
        targets = page.locator(":is(button, select, input, summary, nav a):visible")
        sizes = "all => all.map(e => [Math.min(e.offsetWidth, e.offsetHeight), e.outerHTML])"
        assert min(targets.evaluate_all(sizes))[0] >= (44 if phone else 24)

    reply = site.ask(page, "Hi")
    reply.write(RICH)
    call_tools(reply)
    expect(page.locator(".text a")).to_have_count(2)
    if phone:
        check()
        button(page, "Conversations").tap()
    check()
    page.keyboard.press("Escape")
    configure(page, tools="{}")
    expect(page.locator("#mistake")).to_contain_text("must be a JSON list")
    check()
