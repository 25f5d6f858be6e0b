"""The chat page, with a real model that calls a tool."""

import pytest
from playwright.sync_api import expect

from tests.pages import configure, idle, send, shows
from tests.puppet import FORECAST, served_puppet


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with served_puppet(tmp_path_factory.mktemp("puppet")) as (_, url):
        yield url


def test_a_round_trip(url, browser):  # `url` first: it cannot load inside Playwright's loop
    with browser.new_page() as page:
        page.goto(url)
        configure(page, tools=[{"type": "function", "function": {"name": "get_weather"}}])
        send(page, "Weather?")
        expect(page.locator(".call")).to_have_text('Tool call: get_weatherCopy{"city": "Lyon"}')
        idle(page)
        send(page, "Sun")
        shows(page, "Weather?", "", "Sun", FORECAST)
