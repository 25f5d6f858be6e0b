"""Validating a finished reply against the keywords that its grammar could not enforce."""

import threading
from typing import Any, NamedTuple

from ct2stream.constraints.canonical import shown
from ct2stream.constraints.helper import Helper, HelperDied
from ct2stream.errors import ConstraintError

_SECONDS = 2


class Postcondition(NamedTuple):
    """A schema that the answer, or each call of a tool, must fit once it is whole."""

    tool: str | None
    name: str
    schema: str  # canonical, with its patterns spelled for Python
    patterns: tuple[tuple[str, str], ...]  # pairs of a place and a pattern
    loosened: bool  # if not, only a name that is written with escapes can break the schema


class Validation:
    """Safe to share between threads. With no `python`, it works in this process, with no limit."""

    def __init__(self, python: str | None) -> None:
        self._lock = threading.Lock()
        self._helper = Helper(python, "validates replies") if python else None

    def check_patterns(self, condition: Postcondition) -> None:
        """Raises ConstraintError for a pattern that could not be used at the end."""
        try:
            wanted = condition.loosened and condition.patterns
            found = wanted and self._call("bad_pattern", condition.patterns)
        except HelperDied:
            raise ConstraintError(
                f"{condition.name}: its patterns take over {_SECONDS} s to compile. Simplify them."
            ) from None
        if found:
            place, reason = found
            raise ConstraintError(f"{condition.name}: {shown(place)} is not valid: {reason:.200}.")

    def validate(self, condition: Postcondition, text: str) -> None:
        """Raises ConstraintError, which quotes the text, unless the text is known to be valid."""
        # A call's arguments have been parsed and written again, which hides any escapes.
        if not condition.loosened and condition.tool is None and r"\u" not in text:
            return
        try:
            found = self._call("misfit", condition.schema, text)
        except HelperDied:
            found = "", ""
        if found is None:
            return
        keyword, value = found
        what = "reply" if condition.tool is None else "call"
        fault = (
            f"at {shown(value)} the {what} breaks {shown(keyword)}, which could not be enforced "
            "as it was written. State that rule in the prompt, or sample again."
            if keyword
            else f"the {what} could not be validated within the limits of {_SECONDS} s, memory and "
            "depth. Simplify the schema's patterns and references."
        )
        raise ConstraintError(f"{condition.name}: {fault}\nThe {what} was: {text}")

    def _call(self, name: str, *arguments: Any) -> Any:
        if self._helper is None:
            from ct2stream.constraints import helper_program

            return getattr(helper_program, name)(*arguments)
        with self._lock:
            return self._helper.call(_SECONDS, name, *arguments)

    def close(self) -> None:
        if self._helper is not None:
            self._helper.close()
