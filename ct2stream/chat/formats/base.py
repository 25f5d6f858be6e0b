"""What a format has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ct2stream.chat.calls import Calls
from ct2stream.chat.scanner import Read, Scanner

NAME, ARGUMENTS = "NAME", "ARGUMENTS"
Syntax = Literal["json", "xml", "python"]
OBJECT = (r' \{ "name" : "NAME" , "arguments" : ', ARGUMENTS, r" \}")


@dataclass(frozen=True, slots=True)
class Layout:
    """What follows the opener where a grammar enforces it: `before call (between call)* after`.

    Each piece is one of the format's markers, or ARGUMENTS, or a regex in which NAME stands for
    the tool's name and a space for a little whitespace, or none.
    """

    call: Sequence[str]
    before: Sequence[str] = ()
    between: Sequence[str] = ()  # none if each call has an opener of its own
    after: Sequence[str] = ()
    syntax: Syntax = "json"  # of ARGUMENTS, which include the `}`, `</function>` or `)` after them


class Format(ABC):
    opener: str
    # What some of its models write in the opener's place.
    aliases: tuple[str, ...] = ()
    # The other markers, which are never shown either.
    markers: tuple[str, ...] = ()
    # If a reply may start with a call's JSON and no opener, the key that holds the arguments.
    bare: str | None = None
    # What starts a call anywhere, in place of the opener and a layout's `before`. Unlike a marker,
    # it is left for `read` to take, and it stays in the text if no call follows.
    lead: str = ""
    # Whether a string can hold a call as it is. If so, no call is looked for within a broken one.
    can_quote_calls = False
    calls_type: type[Calls] = Calls
    # Control tokens that appear only in prompts, and that its templates do not spell out.
    prompt_markers: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.aliases)

    @property
    def starts(self) -> tuple[str, ...]:
        """All that starts a call in the middle of a text."""
        return (*self.openers, self.lead) if self.lead else self.openers

    def write(self, calls: Sequence[str]) -> str:
        """Write past calls, given as JSON objects, for a template that does not write them itself.

        A format that returns "" cannot do so, and such a conversation is refused.
        """
        return ""

    @abstractmethod
    def fits(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    @abstractmethod
    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        """Read what follows the opener. After a Mismatch, all but the whole calls is text."""

    @abstractmethod
    def layout(self, template: str) -> Layout:
        """How a model with this chat template writes a call when left to itself."""
