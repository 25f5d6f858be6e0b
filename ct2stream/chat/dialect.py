"""What a model's template and tokenizer say about how it writes its replies."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from ct2stream.chat.formats import FORMATS, format_of
from ct2stream.chat.parser import MISTRAL_THINK, RESPONSE, THINK, Parser
from ct2stream.chat.reply import Reply, SplitReply, WholeReply
from ct2stream.chat.response_template import ResponseTemplate, ShippedParser
from ct2stream.chat.template import template_source
from ct2stream.chat.tools import Toolset
from ct2stream.errors import PromptError
from ct2stream.text.boundaries import Boundary
from ct2stream.text.decoder import UncutDecoder
from ct2stream.text.stops import StopFilter, check_stops
from ct2stream.text.vocabulary import Vocabulary

# How many of a prompt's last tokens may belong to the reply's own turn.
_LOOK_BACK = 512


class Dialect:
    """How one model marks its reasoning and its tool calls."""

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, reply_format: str | None = None
    ) -> None:
        self.template = template_source(tokenizer)
        self.format = format_of(self.template, reply_format)
        self.special = {vocabulary.text([i]): i for i in sorted(vocabulary.special)}
        known = {*vocabulary.added.values(), *self.special}
        only_token = MISTRAL_THINK.start in known and THINK.start not in known
        self.think = MISTRAL_THINK if only_token or MISTRAL_THINK.start in self.template else THINK
        is_granite = RESPONSE.start in self.template and "<|start_of_role|>" in self.template
        self._wrapper = RESPONSE if is_granite else None
        self._vocabulary = vocabulary
        self._spec = None if self.format else getattr(tokenizer, "response_template", None)

    @cached_property
    def _shipped(self) -> ResponseTemplate | None:
        try:
            return ResponseTemplate(self._spec, self.special) if self._spec else None
        except (ValueError, ImportError):  # it is for another version of transformers
            return None

    def reasoning_after(self, prompt_ids: Sequence[int]) -> Literal["open", "likely", "unlikely"]:
        """Whether the prompt has opened a reasoning block, or else whether the model might."""
        start, end = self.think
        tags = (self.special.get(start), self.special.get(end))
        special, back = self._vocabulary.special, reversed(prompt_ids[-_LOOK_BACK:])
        # Tags in earlier turns do not count, and a special token marks where those turns end.
        turn = list(takewhile(lambda i: i not in special or i in tags, back))[::-1]
        _, closed, rest = self._vocabulary.text(turn).rpartition(end)
        known = start in self.template or end in self.template
        begun = known and re.search(f"(?m)^ *{re.escape(start)}", rest)
        if begun or rest.rstrip().endswith(start):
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
        separate_reasoning: bool = False,
    ) -> Reply:
        """Start a reply. `continues` is true if it goes on from the prompt's last word."""
        parser, spellings = self._parser(prompt_ids, toolset, constrained)
        markers = {
            self.special[s]: s for s in spellings if skip_special_tokens and s in self.special
        }
        vocabulary, before = self._vocabulary, prompt_ids if continues else ()
        if not (toolset or constrained or separate_reasoning):
            decoder = UncutDecoder(vocabulary, before, stop, skip_special_tokens)
            return WholeReply(decoder, decoder.stops, parser, markers, boundary)
        decoder = UncutDecoder(vocabulary, before, (), skip_special_tokens)
        stops = StopFilter(check_stops(stop))
        return SplitReply(decoder, stops, parser, markers, boundary, toolset)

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
            prompt = self._vocabulary.text(prompt_ids[-_LOOK_BACK:])
            prompt = prompt if shipped.begins_reply(prompt) else ""
            if toolset or prompt:
                tools = toolset.specs if toolset else ()
                return ShippedParser(shipped, prompt, tools), list(shipped.markers)
        reasoning = self.reasoning_after(prompt_ids)
        format = self.format if toolset and toolset.allowed else None
        wrapper = None if constrained else self._wrapper
        parser = Parser(
            format,
            toolset.schemas if toolset else {},
            thinking=() if constrained and reasoning == "unlikely" else (self.think,),
            wrapper=wrapper,
            in_reasoning=reasoning == "open",
            verbatim=constrained,
            keep_broken=bool(toolset and toolset.keeps_broken),
        )
        calls = (*format.openers, *format.markers) if format else ()
        return parser, (*self.think, *(wrapper or ()), *calls)
