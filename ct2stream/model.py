"""A loaded model, and the methods that make requests."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, Unpack, cast

from typing_extensions import TypeForm

from ct2stream.batch import Batch
from ct2stream.chat.messages import Messages
from ct2stream.chat.template import check_template_args
from ct2stream.chat.tools import Tool, ToolChoice, Toolset, check_tools
from ct2stream.constraints.constraint import check_choices
from ct2stream.convert.tokenizer import copy_tokenizer
from ct2stream.core.closing import AsyncClosing
from ct2stream.core.engine import Handle
from ct2stream.core.feed import Feed
from ct2stream.core.request import Request
from ct2stream.draft.corpus import NgramCorpus
from ct2stream.errors import Error, about
from ct2stream.options import Options, ScoreOptions, check_flag, check_integer, check_text
from ct2stream.prompts.prompts import Chat, Plain, is_conversation, snapshot
from ct2stream.results import Parsed, Result, Score, Stats
from ct2stream.scoring.continuations import Continued
from ct2stream.scoring.scorer import Scorer
from ct2stream.stream import Cursor, Stream
from ct2stream.text.decoder import TextDecoder
from ct2stream.translation.job import TranslationJob
from ct2stream.translation.languages import Languages
from ct2stream.translation.start import start_translation
from ct2stream.translation.translation import Translation
from ct2stream.waiting import PENDING, Outcome, Pending, Poll, Signal

Prompt = str | Sequence[int]
TemplateArgs = Mapping[str, Any] | None
Tools = Iterable[Tool] | None
Truncate = Literal["oldest", "end"] | None
S = TypeVar("S")
B = TypeVar("B")
T = TypeVar("T")
R = TypeVar("R")
Waiting = AbstractContextManager[tuple[Signal, Poll[R]]]  # leaving it cancels the request


class ChatOptions(Options[Parsed], total=False):
    """All the keyword arguments of `chat` and `chat_batch`, for a type checker."""

    template_args: TemplateArgs
    truncate: Literal["oldest"] | None
    tools: Tools
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None
    keep_broken_calls: bool
    separate_reasoning: bool


def _as_chat(
    template_args: TemplateArgs, truncate: Truncate, toolset: Toolset | None, separate: bool = False
) -> Callable[[Any], Chat]:
    if truncate not in (None, "oldest"):
        raise ValueError(f"For messages, truncate must be 'oldest' or None, not {truncate!r}")
    args, tools = check_template_args(template_args), toolset.specs if toolset else ()
    check_flag("separate_reasoning", separate)
    return lambda messages: Chat(snapshot(messages), args, truncate is not None, tools, separate)


def _as_plain(truncate: Truncate) -> Callable[[Any], Plain]:
    if truncate not in (None, "oldest", "end"):
        raise ValueError(f"truncate must be 'oldest', 'end' or None, not {truncate!r}")
    return lambda prompt: Plain(snapshot(prompt), truncate)


def _text_or_chat(
    prompt: Any, template_args: TemplateArgs, tools: Tools, truncate: Truncate = None
) -> Chat | Plain:
    if is_conversation(prompt):
        return _as_chat(template_args, truncate, check_tools(tools))(prompt)
    if template_args is not None or tools is not None:
        name = "tools" if template_args is None else "template_args"
        raise ValueError(f"{name} applies only to a list of messages")
    return _as_plain(truncate)(prompt)


def _several(name: str, items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    return items


@contextmanager
def _waiting_for(request: Request, read: Callable[[Result], R]) -> Iterator[tuple[Signal, Poll[R]]]:
    def poll() -> R | Pending:
        result = Cursor(request).result()
        return PENDING if result is PENDING else read(result)

    try:
        yield request.output.signal, poll
    finally:
        request.cancel()


class BaseModel(Generic[S, B, T]):
    """What `Model` and `SyncModel` share: every method that does not wait."""

    _stream_type: Callable[[Cursor, Handle], S]
    _batch_type: Callable[[Feed, Handle], B]
    _translation_type: Callable[[TranslationJob, Handle], T]

    def __init__(self, handle: Handle) -> None:
        self._handle, self._engine = handle, handle.engine

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<{type(self).__name__} {self._engine.description}{closed}>"

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can take together."""
        return self._engine.config.context_length

    @property
    def closed(self) -> bool:
        """Whether closing has begun, so that new requests are refused."""
        return self._engine.closed

    @property
    def healthy(self) -> bool:
        """Whether the model accepts requests."""
        return not self.closed

    @property
    def accelerated(self) -> bool:
        """Whether the accelerator is in use, which changes only speed, memory and rounding."""
        return self._engine.runner.engines.accelerated

    @property
    def can_translate(self) -> bool:
        """Whether it is an encoder-decoder model, as `translate` needs."""
        return self._engine.config.kind == "encoder-decoder"

    @cached_property
    def languages(self) -> dict[str, list[str]]:
        """For each `source_lang` of `translate`, its targets. Empty if the model does not say."""
        return Languages(self._engine).pairs() if self.can_translate else {}

    @cached_property
    def tokenizer(self) -> Any:
        """A copy of the tokenizer, made on first use. Changing it does not change the model."""
        return copy_tokenizer(self._engine.inputs.tokenizer)

    def generate(
        self,
        prompt: Prompt,
        *,
        truncate: Truncate = None,
        suffix: str | None = None,
        **options: Unpack[Options],
    ) -> S:
        """Start to continue a text or a list of token ids, and return the stream at once.

        With a `suffix`, the reply is the text that belongs between the two.
        """
        if suffix is None:
            return self._submit(_as_plain(truncate)(prompt), options)
        if not (isinstance(prompt, str) and isinstance(suffix, str)):
            raise TypeError("suffix must be a string, and so must its prompt")
        if truncate is not None:
            with about("suffix"):
                raise ValueError("suffix cannot be used with truncate: shorten the texts yourself")
        return self._submit(Plain(prompt, suffix=suffix), options)

    def chat(
        self,
        messages: Messages,
        *,
        template_args: TemplateArgs = None,
        truncate: Literal["oldest"] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        keep_broken_calls: bool = False,
        separate_reasoning: bool = False,
        **options: Unpack[Options],
    ) -> S:
        """Start a reply to a conversation. A string is one message from the user."""
        toolset = check_tools(tools, tool_choice, parallel_tool_calls, keep_broken_calls)
        as_chat = _as_chat(template_args, truncate, toolset, separate_reasoning)
        return self._submit(as_chat(messages), options, toolset)

    def generate_batch(
        self, prompts: Iterable[Prompt], *, truncate: Truncate = None, **options: Unpack[Options]
    ) -> B:
        """`generate` for any number of prompts. They enter the queue as it has room."""
        return self._submit_batch(map(_as_plain(truncate), _several("prompts", prompts)), options)

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        template_args: TemplateArgs = None,
        truncate: Literal["oldest"] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        keep_broken_calls: bool = False,
        separate_reasoning: bool = False,
        **options: Unpack[Options],
    ) -> B:
        """`chat` for any number of conversations."""
        toolset = check_tools(tools, tool_choice, parallel_tool_calls, keep_broken_calls)
        as_chat = _as_chat(template_args, truncate, toolset, separate_reasoning)
        chats = map(as_chat, _several("conversations", conversations))
        return self._submit_batch(chats, options, toolset)

    def translate(
        self,
        text: str,
        *,
        prefix: str | None = None,
        format: Literal["text", "markdown"] = "text",
        beam_size: int = 1,
        **options: Unpack[Options],
    ) -> T:
        """Start to translate a document of any length, from `source_lang` to `target_lang`.

        For T5, those give its task prefix; `prefix` gives any other.
        """
        job = start_translation(self._engine, text, prefix, format, beam_size, options)
        return self._translation_type(job, self._handle)

    def render_prompt(
        self, messages: Messages, *, template_args: TemplateArgs = None, tools: Tools = None
    ) -> str:
        """The text that the chat template makes of a conversation."""
        chat = _as_chat(template_args, None, check_tools(tools))(messages)
        return self._engine.inputs.prompts.render(chat)

    def tokenize(
        self, text_or_messages: Messages, *, template_args: TemplateArgs = None, tools: Tools = None
    ) -> list[int]:
        """The token ids that the model would be given, worked out on the calling thread."""
        prompt = _text_or_chat(text_or_messages, template_args, tools)
        return self._engine.inputs.prompts.ids(prompt)

    def count_tokens(
        self, text_or_messages: Messages, *, template_args: TemplateArgs = None, tools: Tools = None
    ) -> int:
        """How many tokens this takes as a prompt. It is tokenized on the calling thread."""
        return len(self.tokenize(text_or_messages, template_args=template_args, tools=tools))

    def detokenize(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The exact text of these ids."""
        last = len(self._engine.config.tokens) - 1
        ids = [check_integer("A token id", i, 0, last) for i in _several("token_ids", token_ids)]
        vocabulary = self._engine.inputs.vocabulary
        decoder = TextDecoder(vocabulary, boundary="token", skip_special_tokens=skip_special_tokens)
        return "".join(map(decoder.push, ids)) + decoder.flush()

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character."""
        return self._engine.inputs.vocabulary.bytes(token_id)

    def stats(self) -> Stats:
        """The requests waiting and running now, and totals since the model was loaded."""
        return self._engine.stats()

    def on_result(self, callback: Callable[[Result | Error], object]) -> Callable[[], object]:
        """Call `callback` with each `Result` or `Error`. Returns an unsubscribe function.

        It runs on the thread that ends the request, often CTranslate2's, so it must not block.
        Anything that it raises is logged, even `SystemExit`.
        """
        if not callable(callback):
            raise TypeError(f"on_result takes a function, not {type(callback).__name__}")
        listeners, key = self._engine.listeners, object()
        listeners[key] = callback
        return partial(listeners.pop, key, None)

    def remove_corpus(self, name: str) -> None:
        """Stop drafting from a corpus. Raises KeyError if there is none of that name."""
        self._corpus().remove(name)

    def list_corpora(self) -> dict[str, int]:
        """The number of tokens in each corpus."""
        corpus = self._engine.inputs.corpus
        return {} if corpus is None else corpus.sizes()

    def _corpus(self) -> NgramCorpus:
        if self._engine.inputs.corpus is None:
            raise ValueError(
                "This model cannot draft from corpora. That needs a decoder with continuous "
                "batching, and speculate=True or its default."
            )
        return self._engine.inputs.corpus

    def _submit(self, prompt: Any, options: Options, toolset: Toolset | None = None) -> S:
        request = self._engine.submit(prompt, self._engine.settings(options, toolset))
        return self._stream_type(Cursor(request), self._handle)

    def _submit_batch(
        self, prompts: Iterable[Any], options: Options, toolset: Toolset | None = None
    ) -> B:
        settings = self._engine.settings(options, toolset)
        return self._batch_type(self._engine.submit_batch(list(prompts), settings), self._handle)

    def _prefill(
        self,
        text_or_messages: Any,
        template_args: TemplateArgs,
        tools: Tools,
        truncate: Truncate,
        max_tokens: int | None,
        cache_salt: str | None,
    ) -> Waiting[bool]:
        prompt = _text_or_chat(text_or_messages, template_args, tools, truncate)
        most = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        salt = None if cache_salt is None else check_text("cache_salt", cache_salt)
        request = self._engine.prefill(prompt, most, salt)
        return _waiting_for(request, lambda r: 0 < r.usage.cached_tokens == r.usage.prompt_tokens)

    def _score(
        self, prompt: Any, continuations: Iterable[Prompt], options: ScoreOptions, top: int | None
    ) -> Waiting[list[Score]]:
        given = list(map(snapshot, _several("continuations", continuations)))
        for item in given:
            if not isinstance(item, str | list):
                raise TypeError(
                    "Each of the continuations must be a string or a list of token ids, not "
                    f"{type(item).__name__}"
                )
        return self._scoring(prompt, given, options, Scorer.scores, top_logprobs=top)

    def _classify(
        self, prompt: Any, labels: Any, options: ScoreOptions
    ) -> Waiting[dict[Any, float]]:
        spelled = check_choices("labels", labels)
        if not all(map(str.strip, spelled)):
            raise ValueError("A label is blank, so nearly any text would match it. Give it a name.")

        def ranked(scorer: Scorer) -> dict[Any, float]:
            pairs = zip(spelled.values(), scorer.probabilities(), strict=True)
            return dict(sorted(pairs, key=lambda pair: -pair[1]))

        return self._scoring(prompt, list(spelled), options, ranked, are_labels=True)

    def _scoring(
        self,
        prompt: Any,
        continuations: list[Any],
        options: ScoreOptions,
        read: Callable[[Scorer], R],
        are_labels: bool = False,
        top_logprobs: int | None = None,
    ) -> Waiting[R]:
        if unknown := options.keys() - ScoreOptions.__annotations__.keys():
            raise TypeError(
                f"Unknown option {min(unknown)!r}: nothing is generated here, so the options are "
                f"only {', '.join(ScoreOptions.__annotations__)}."
            )
        match prompt:
            case None | [str(), *_]:
                raise TypeError(
                    "prompt must be one text, a list of token ids or a list of messages. For "
                    "several prompts, make a call for each: concurrent calls are batched."
                )
        given: Any = {**options, "top_logprobs": top_logprobs}
        shaping = (given.pop(name, None) for name in ("template_args", "tools", "truncate"))
        asked = Continued(_text_or_chat(prompt, *shaping), continuations, are_labels)
        request = self._submit_scoring(asked, given)
        return _waiting_for(request, lambda _: read(cast(Scorer, request.scorer)))

    def _submit_scoring(self, asked: Continued, options: Options) -> Request:
        return self._engine.submit(asked, self._engine.settings(options))

    def _add_corpus(self, name: str, texts: str | Iterable[str]) -> Outcome:
        corpus = self._corpus()
        texts = [texts] if isinstance(texts, str) else list(_several("texts", texts))
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("texts must be a string or a list of strings")
        documents = map(self._engine.inputs.prompts.document, texts)
        self._engine.check_open()
        added, add = Outcome(), partial(corpus.add, name, documents)
        threading.Thread(target=added.capture, args=(add,), name="ct2stream-corpus").start()
        return added


class Model(BaseModel[Stream, Batch, Translation], AsyncClosing):
    """Made by `load` or `wrap`. Any task, loop or thread may make requests of it."""

    _stream_type = Stream
    _batch_type = Batch
    _translation_type = Translation

    if TYPE_CHECKING:  # the same methods again, typed so that the options set the type of `parsed`

        def generate(
            self,
            prompt: Prompt,
            *,
            truncate: Truncate = None,
            suffix: str | None = None,
            **options: Unpack[Options[Parsed]],
        ) -> Stream[Parsed]: ...

        def chat(
            self, messages: Messages, **options: Unpack[ChatOptions[Parsed]]
        ) -> Stream[Parsed]: ...

        def generate_batch(
            self,
            prompts: Iterable[Prompt],
            *,
            truncate: Truncate = None,
            **options: Unpack[Options[Parsed]],
        ) -> Batch[Parsed]: ...

        def chat_batch(
            self, conversations: Iterable[Messages], **options: Unpack[ChatOptions[Parsed]]
        ) -> Batch[Parsed]: ...

    async def prefill(
        self,
        text_or_messages: Prompt | Sequence[Any],
        *,
        template_args: TemplateArgs = None,
        tools: Tools = None,
        truncate: Truncate = None,
        max_tokens: int | None = None,
        cache_salt: str | None = None,
    ) -> bool:
        """Cache a prefix of later prompts in advance, and return whether it fitted in the cache.

        Pass the same other arguments that the later request will have.
        """
        asked = text_or_messages, template_args, tools, truncate, max_tokens, cache_salt
        with self._prefill(*asked) as (signal, poll):
            return await signal.wait(poll)

    async def score(
        self,
        prompt: Prompt | Sequence[Any],
        continuations: Iterable[Prompt],
        *,
        top_logprobs: int | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Score]:
        """How likely each continuation is after a text, token ids or a list of messages."""
        with self._score(prompt, continuations, options, top_logprobs) as (signal, poll):
            return await signal.wait(poll)

    async def classify(
        self,
        prompt: Prompt | Sequence[Any],
        labels: Iterable[Parsed] | TypeForm[Parsed],
        **options: Unpack[ScoreOptions],
    ) -> dict[Parsed, float]:
        """The probability that each label follows the prompt, with the likeliest first.

        Labels are strings, an `Enum` or a `Literal`. After messages, a label is the answer.
        """
        with self._classify(prompt, labels, options) as (signal, poll):
            return await signal.wait(poll)

    async def add_corpus(self, name: str, texts: str | Iterable[str]) -> int:
        """Add or replace texts that replies may repeat, and return their number of tokens."""
        return int(await self._add_corpus(name, texts).wait())
