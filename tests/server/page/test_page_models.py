"""The chat page, through the whole server: the model that is named is the one that answers."""

import json

import httpx
import pytest
from playwright.sync_api import expect

import ct2stream
from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.helpers import serving
from tests.server.page.pages import button, idle, send, shows
from tests.tiny import write_tiny_t5


class Server:
    """It can be restarted at the same address. Each of its models answers with its name."""

    def start(self, *names, others=None, **options):
        models = {name: scripted([name.upper()] * 9) for name in names}
        self.app = create_app({**(others or {}), **models}, **options)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await self.app(scope, receive, send)


@pytest.fixture
def server():
    server = Server()
    with serving(server) as server.url:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def say(page, text, answer):
    send(page, text)
    expect(page.locator(".question").last).to_have_text(text)
    expect(page.locator(".text").last).to_have_text(answer)
    idle(page)


def test_each_conversation_keeps_its_model(server, page):
    server.start("a", "<b>")
    page.goto(server.url)
    choice = page.get_by_label("Model", exact=True)
    expect(choice).to_have_value("a")
    choice.select_option("<b>")
    say(page, "One", "<B>")
    button(page, "New chat").click()
    expect(choice).to_have_value("<b>")
    choice.select_option("a")
    say(page, "Two", "A")
    page.get_by_role("link", name="One").click()
    page.reload()
    expect(choice).to_have_value("<b>")
    say(page, "Three", "<B>")


def test_a_message_that_is_sent_before_the_models_are_known(server, page):
    server.start("a", "b")
    page.goto(server.url)
    page.select_option("#model", "b")
    say(page, "One", "B")
    page.route("**/models", lambda route: None, times=1)  # it never comes
    page.reload()
    say(page, "Just after a reload", "B")
    server.start("a", "b", api_key="sesame")
    page.reload()
    page.fill("#key", "sesame")
    say(page, "With a key that was only pasted", "B")
    expect(page.locator("#model")).to_have_value("b")


def test_a_restart_with_other_models(server, page):
    server.start("a", "b")
    page.goto(server.url)
    say(page, "One", "A")
    server.start("b", "a")
    page.reload()
    say(page, "Two", "A")
    server.start("b")
    for _ in "as it was left", "reloaded":
        send(page, "Three")
        expect(page.locator("#error")).to_contain_text("The server no longer has a.")
        expect(page.locator("#model :checked")).to_have_text("a (not served)")
        expect(page.locator("#message")).to_have_value("Three")
        shows(page, "One", "A", "Two", "A")
        page.reload()
    page.select_option("#model", "b")
    say(page, "Three", "B")
    page.reload()
    expect(page.locator(".author")).to_have_text(["a", "a", "b"])
    server.start("c")
    page.goto(server.url)  # a new conversation, whose inherited model has gone
    say(page, "Four", "C")


@pytest.mark.parametrize("settings", [{}, {"model": ""}, {"model": "b"}])
def test_a_conversation_from_before_replies_named_their_model(server, page, settings):
    reply = {"text": "Old", "reasoning": "", "calls": [], "finish": "stop"}
    turns = [{"parent": None, "question": "One", "replies": [reply], "chosen": 0}]
    records = {
        "chat": {"version": 1, "title": "", "updated": 1, "saved": 1, "turns": turns, "leaf": 0},
        "form": {"text": "", "edit": None, "settings": settings, "created": 1},
    }
    for kind, record in records.items():
        page.add_init_script(f"localStorage['ct2stream:/:{kind}:old'] = {json.dumps(record)!r}")
    server.start("a", "b")
    page.goto(f"{server.url}/#old")
    name = settings.get("model") or "a"
    say(page, "Two", name.upper())
    shows(page, "One", "Old", "Two", name.upper())
    expect(page.locator(".author")).to_have_text([name])


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    source = write_tiny_t5(tmp_path_factory.mktemp("t5"))
    with ct2stream.load_sync(source, quantization="float32", progress=False) as model:
        yield ct2stream.Model(model._handle)


def test_a_model_that_cannot_chat_is_passed_over(t5, server, page):
    server.start("a", others={"t5": t5})
    page.goto(server.url)
    expect(page.locator("#model-name")).to_have_text("a")
    say(page, "One", "A")
    for path, body, name in [
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "a"),
        ("responses", {"input": "Hi"}, "a"),
        ("completions", {"prompt": "Hi", "max_tokens": 1}, "t5"),
    ]:
        assert httpx.post(f"{server.url}/v1/{path}", json=body).json()["model"] == name
    server.start(others={"t5": t5})
    page.reload()
    send(page, "Two")
    expect(page.locator("#error")).to_contain_text("No model here can chat")


def test_typing_after_a_choice_goes_to_the_box(server, page):
    server.start("a", "b", "c")
    page.goto(server.url)
    choice = page.locator("#model")
    choice.click()
    page.keyboard.press("ArrowDown")  # in the open list
    page.keyboard.press("Enter")
    expect(choice).to_have_value("b")
    expect(page.locator("#message")).to_be_focused()
    choice.focus()
    for key, name in ("ArrowDown", "c"), ("ArrowUp", "b"):
        page.keyboard.press(key)
        expect(choice).to_have_value(name)
    page.keyboard.type("a cat")
    page.focus("#count")
    page.keyboard.type("2")
    page.keyboard.press("Enter")
    shows(page, "a cat2", "B")


def test_an_error_goes_once_the_server_is_back(server, page):
    server.start("a")
    page.goto(server.url)
    say(page, "One", "A")
    for reloads in True, False:
        page.route("**/v1/**", lambda route: route.abort())
        page.reload() if reloads else button(page, "Regenerate").click()
        expect(page.locator("#error")).to_contain_text("cannot be reached")
        page.unroute("**/v1/**")
        with page.expect_response("**/completions"):
            button(page, "Regenerate").click()
        expect(page.locator("#error")).to_be_hidden()
        idle(page)
    expect(page.locator(".versions")).to_have_text("3 / 3")
