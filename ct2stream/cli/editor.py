"""The line editor of the terminal chat."""

import asyncio
import re
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

_PASTE_SECONDS = 0.02  # Nobody types a key this soon after Enter.


def open_editor(commands: Iterable[str]) -> PromptSession[str]:
    keys = KeyBindings()
    typing = has_focus("DEFAULT_BUFFER")  # This is false during a search of the history.

    @keys.add("enter", filter=typing)
    def send(event: KeyPressEvent) -> None:
        # Some terminals do not mark a paste, and none does while a reply streams. Its line breaks
        # then come as Enter, with more text right behind.
        buffer = event.current_buffer
        typed = buffer.document
        buffer.insert_text("\n")
        with_break = buffer.text

        async def unless_more_comes() -> None:
            await asyncio.sleep(_PASTE_SECONDS)
            if buffer.text == with_break:
                buffer.document = typed
                buffer.validate_and_handle()

        event.app.create_background_task(unless_more_comes())

    @keys.add("escape", "enter", filter=typing)
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(
        "tab",
        filter=typing & Condition(lambda: not re.fullmatch(r"/\w*", editor.default_buffer.text)),
    )
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    editor: PromptSession[str] = PromptSession(
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # Standard output may be a pipe.
    )
    return editor
