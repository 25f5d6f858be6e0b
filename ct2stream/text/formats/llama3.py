"""Llama 3.1 and later: `{"name": ..., "parameters": ...}`, with `<|python_tag|>` first or not."""

from ct2stream.text.calls import Calls
from ct2stream.text.formats.base import ARGUMENTS, Format, Layout
from ct2stream.text.scanner import Read, Scanner


class Llama3(Format):
    opener = "<|python_tag|>"
    bare = "parameters"

    def fits(self, template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        while True:  # until a Mismatch
            yield from calls.object(marked=False)
            yield from scanner.spaces()
            if (yield from scanner.take(";")):
                scanner.commit()

    def layout(self, template: str) -> Layout:
        head = r' \{( "type" : "function" ,)? "name" : "NAME" , "parameters" : '
        return Layout((head, ARGUMENTS, r" \}"), between=(" ;",))
