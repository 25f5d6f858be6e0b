"""A loaded model: where requests are made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, Unpack

import anyio

from ct2stream.batch import Batch
from ct2stream.draft.corpus import NgramCorpus
from ct2stream.engine.feed import Feed
from ct2stream.engine.service import Handle, Service
from ct2stream.options import Options, Settings, check_number, resolve
from ct2stream.results import Stats
from ct2stream.stream import Cursor, Stream
from ct2stream.text.chat import Message, Messages, check_template_args
from ct2stream.text.prompts import Chat, snapshot
from ct2stream.waiting import Outcome

Prompt = str | Sequence[int]
TemplateArgs = Mapping[str, Any] | None
Truncate = Literal["oldest"] | None
S = TypeVar("S")
B = TypeVar("B")

# How long an interrupted block waits for the engine, which cannot be stopped inside a prefill.
_INTERRUPTED_WAIT = 0.5


def _as_chat(template_args: TemplateArgs, truncate: Truncate) -> Callable[[Any], Chat]:
    if truncate not in (None, "oldest"):
        raise ValueError(f"truncate must be 'oldest' or None, not {truncate!r}")
    args = check_template_args(template_args)
    return lambda messages: Chat(snapshot(messages), args, truncate is not None)


def _text_or_chat(prompt: Any, template_args: TemplateArgs) -> Any:
    prompt = snapshot(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        return _as_chat(template_args, None)(prompt)
    if template_args is not None:
        raise ValueError("template_args applies only to a list of messages")
    return prompt


def _several(name: str, items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    return items


class BaseModel(Generic[S, B]):
    """What `Model` and `SyncModel` share: every method that does not wait."""

    _stream_type: Callable[[Cursor, Handle], S]
    _batch_type: Callable[[Feed, Handle], B]

    def __init__(self, service: Service) -> None:
        self._service = service
        self._handle = Handle(service)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can take together."""
        return self._service.facts.context_length

    @property
    def closed(self) -> bool:
        """Whether closing has begun, so that new requests are refused."""
        return self._service.closed

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> S:
        """Start to continue a text or a list of token ids, and return the stream at once."""
        return self._submit(snapshot(prompt), options)

    def chat(
        self,
        messages: Messages,
        *,
        template_args: TemplateArgs = None,
        truncate: Truncate = None,
        **options: Unpack[Options],
    ) -> S:
        """Start a reply to a conversation. A string is one message from the user."""
        return self._submit(_as_chat(template_args, truncate)(messages), options)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> B:
        """`generate` for any number of prompts. They enter the queue as it has room."""
        return self._submit_batch(map(snapshot, _several("prompts", prompts)), options)

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        template_args: TemplateArgs = None,
        truncate: Truncate = None,
        **options: Unpack[Options],
    ) -> B:
        """`chat` for any number of conversations."""
        chats = map(_as_chat(template_args, truncate), _several("conversations", conversations))
        return self._submit_batch(chats, options)

    def count_tokens(
        self, text_or_messages: str | Sequence[Message], *, template_args: TemplateArgs = None
    ) -> int:
        """How many tokens this takes as a prompt. It is tokenized on the calling thread."""
        return self._service.intake.prompts.count(_text_or_chat(text_or_messages, template_args))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character."""
        return self._service.intake.vocabulary.bytes(token_id)

    def stats(self) -> Stats:
        """The requests waiting and running now, and totals since the model was loaded."""
        return self._service.stats()

    def remove_corpus(self, name: str) -> None:
        """Stop drafting from a corpus. Raises KeyError if there is none of that name."""
        self._corpus().remove(name)

    def list_corpora(self) -> dict[str, int]:
        """The number of tokens in each corpus."""
        corpus = self._service.intake.corpus
        return {} if corpus is None else corpus.sizes()

    def _corpus(self) -> NgramCorpus:
        if self._service.intake.corpus is None:
            raise ValueError("Corpora need a model that was loaded with speculate=True.")
        return self._service.intake.corpus

    def _settings(self, options: Options) -> Settings:
        service = self._service
        service.check_open()
        settings = resolve(options, service.facts.sampling, len(service.facts.tokens))
        service.intake.check(settings)
        return settings

    def _submit(self, prompt: Any, options: Options) -> S:
        channel = self._service.submit(prompt, self._settings(options))
        return self._stream_type(Cursor(channel), self._handle)

    def _submit_batch(self, prompts: Iterable[Any], options: Options) -> B:
        settings = self._settings(options)
        return self._batch_type(self._service.submit_batch(list(prompts), settings), self._handle)

    def _prefill(self, text_or_messages: Any, template_args: TemplateArgs) -> Outcome:
        return self._service.prefill(_text_or_chat(text_or_messages, template_args))

    def _add_corpus(self, name: str, texts: str | Iterable[str]) -> Outcome:
        corpus = self._corpus()
        texts = [texts] if isinstance(texts, str) else list(_several("texts", texts))
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("texts must be a string or a list of strings")
        documents = map(self._service.intake.prompts.document, texts)
        return self._service.run_apart(lambda: corpus.add(name, documents))

    def _close(self, drain: float) -> Outcome:
        return self._service.close(check_number("drain", drain, 0, float("inf")))


class Model(BaseModel[Stream, Batch]):
    """Made by `load` or `wrap`. Any task, loop or thread may make requests of it."""

    _stream_type = Stream
    _batch_type = Batch

    async def prefill(
        self, text_or_messages: Prompt | Sequence[Message], *, template_args: TemplateArgs = None
    ) -> bool:
        """Cache a prefix of later prompts ahead of need, and say whether it fitted."""
        fitted = self._prefill(text_or_messages, template_args)
        try:
            return bool(await fitted.wait())
        finally:
            fitted.set(False)

    async def add_corpus(self, name: str, texts: str | Iterable[str]) -> int:
        """Add or replace texts that replies may repeat, and return their number of tokens."""
        return int(await self._add_corpus(name, texts).wait())

    async def aclose(self, drain: float = 0) -> None:
        """Give replies `drain` seconds to finish, end the rest with ClosedError, and unload."""
        await self._close(drain).wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closed = self._close(0)
        if kind is None or issubclass(kind, Exception):
            await closed.wait()
        else:
            with anyio.move_on_after(_INTERRUPTED_WAIT, shield=True):
                await closed.wait()
