"""The chat page, through the whole server: a tool's round trip."""

from playwright.sync_api import expect

from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.helpers import serving
from tests.server.page.pages import configure, idle, send, shows


def test_a_round_trip(browser):
    model = scripted([{"name": "get_weather", "arguments": {"city": "Lyon"}}, "It is sunny."])
    with serving(create_app(model)) as url, browser.new_page() as page:
        page.goto(url)
        configure(page, tools=[{"type": "function", "function": {"name": "get_weather"}}])
        send(page, "Weather?")
        expect(page.locator(".call")).to_have_text('Tool call: get_weatherCopy{"city": "Lyon"}')
        idle(page)
        send(page, "Sun")
        shows(page, "Weather?", "", "Sun", "It is sunny.")
        expect(page.locator("#model")).to_be_hidden()
    assert [m["role"] for m in model.requests[1].messages] == ["user", "assistant", "tool"]
