"""A loaded encoder: it embeds texts, or scores documents against a query."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

from ct2stream.convert.head import Array
from ct2stream.core.closing import AsyncClosing, SyncClosing
from ct2stream.embedding.engine import EncoderEngine, Job
from ct2stream.embedding.inputs import Texts
from ct2stream.errors import PromptError, about
from ct2stream.options import check_flag, check_integer
from ct2stream.results import Stats
from ct2stream.waiting import Outcome

Inputs = str | Iterable[str | Sequence[int]]
Truncate = Literal["end"] | None
OnUsage = Callable[[int], object] | None  # called with the number of tokens that were read


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set)


def _items(name: str, given: Any, ids: bool) -> list[Any]:
    """Check the items and copy them, so that the caller is free to change its lists."""
    if not _is_list(given):
        raise TypeError(f"{name} must be a list, not {type(given).__name__}")
    items = list(given)
    for place, item in enumerate(items):
        if ids and _is_list(item):
            items[place] = list(item)
        elif not isinstance(item, str):
            is_id = ids and isinstance(item, Integral)
            hint = " For token ids, pass a list for each text." if is_id else ""
            raise TypeError(
                f"Item {place} of {name} must be text, not {type(item).__name__}.{hint}"
            )
    return items


class BaseEncoder:
    """What `Encoder` and `SyncEncoder` share: every method that does not wait."""

    def __init__(self, engine: EncoderEngine) -> None:
        self._engine: EncoderEngine = engine

    def __del__(self) -> None:
        self._engine.later(self._engine.close)

    def __repr__(self) -> str:
        gives = f"{self.dimensions} dimensions" if self.task == "embed" else "reranker"
        closed = ", closed" if self.closed else ""
        return f"<{type(self).__name__} {self._engine.description}, {gives}{closed}>"

    @property
    def task(self) -> Literal["embed", "rerank"]:
        """Whether this model is for `embed` or for `rerank`."""
        return self._engine.inputs.settings.task

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in a text, or in a query and a document together."""
        return self._engine.inputs.context_length

    @property
    def dimensions(self) -> int:
        """The full length of a vector. It is 1 for a reranker."""
        return self._engine.head.dimensions

    @property
    def closed(self) -> bool:
        """Whether closing has begun, so that new requests are refused."""
        return self._engine.closed

    @property
    def healthy(self) -> bool:
        """False once closed."""
        return not self.closed

    def stats(self) -> Stats:
        """Return the current numbers of requests, and the totals of tokens and of calls."""
        return self._engine.stats()

    def count_tokens(
        self,
        texts: Inputs,
        *,
        query: str | None = None,
        prompt_name: str | None = None,
        truncate: Truncate = None,
    ) -> int:
        """Count the tokens that `embed` would read, or that `rerank` would if there is a query.

        They are counted on the calling thread. A text that is too long counts in full.
        """
        asked = self._texts(
            [texts] if isinstance(texts, str) else texts, query, prompt_name, truncate
        )
        return self._engine.inputs.count(asked)

    def _texts(
        self,
        given: Any,
        query: Any,
        prompt_name: str | None,
        truncate: Truncate,
        max_length: int | None = None,
    ) -> Texts:
        if truncate not in (None, "end"):
            raise ValueError(f"truncate must be 'end' or None, not {truncate!r}")
        if not isinstance(query, str | None):
            raise TypeError(f"query must be a string, not {type(query).__name__}")
        items = _items("texts" if query is None else "documents", given, ids=query is None)
        with about("prompt_name"):
            prompt = self._engine.inputs.prompt(prompt_name)
            if prompt_name is not None and not all(isinstance(item, str) for item in items):
                raise PromptError("Token ids are used as given, so they take no prompt_name.")
        if max_length is None:
            return Texts(items, prompt, query, truncate is not None, self.context_length)
        with about("max_length"):
            check_integer("max_length", max_length, self._engine.inputs.shortest(query is not None))
        return Texts(items, prompt, query, True, min(max_length, self.context_length))

    def _require(self, task: str) -> None:
        if self.task != task:
            what = "an embedding model" if self.task == "embed" else "a reranker"
            raise PromptError(f"This is {what}, which cannot {task}. Call {self.task} instead.")

    @contextmanager
    def _running(self, job: Job, on_usage: OnUsage) -> Iterator[Outcome]:
        try:
            self._engine.submit(job)
            yield job.outcome
        finally:
            self._engine.end(job)
        if on_usage is not None:
            on_usage(job.tokens)

    def _embedding(
        self,
        texts: Inputs,
        prompt_name: str | None,
        dimensions: int | None,
        truncate: Truncate,
        max_length: int | None,
    ) -> Job:
        self._require("embed")
        most = self.dimensions
        with about("dimensions"):
            size = most if dimensions is None else check_integer("dimensions", dimensions, 1, most)
        given = [texts] if isinstance(texts, str) else texts
        asked = self._texts(given, None, prompt_name, truncate, max_length)
        return self._engine.make_job(asked, self._engine.head, size)

    def _reranking(
        self,
        query: str,
        documents: Iterable[str],
        truncate: Truncate,
        max_length: int | None,
        max_document_length: int | None,
        raw_scores: bool,
    ) -> Job:
        self._require("rerank")
        if query is None:
            raise TypeError("query must be a string, not None")
        asked, head = self._texts(documents, query, None, truncate, max_length), self._engine.head
        if max_document_length is not None:
            most = check_integer("max_document_length", max_document_length, 1)
            asked = replace(asked, truncate=True, max_document_length=most)
        if check_flag("raw_scores", raw_scores):
            last = replace(head.steps[-1], function="Identity")
            head = replace(head, steps=[*head.steps[:-1], last])
        return self._engine.make_job(asked, head, 1)


