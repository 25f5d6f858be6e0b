"""Llama 3.1 and later: `{"name": ..., "parameters": ...}`, with `<|python_tag|>` first or not.

Llama 3.2 was also trained to write a Python list of calls, so those are read too.
"""

from ct2stream.chat.calls import Calls
from ct2stream.chat.formats.base import ARGUMENTS, Format, Layout
from ct2stream.chat.python_calls import PythonCalls
from ct2stream.chat.scanner import Read, Scanner


class Llama3(Format):
    opener = "<|python_tag|>"
    bare = "parameters"
    calls_type = PythonCalls

    def fits(self, template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        while True:  # until a Mismatch
            yield from scanner.spaces()
            if (yield from scanner.peek()) == "[":
                yield from calls.array()
                scanner.commit()
            else:
                yield from calls.object(marked=False)
            yield from scanner.spaces()
            if (yield from scanner.take(";")):
                scanner.commit()

    def layout(self, template: str) -> Layout:
        head = r' \{( "type" : "function" ,)? "name" : "NAME" , "parameters" : '
        return Layout((head, ARGUMENTS, r" \}"), between=(" ;",))
