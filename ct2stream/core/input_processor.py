"""Turns a caller's prompt into a `Sequence`. This runs on background threads."""

from functools import cached_property, partial
from typing import Any, NamedTuple

from ct2stream.chat.dialect import Dialect
from ct2stream.config import ModelConfig, ModelKind
from ct2stream.constraints.checking import Checker, NotCached
from ct2stream.constraints.constraint import Constraint
from ct2stream.constraints.grammars import Grammars
from ct2stream.constraints.insets import InsetSource
from ct2stream.constraints.matcher import GrammarMatcher
from ct2stream.constraints.tool_grammar import placeholders, reply_grammar, tool_input
from ct2stream.core.prefixes import PrefixKeys
from ct2stream.core.request import Request
from ct2stream.core.sequence import Sequence
from ct2stream.draft.corpus import NgramCorpus
from ct2stream.draft.drafter import Drafter, DraftSource
from ct2stream.draft.lookup import Lookup
from ct2stream.errors import ConstraintError, ContextLengthError, Error, PromptError, about
from ct2stream.host import find_python
from ct2stream.options import Sampling
from ct2stream.prompts.prompts import Chat, Prompts, common_length, continues
from ct2stream.prompts.sources import Sources
from ct2stream.sampling.logits_processor import LogitsProcessor
from ct2stream.sampling.settings import Settings
from ct2stream.scoring.continuations import (
    Continuations,
    Continued,
    Tokenized,
    check_distinct,
    own_ids,
)
from ct2stream.scoring.scorer import Scorer
from ct2stream.text.vocabulary import Vocabulary

# The default max_tokens for `generate`, whose text might never end. A chat may fill the context.
_CONTINUATION = 512


def _as_prompt_error(error: BaseException) -> Error:
    if isinstance(error, Error):
        return error
    failure = PromptError(f"The prompt could not be tokenized: {error!r}")
    failure.__cause__ = error
    return failure


class _Start(NamedTuple):
    """How a reply starts."""

    before: list[int]  # the tokens that the reply's text continues
    hidden: list[int]  # forced tokens that are not shown, such as a language code
    target_prefix: list[int]
    room: int  # how many tokens of reply fit in the context
    length: int  # how many tokens the decoder has read before the reply