class Encoder(BaseEncoder, AsyncClosing):
    """Made by `load_encoder`. Requests from any task, loop or thread share its calls."""

    async def embed(
        self,
        texts: Inputs,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: Truncate = None,
        on_usage: OnUsage = None,
        max_length: int | None = None,
    ) -> Array:
        """A row for each text or list of token ids. One string gives one vector."""
        job = self._embedding(texts, prompt_name, dimensions, truncate, max_length)
        with self._running(job, on_usage) as outcome:
            vectors: Array = await outcome.wait()
        return vectors[0] if isinstance(texts, str) else vectors

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: Truncate = None,
        on_usage: OnUsage = None,
        max_length: int | None = None,
        max_document_length: int | None = None,
        raw_scores: bool = False,
    ) -> Array:
        """A score for each document, in their order. Higher is more relevant."""
        job = self._reranking(
            query, documents, truncate, max_length, max_document_length, raw_scores
        )
        with self._running(job, on_usage) as outcome:
            scores: Array = await outcome.wait()
        return scores[:, 0]


class SyncEncoder(BaseEncoder, SyncClosing):
    """Made by `load_encoder_sync`. Requests from many threads share its calls."""

    def embed(
        self,
        texts: Inputs,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: Truncate = None,
        on_usage: OnUsage = None,
        max_length: int | None = None,
    ) -> Array:
        """A row for each text or list of token ids. One string gives one vector."""
        job = self._embedding(texts, prompt_name, dimensions, truncate, max_length)
        with self._running(job, on_usage) as outcome:
            vectors: Array = outcome.block()
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: Truncate = None,
        on_usage: OnUsage = None,
        max_length: int | None = None,
        max_document_length: int | None = None,
        raw_scores: bool = False,
    ) -> Array:
        """A score for each document, in their order. Higher is more relevant."""
        job = self._reranking(
            query, documents, truncate, max_length, max_document_length, raw_scores
        )
        with self._running(job, on_usage) as outcome:
            scores: Array = outcome.block()
        return scores[:, 0]
