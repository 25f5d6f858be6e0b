"""How each family of models writes tool calls.

To add one, subclass `Format` in a file here (granite3.py is a simple one), and list it below. Then
add it to `TEMPLATES` in tests/dialects.py, and to the writers of calls in tests/chat/test_parser.py
and tests/constraints/test_tool_grammar.py, whose property tests then cover it.

Arguments that are not JSON, XML or Python also need a grammar, in constraints/parameters.py.
"""

from ct2stream.chat.formats.base import Format
from ct2stream.chat.formats.granite3 import Granite3
from ct2stream.chat.formats.hermes import Hermes
from ct2stream.chat.formats.llama3 import Llama3
from ct2stream.chat.formats.mistral import Mistral
from ct2stream.chat.formats.phi4_mini import Phi4Mini
from ct2stream.chat.formats.pythonic import Pythonic
from ct2stream.chat.formats.qwen3_coder import Qwen3Coder

FORMATS: dict[str, Format] = {
    "hermes": Hermes(),
    "llama3": Llama3(),
    "mistral": Mistral(),
    "granite3": Granite3(),
    "qwen3_coder": Qwen3Coder(),
    "pythonic": Pythonic(),
    "phi4_mini": Phi4Mini(),
}


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"The reply format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name]


def format_of(template: str, name: str | None = None) -> Format | None:
    """The format with this name, or else the one that the chat template asks for."""
    if name is not None:
        return format_named(name)
    return next((format for format in FORMATS.values() if format.fits(template)), None)