class InputProcessor:
    """Prepares requests for a decoder-only model, whose reply continues its prompt."""

    _has_source = False

    def __init__(
        self,
        tokenizer: Any,
        config: ModelConfig,
        corpus: NgramCorpus | None,
        reply_format: str | None,
    ) -> None:
        self.tokenizer, self.corpus = tokenizer, corpus
        self.vocabulary = Vocabulary(tokenizer, config.end_ids)
        self.prompts = Prompts(
            tokenizer,
            self.vocabulary,
            config.tokens,
            config.context_length,
            self._has_source,
            reply_format,
        )
        self.vocabulary.special |= self.prompts.language_ids
        self._dialect = Dialect(tokenizer, self.vocabulary, reply_format)
        encode = self.prompts.encoder.encode_reply
        self._grammars = Grammars(self.vocabulary, encode, len(config.tokens))
        self._checker = Checker(find_python())
        self._config = config

    def check(self, settings: Settings) -> None:
        """Refuse the options that this model cannot honour."""
        for name in ("target_prefix", "source_lang", "target_lang"):
            if getattr(settings, name) is not None:
                with about(name):
                    raise ValueError(f"{name} is for encoder-decoder models, and this is not one.")

    def close(self) -> None:
        self._checker.close()

    def prepare(self, request: Request, prompt: Any, compiles: bool) -> Sequence | None:
        """Accept the request and return its sequence, or fail it and return None.

        Only the compiler thread sets `compiles`. On any other, a new grammar raises NotCached.
        """
        try:
            if request.done:
                return None
            if isinstance(prompt, Continued):
                return self._prepare_scoring(request, prompt)
            return self._prepare(request, prompt, compiles)
        except NotCached:
            raise
        except BaseException as error:  # the caller's own objects may raise anything
            request.fail(_as_prompt_error(error))
        return None

    def prepare_prefill(self, request: Request, prompt: Any) -> Sequence | None:
        """Return a sequence of the tokens that later prompts will share with this one."""
        try:
            ids = self.prompts.prefix(prompt, self._reserve(request.settings, prompt))
        except BaseException as error:
            request.fail(_as_prompt_error(error))
            return None
        request.prompt_tokens, request.max_tokens = len(ids), 1
        rules = LogitsProcessor(request.settings, banned=self._config.defaults.suppressed)
        return Sequence(request, ids, self._keys(request, ids), rules)

    def _prepare_scoring(self, request: Request, asked: Continued) -> Sequence:
        settings = request.settings
        ids, continuations, leads, request.dropped_messages, request.dropped_tokens = (
            self._tokenize(asked, settings)
        )
        if asked.are_labels:
            check_distinct(asked.continuations, continuations)
        start = self._start_reply(ids, settings, self._config.context_length)
        scorer = Scorer(len(ids), continuations, leads, settings.top_logprobs)
        if scorer.longest > start.room:
            length, subject = start.length + scorer.longest, "text to score, with its prompt,"
            raise ContextLengthError(length, self._config.context_length, subject=subject)
        request.scorer, request.max_tokens = scorer, 1
        request.prompt_tokens = len(ids) + sum(map(len, continuations))
        # A continuation's last token is only predicted, so the model never has to read it.
        read = [own[:-1] for own in continuations if own]
        if not read:
            request.finish("stop")
        elif not self._has_source:
            ids = ids + read[0][: common_length(min(read), max(read))]
        keys = self._keys(request, ids)
        keys.add_end(scorer.start)
        rules = LogitsProcessor(Settings(Sampling(), top_logprobs=1))  # to be given the raw logits
        return Sequence(request, ids, keys, rules, hidden=start.hidden)

    @cached_property
    def _continuations(self) -> Continuations:
        starts = [getattr(self.tokenizer, "bos_token_id", None), self.vocabulary.end_id]
        start = next(i for i in [*starts, *self._config.end_ids, 0] if i is not None)
        return Continuations(self.prompts, self.vocabulary, start)

    def _tokenize(self, asked: Continued, settings: Settings) -> Tokenized:
        return self._continuations.tokenize(asked)

    def _most_tokens(self, settings: Settings, prompt: Any) -> int:
        if settings.max_tokens is not None:
            return settings.max_tokens
        if isinstance(prompt, Chat):
            return self._config.context_length
        return max(_CONTINUATION, settings.min_tokens or 0)

    def _reserve(self, settings: Settings, prompt: Any) -> int:
        """Return the tokens that truncation leaves free. An unlimited chat keeps most history."""
        most = self._most_tokens(settings, prompt)
        if settings.max_tokens is None and isinstance(prompt, Chat):
            return max(most // 4, _CONTINUATION, settings.min_tokens or 0)
        return most

    def _fewest_tokens(self, settings: Settings, start: _Start) -> int:
        if settings.min_tokens is not None:
            return settings.min_tokens
        defaults = self._config.defaults
        return max(defaults.min_tokens, defaults.min_length - start.length)

    def _keys(self, request: Request, ids: list[int]) -> PrefixKeys:
        return PrefixKeys(ids, request.settings.cache_salt, self.vocabulary.special)

    def _prepare(self, request: Request, prompt: Any, compiles: bool) -> Sequence:
        settings = request.settings
        ids, request.dropped_messages, request.dropped_tokens = self.prompts.prepare(
            prompt, self._reserve(settings, prompt), settings.source_lang, settings.target_lang
        )
        most = self._most_tokens(settings, prompt)
        before, hidden, target_prefix, room, _ = start = self._start_reply(ids, settings, most)
        own_ends = self.prompts.end_ids(prompt)
        ends = frozenset() if settings.ignore_eos else self._config.end_ids | own_ends
        request.hides_ends = bool(own_ends) or settings.constraint is not None
        request.prompt_tokens, request.max_tokens = len(ids), min(most, room)
        request.min_tokens = min(self._fewest_tokens(settings, start), request.max_tokens)
        request.end_ids = settings.stop_token_ids | ends
        follows = continues(prompt) and bool(before)
        reply = self._dialect.open(
            prompt_ids=before,
            continues=follows,
            stop=settings.stop,
            boundary=settings.boundary,
            skip_special_tokens=settings.skip_special_tokens,
            toolset=settings.toolset,
            constrained=settings.constraint is not None,
            separate_reasoning=isinstance(prompt, Chat) and prompt.separate_reasoning,
        )
        matcher = self._matcher(request, before, follows, compiles)
        rules = LogitsProcessor(settings, matcher, before, self._config.defaults.suppressed)
        drafter = self._drafter(settings, before) if before else None
        sequence = Sequence(
            request, ids, self._keys(request, ids), rules, drafter, hidden, target_prefix
        )
        request.accept(reply)
        sequence.force()
        request.announce()
        return sequence

    def _start_reply(self, ids: list[int], settings: Settings, most: int) -> _Start:
        return _Start(list(ids), [], [], self._config.context_length - len(ids), len(ids))

    def _matcher(
        self, request: Request, ids: list[int], follows: bool, compiles: bool
    ) -> GrammarMatcher | None:
        settings, constraint = request.settings, request.settings.constraint
        write = partial(reply_grammar, self._dialect, settings.toolset, ids, constraint)
        name = constraint.option if constraint else "The grammar of the tools"
        if settings.needs_grammar and (checked := self._checker.checked(write, name, compiles)):
            lark, request.postconditions = checked
            request.validation = self._checker.validation
            before, insets = ids if follows else (), self._insets(settings, compiles)
            return self._grammars.matcher(lark, request.end_ids, before, compiles, insets)
        return None

    def _insets(self, settings: Settings, compiles: bool) -> dict[str, InsetSource]:
        insets = settings.constraint.insets if settings.constraint else {}
        if toolset := settings.toolset:
            for tool, placeholder in placeholders(toolset).items():
                own = Constraint(*toolset.formats[tool])
                try:
                    checked = self._checker.checked(own.lark, own.option, compiles)
                except ConstraintError as error:
                    raise ConstraintError(f"Tool {tool!r}: {error}") from None
                assert checked is not None
                insets[placeholder] = tool_input(self._dialect, checked.lark)
        return insets

    def _drafter(self, settings: Settings, ids: list[int]) -> Drafter:
        # A reply cannot outrun the context, so the rest of a longer prediction is of no use.
        text = (settings.prediction or "")[: 16 * self._config.context_length]
        sources: list[DraftSource] = (
            [Lookup(self.prompts.fragment(text), grows=False)] if text else []
        )
        if self.corpus is not None:
            sources += [Lookup(ids, grows=True), self.corpus.matcher()]
        return Drafter(sources, len(self._config.tokens))


class SourceProcessor(InputProcessor):
    """Prepares requests for an encoder-decoder, whose prompt goes to the encoder."""

    _has_source = True

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.tokenizer, self._config.tokens, self._config.end_ids)

    def check(self, settings: Settings) -> None:
        for name in ("source_lang", "target_lang"):
            if (value := getattr(settings, name)) is not None:
                with about(name):
                    self.prompts.check_language(name, value)

    def _tokenize(self, asked: Continued, settings: Settings) -> Tokenized:
        languages = settings.source_lang, settings.target_lang
        ids, *dropped = self.prompts.prepare(asked.prompt, 1, *languages)
        replies = [own_ids(self.prompts, item) for item in asked.continuations]
        return Tokenized(ids, replies, [0] * len(replies), *dropped)

    def _start_reply(self, ids: list[int], settings: Settings, most: int) -> _Start:
        self._sources.check(ids)
        hidden = self.prompts.target_language(settings.target_lang) or [*self._config.forced_start]
        if settings.target_prefix is None and self.prompts.lacks_target(ids, hidden):
            known = ", ".join(sorted(self.prompts.language_codes("target_lang")))
            raise PromptError(f"This model needs target_lang. Give one of: {known}.")
        # mBART-50 puts the language first in a source, and after the end token in a reply.
        # CTranslate2's converter may have mistaken it for mBART, whose reply has no such end token.
        before, after = self.prompts.encoder.before, self.prompts.encoder.after
        is_mbart50 = not (
            self._config.has_start_token or self.prompts.language_ids.isdisjoint(before)
        )
        if is_mbart50 and hidden[: len(after)] != after:
            hidden = [*after, *hidden]
        target_prefix = self.prompts.fragment(settings.target_prefix or "")
        room = self._config.context_length - len(hidden) - 1
        if len(target_prefix) > min(room, most):
            advice = "Shorten it, or raise max_tokens." if most < room else "Shorten it."
            raise PromptError(
                f"target_prefix takes {len(target_prefix)} tokens, more than the "
                f"{min(room, most)} of the reply. {advice}"
            )
        return _Start([], hidden, target_prefix, room, len(hidden) + 1)


INPUT_PROCESSORS: dict[ModelKind, type[InputProcessor]] = {
    "decoder": InputProcessor,
    "encoder-decoder": SourceProcessor,
}
