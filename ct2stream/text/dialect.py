"""What a model's template and tokenizer say about how it writes its replies."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from ct2stream.errors import PromptError
from ct2stream.text.boundaries import Boundary
from ct2stream.text.decoder import UncutDecoder
from ct2stream.text.formats import FORMATS, format_named, format_of
from ct2stream.text.parser import END_THINK, THINK, Parser
from ct2stream.text.reply import Reply, SplitReply, WholeReply
from ct2stream.text.shipped import ResponseTemplate, ShippedParser
from ct2stream.text.stops import StopFilter, check_stops
from ct2stream.text.tools import Toolset
from ct2stream.text.vocabulary import Vocabulary

# How many of a prompt's last tokens may belong to the reply's own turn.
_LOOK_BACK = 512
_OPENS_REASONING = re.compile(rf"^ *{THINK}", re.MULTILINE)


class Dialect:
    """How one model marks its reasoning and its tool calls."""

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, reply_format: str | None = None
    ) -> None:
        template = getattr(tokenizer, "chat_template", None) or ""
        self.template = "\n".join(template.values()) if isinstance(template, dict) else template
        self.format = (
            format_of(self.template) if reply_format is None else format_named(reply_format)
        )
        self.special = {
            vocabulary.bytes(i).decode(errors="replace"): i for i in sorted(vocabulary.special)
        }
        self._vocabulary = vocabulary
        self._spec = None if self.format else getattr(tokenizer, "response_template", None)

    @cached_property
    def _shipped(self) -> ResponseTemplate | None:
        try:
            return ResponseTemplate(self._spec, self.special) if self._spec else None
        except (ValueError, ImportError):  # it is for another version of transformers
            return None

    def _text(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.bytes, ids)).decode(errors="replace")

    def reasoning_after(self, prompt_ids: Sequence[int]) -> Literal["open", "likely", "unlikely"]:
        """Whether the prompt has opened a reasoning block, or else whether the model might."""
        tags = (self.special.get(THINK), self.special.get(END_THINK))
        special, back = self._vocabulary.special, reversed(prompt_ids[-_LOOK_BACK:])
        # An earlier turn, which a special token ends, may have any tags in it.
        turn = self._text(list(takewhile(lambda i: i not in special or i in tags, back))[::-1])
        _, closed, rest = turn.rpartition(END_THINK)
        known = THINK in self.template or END_THINK in self.template
        if rest.rstrip().endswith(THINK) or (known and _OPENS_REASONING.search(rest)):
            return "open"
        return "likely" if known and not closed else "unlikely"

    def open(
        self,
        *,
        prompt_ids: Sequence[int],
        continues: bool,
        stop: str | Sequence[str],
        boundary: Boundary,
        skip_special_tokens: bool,
        toolset: Toolset | None,
        constrained: bool,
    ) -> Reply:
        """`continues` says that the text continues the prompt's, as it does not in a chat."""
        parser, spellings = self._parser(prompt_ids, toolset, constrained)
        markers = {
            self.special[s]: s for s in spellings if skip_special_tokens and s in self.special
        }
        vocabulary, before = self._vocabulary, prompt_ids if continues else ()
        if not toolset and not constrained:
            decoder = UncutDecoder(vocabulary, before, stop, skip_special_tokens)
            return WholeReply(decoder, parser, markers, boundary)
        decoder = UncutDecoder(vocabulary, before, (), skip_special_tokens)
        stops, one_call = StopFilter(check_stops(stop)), bool(toolset and not toolset.parallel)
        return SplitReply(decoder, parser, markers, boundary, stops, vocabulary, one_call)

    def _parser(
        self, prompt_ids: Sequence[int], toolset: Toolset | None, constrained: bool
    ) -> tuple[Parser | ShippedParser, Sequence[str]]:
        """The parser, and the markers that it looks for."""
        shipped = self._shipped
        if toolset and not self.format and not (shipped and shipped.has_calls):
            raise PromptError(
                "This model's chat template shows no known way to call tools. Use a model that was "
                f"trained for tools, or load it with reply_format= one of {', '.join(FORMATS)}."
            )
        if shipped and not constrained:
            prompt = self._text(prompt_ids[-_LOOK_BACK:])
            prompt = prompt if shipped.begins_reply(prompt) else ""
            if toolset or prompt:
                tools = toolset.specs if toolset else ()
                return ShippedParser(shipped, prompt, tools), list(shipped.markers)
        reasoning = self.reasoning_after(prompt_ids)
        format = self.format if toolset and toolset.allowed else None
        parser = Parser(
            format,
            toolset.names if toolset else (),
            in_reasoning=reasoning == "open",
            may_reason=reasoning == "likely" or not constrained,
            verbatim=constrained,
        )
        return parser, (THINK, END_THINK, *((format.opener, *format.markers) if format else ()))
