"""Serving the chat page, and using it as a person would."""

import json
import queue
from contextlib import ExitStack, contextmanager

import anyio
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Mount, Route

from ct2stream.server import create_app
from tests.helpers import PATIENCE, serving

expect.set_options(timeout=PATIENCE * 1000)
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
USAGE = {
    "prompt_tokens": 20,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 16},
}


class Reply:
    """One scripted reply, which the test writes while the page reads."""

    def __init__(self, body):
        self.body = body
        self.contents = [message["content"] for message in body["messages"]]
        self._events = queue.SimpleQueue()
        self.write("", role="assistant")  # Firefox shows no response before its first byte

    def event(self, data):
        self._events.put(f"data: {json.dumps(data)}\n\n")

    def write(self, content=None, choice=0, **delta):
        self.event({"choices": [{"index": choice, "delta": {"content": content, **delta}}]})

    def call(self, id, arguments="{}", choice=0, index=0):
        function = {"name": "weather", "arguments": arguments}
        self.write(choice=choice, tool_calls=[{"index": index, "id": id, "function": function}])

    def end(self, content="", reason="stop"):
        self.write(content)
        ending = {"delta": {}, "finish_reason": reason, "usage": USAGE}
        self.event({"choices": [{"index": index, **ending} for index in range(self.body["n"])]})
        self._events.put("data: [DONE]\n\n")

    async def __aiter__(self):
        event = ""
        while event != "data: [DONE]\n\n":
            if self._events.empty():
                await anyio.sleep(0.005)
            else:
                yield (event := self._events.get())


class Site:
    """The app, mounted under a path. With `scripted`, the test writes the replies."""

    def __init__(self, model, scripted=True, **options):
        self.replies = queue.SimpleQueue()

        async def complete(request):
            reply = Reply(await request.json())
            self.replies.put(reply)
            return StreamingResponse(reply, media_type="text/event-stream")

        script = [Route("/llm/v1/chat/completions", complete, methods=["POST"])] * scripted
        app = Starlette(routes=[*script, Mount("/llm", create_app(model, name="tiny", **options))])
        self._stack = ExitStack()
        self.url = self._stack.enter_context(serving(app)) + "/llm"

    def close(self):
        self._stack.close()

    def reply(self):
        return self.replies.get(timeout=PATIENCE)

    def ask(self, page, text):
        send(page, text)
        return self.reply()

    def exchange(self, page, text, answer):
        reply = self.ask(page, text)
        reply.end(answer)
        idle(page)
        return reply


@contextmanager
def visits(browser, shared_model):
    """Gives a function that serves the app and opens it. No page may fail, or call elsewhere."""
    faults = []
    with ExitStack() as stack:

        def visit(model=shared_model, before="", device=None, **options):
            site = Site(model, **options)
            stack.callback(site.close)
            context = stack.enter_context(browser.new_context(**device or {}))
            context.set_default_timeout(PATIENCE * 1000)
            context.add_init_script(before)
            context.on("weberror", lambda error: faults.append(error.error))
            context.on("console", lambda line: "Security" in line.text and faults.append(line.text))
            context.on("request", lambda r: r.url.startswith(site.url) or faults.append(r.url))
            return site, tab(context, site.url)

        yield visit
    assert not faults


def tab(context, url):
    page = context.new_page()
    page.goto(url)
    return page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.fill("#message", text)
    button(page, "Send").click()


def idle(page):
    expect(page.locator("#send")).to_be_enabled()


def configure(page, **fields):
    button(page, "Settings").click()
    for name, value in fields.items():
        page.fill(f"#{name}", value if isinstance(value, str) else json.dumps(value))
    button(page, "Done").click()


def shows(page, *texts):
    """The log holds just these questions and replies."""
    expect(page.locator(".question, .text")).to_have_text(list(texts))
