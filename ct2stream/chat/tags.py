"""The tags that models put around their reasoning, and that a few put around their answer."""

from typing import NamedTuple


class Tags(NamedTuple):
    start: str
    end: str


THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
RESPONSE = Tags("<response>", "</response>")  # Granite 3.3's
