"""Validating a finished reply against the keywords that its grammar could not enforce."""

from typing import NamedTuple

from ct2stream.constraints.canonical import shown
from ct2stream.constraints.helper import Helper, HelperDied
from ct2stream.errors import ConstraintError

_SECONDS = 2


class Postcondition(NamedTuple):
    """A schema that the finished answer, or each finished call of a tool, must match."""

    tool: str | None
    name: str  # for error messages
    schema: str  # canonical, with its patterns in Python's syntax
    patterns: tuple[tuple[str, str], ...]  # pairs of a place and a pattern
    loosened: bool  # whether the grammar leaves out any of the schema's keywords


class Validation:
    """Validates replies in a helper process. It is thread-safe."""

    def __init__(self, python: str | None) -> None:
        self._helper = Helper(python, "validates replies")

    def check_patterns(self, condition: Postcondition) -> None:
        """Raise ConstraintError now, and not after the reply, if a pattern does not compile."""
        if not (condition.loosened and condition.patterns):
            return
        try:
            found = self._helper.call(_SECONDS, "bad_pattern", condition.patterns)
        except HelperDied:
            raise ConstraintError(
                f"{condition.name}: its patterns take over {_SECONDS} s to compile. Simplify them."
            ) from None
        if found:
            place, reason = found
            raise ConstraintError(f"{condition.name}: {shown(place)} is not valid: {reason:.200}.")

    def validate(self, condition: Postcondition, text: str) -> None:
        """Raises ConstraintError, which quotes the text, unless the text is known to be valid."""
        # If nothing was loosened, an answer can break its schema only through an escape in a
        # property's name. A call is always validated, since parsing it has removed its escapes.
        if not condition.loosened and condition.tool is None and r"\u" not in text:
            return
        try:
            found = self._helper.call(_SECONDS, "first_violation", condition.schema, text)
        except HelperDied:
            found = "", ""
        if found is None:
            return
        keyword, value = found
        what = "reply" if condition.tool is None else "call"
        fault = (
            f"at {shown(value)} the {what} breaks {shown(keyword)}, which the grammar could not "
            "enforce. State that rule in the prompt, or sample again."
            if keyword
            else f"the {what} could not be validated within the limits on time ({_SECONDS} s), "
            "memory and depth. Simplify the schema's patterns and references."
        )
        raise ConstraintError(f"{condition.name}: {fault}\nThe {what} was: {text}")

    def close(self) -> None:
        self._helper.close()
