"""The interface of a tool call format."""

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
    """The grammar of what follows the opener: `before call (between call)* after`.

    Each piece is one of the format's markers, or ARGUMENTS, or a regex in which NAME stands for
    the tool's name and a space for optional whitespace.
    """

    call: Sequence[str]
    before: Sequence[str] = ()
    between: Sequence[str] = ()  # empty if each call has an opener of its own
    after: Sequence[str] = ()
    syntax: Syntax = "json"  # of ARGUMENTS, which include the `}`, `</function>` or `)` after them


class Format(ABC):
    # The marker that starts a call.
    opener: str
    # Markers that some models write instead of the opener.
    aliases: tuple[str, ...] = ()
    # Its other markers. Like the opener, they are never shown.
    markers: tuple[str, ...] = ()
    # If a reply may start with a call's JSON and no opener, the key that holds the arguments.
    bare: str | None = None
    # Text that can also start a call, instead of the opener and the layout's `before`. Unlike a
    # marker, it is left for `read` to consume, and it is shown as text if no call follows.
    lead: str = ""
    # Whether a string can hold an unescaped call. If so, a broken call is not searched for others.
    can_quote_calls = False
    calls_type: type[Calls] = Calls
    # Control tokens that appear only in prompts, and that its templates do not spell out.
    prompt_markers: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.aliases)

    @property
    def starts(self) -> tuple[str, ...]:
        """Everything that can start a call in the middle of a text."""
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
        """Read what follows the opener. On a Mismatch, whole calls count and the rest is text."""

    @abstractmethod
    def layout(self, template: str) -> Layout:
        """How a model with this chat template writes a call when it is unconstrained."""
