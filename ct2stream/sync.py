"""The same model, streams and batches, for threads. No event loop is involved."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from ct2stream.batch import BaseBatch, Ended
from ct2stream.chat.messages import Messages
from ct2stream.core.closing import SyncClosing
from ct2stream.errors import Error
from ct2stream.events import Event
from ct2stream.model import BaseModel, ChatOptions, Prompt, TemplateArgs, Tools, Truncate
from ct2stream.options import Options, ScoreOptions
from ct2stream.results import Chunk, Parsed, Result, Score
from ct2stream.stream import BaseStream, only_reader
from ct2stream.translation.translation import SyncTranslation
from ct2stream.waiting import Poll, cancels_on_interrupt

T = TypeVar("T")


class SyncStream(BaseStream, Generic[Parsed]):
    """`Stream`, with `with` and `for`."""

    @cancels_on_interrupt
    def _read(self, poll: Poll[T]) -> T:
        self._cursor.claim()
        with only_reader(self._cursor.lock):
            return self._output.signal.block(poll)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = self._read(self._cursor.piece)
        if piece is None:
            raise StopIteration
        return piece

    def chunks(self) -> Iterator[Chunk]:
        """The same pieces, with their token ids and log-probs."""
        return iter(lambda: self._read(self._cursor.chunk), None)

    def events(self) -> Iterator[Event]:
        """The reply's answer, reasoning and tool calls, as separate events."""
        return iter(lambda: self._read(self._cursor.event), None)

    def steps(self) -> Iterator[Any]:
        """CTranslate2's own `GenerationStepResult`s, unaltered."""
        poll = self._want_steps()
        return iter(lambda: self._read(poll), None)

    @cancels_on_interrupt
    def result(self) -> Result[Parsed]:
        """Wait for the end, whether or not the pieces are read."""
        return self._output.signal.block(self._cursor.result)

    @cancels_on_interrupt
    def __enter__(self) -> Self:
        """Wait until the request is in the queue, or raise the reason why it is not."""
        self._output.signal.block(self._cursor.accepted)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()


class SyncBatch(BaseBatch[SyncStream[Parsed]]):
    """`Batch`, with `with` and `for`."""

    _stream_type = SyncStream

    def __iter__(self) -> Self:
        return self

    @cancels_on_interrupt
    def _block(self, poll: Poll[T]) -> T:
        return self._feed.signal.block(poll)

    def _read(self, poll: Poll[T]) -> T:
        with only_reader(self._reading):
            return self._block(poll)

    def __next__(self) -> tuple[int, str]:
        item = self._read(self._next_piece)
        if item is None:
            raise StopIteration
        return item

    def events(self) -> Iterator[tuple[int, Event]]:
        """`(index, event)` as they come, with each row's events as `Stream.events` gives them."""
        return iter(lambda: self._read(self._next_event), None)

    def completed(self) -> Iterator[Ended[Parsed]]:
        """`(index, Result or Error)` for each row, in the order in which they end."""
        poll = self._poll_ended()
        return iter(lambda: self._block(poll), None)

    @overload
    def results(self, return_exceptions: Literal[False] = False) -> list[Result[Parsed]]: ...
    @overload
    def results(self, return_exceptions: bool) -> list[Result[Parsed] | Error]: ...
    @cancels_on_interrupt
    def results(self, return_exceptions: bool = False) -> list[Result] | list[Result | Error]:
        """Wait for every row, and give them in input order, or raise the first row's error."""
        for _ in self.completed():
            pass
        return self._outcomes(return_exceptions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()


class SyncModel(BaseModel[SyncStream, SyncBatch, SyncTranslation], SyncClosing):
    """Made by `load_sync`. Requests from many threads batch together."""

    _stream_type = SyncStream
    _batch_type = SyncBatch
    _translation_type = SyncTranslation

    if TYPE_CHECKING:  # the same methods again, typed so that the options set the type of `parsed`

        def generate(
            self,
            prompt: Prompt,
            *,
            truncate: Truncate = None,
            suffix: str | None = None,
            **options: Unpack[Options[Parsed]],
        ) -> SyncStream[Parsed]: ...

        def chat(
            self, messages: Messages, **options: Unpack[ChatOptions[Parsed]]
        ) -> SyncStream[Parsed]: ...

        def generate_batch(
            self,
            prompts: Iterable[Prompt],
            *,
            truncate: Truncate = None,
            **options: Unpack[Options[Parsed]],
        ) -> SyncBatch[Parsed]: ...

        def chat_batch(
            self, conversations: Iterable[Messages], **options: Unpack[ChatOptions[Parsed]]
        ) -> SyncBatch[Parsed]: ...

    def prefill(
        self,
        text_or_messages: Prompt | Sequence[Any],
        *,
        template_args: TemplateArgs = None,
        tools: Tools = None,
        truncate: Truncate = None,
        max_tokens: int | None = None,
        cache_salt: str | None = None,
    ) -> bool:
        """Cache a prefix of later prompts in advance, and return whether it fitted in the cache."""
        asked = text_or_messages, template_args, tools, truncate, max_tokens, cache_salt
        with self._prefill(*asked) as (signal, poll):
            return signal.block(poll)

    def score(
        self,
        prompt: Prompt | Sequence[Any],
        continuations: Iterable[Prompt],
        *,
        top_logprobs: int | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Score]:
        """How likely each continuation is after a text, token ids or a list of messages."""
        with self._score(prompt, continuations, options, top_logprobs) as (signal, poll):
            return signal.block(poll)

    def classify(
        self,
        prompt: Prompt | Sequence[Any],
        labels: Iterable[Parsed] | TypeForm[Parsed],
        **options: Unpack[ScoreOptions],
    ) -> dict[Parsed, float]:
        """The probability that each label follows the prompt, with the likeliest first."""
        with self._classify(prompt, labels, options) as (signal, poll):
            return signal.block(poll)

    def add_corpus(self, name: str, texts: str | Iterable[str]) -> int:
        """Add or replace texts that replies may repeat, and return their number of tokens."""
        return int(self._add_corpus(name, texts).block())
