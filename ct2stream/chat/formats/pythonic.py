"""Llama 3.2, with a template that asks for `[name(key=value, ...), ...]` in place of JSON."""

from ct2stream.chat.formats.base import ARGUMENTS, Layout
from ct2stream.chat.formats.llama3 import Llama3


class Pythonic(Llama3):
    def fits(self, template: str) -> bool:
        # These are from Meta's two prompts for it, which such templates quote.
        return "[func_name1(" in template or "[func1(" in template

    def layout(self, template: str) -> Layout:
        call = (r"NAME\(", ARGUMENTS)
        return Layout(call, before=(r" \[",), between=(" , ",), after=(r" \]",), syntax="python")
