"""OpenAI's embeddings, and reranking as vLLM and Cohere have it."""

import base64
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

import anyio
import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

import ct2stream
from ct2stream.server.body import REFUSED, Body, TextPart
from ct2stream.server.errors import Json
from ct2stream.server.exchange import ApiResponse
from ct2stream.server.site import EncoderSite, blaming
from ct2stream.sse import to_json

_FEW = 4096  # encoding this many numbers as JSON is quicker than handing them to a thread
_ONLY_THE_END = "Only a text's end can be cut."
_REFUSED = {
    **REFUSED,
    "max_chunks_per_doc": ((1,), "Send truncate: true, which fits each text to the model."),
    "truncation_side": (("right",), _ONLY_THE_END),
    "truncation_direction": (("right", "Right"), _ONLY_THE_END),
    "rank_fields": ((["text"],), "Send each document as one text."),
    "top_k": ((), "Send top_n."),
    "normalize": ((), "The model's own settings decide that."),
    "add_special_tokens": ((True,), "Send token ids, which are used as given."),
    "input_type": ((), "Send prompt_name."),
}


def _as_switch(truncate: Any) -> Any:
    """Cohere sends "END" or "NONE"."""
    return {"end": True, "none": False}.get(str(truncate).lower(), truncate)


class EncoderRequest(Body):
    refused = _REFUSED

    truncate: Annotated[Literal["end"] | bool | None, BeforeValidator(_as_switch)] = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # from vLLM; -1 is the context

    def limits(self, site: EncoderSite) -> Json:
        most = self.truncate_prompt_tokens
        truncate = site.truncate if self.truncate is None else self.truncate
        return {
            "truncate": "end" if truncate else None,
            "max_length": site.model.context_length if most == -1 else most,
        }

    def field_for(self, argument: str) -> str | None:
        return "truncate_prompt_tokens" if argument == "max_length" else super().field_for(argument)

    def hint(self, error: ct2stream.Error) -> str | None:
        """Advice to add to an error's message."""
        if isinstance(error, ct2stream.ContextLengthError):
            return "With --truncate, the server cuts every text to fit."
        return None


class EmbeddingRequest(EncoderRequest):
    """Embed a text, token ids, or each of a list of them."""

    task = "embed"
    prompt_field = "input"

    input: str | list[int] | list[str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    def hint(self, error: ct2stream.Error) -> str | None:
        is_about_input = type(error) is ct2stream.PromptError and not vars(error).get("argument")
        if is_about_input and not all(isinstance(item, str) for item in self.input):
            return "LangChain sends tiktoken's ids unless it has check_embedding_ctx_length=False."
        return super().hint(error)


class RerankRequest(EncoderRequest):
    """Order documents by their relevance to a query."""

    task = "rerank"
    prompt_field = "documents"

    query: str
    documents: list[str | TextPart]
    top_n: int = Field(0, ge=0)  # 0 returns all
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)  # from Cohere
    raw_scores: bool = False
    use_activation: bool = True  # in vLLM, false asks for raw scores


class _Encoding(ApiResponse[EncoderRequest]):
    """Runs `encode`, which is cancelled if the client leaves, and sends what `write` returns."""

    def __init__(
        self,
        site: EncoderSite,
        body: EncoderRequest,
        encode: Callable[..., Awaitable[Any]],
        write: Callable[[Any, Json], bytes],
    ) -> None:
        super().__init__(body)
        self._site, self._encode, self._write = site, encode, write

    async def whole(self) -> Response:
        began = time.perf_counter()
        counts: list[int] = []
        with blaming(self.asked):
            try:
                array = await self._encode(on_usage=counts.append)
            except ct2stream.Error as error:
                self._site.observe(error)
                if hint := self.asked.hint(error):
                    error.args = (f"{error} {hint}",)
                raise
        tokens = self.record.prompt_tokens = sum(counts)
        self._site.observe((tokens, time.perf_counter() - began))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        write = partial(self._write, array, {"model": self._site.name, "usage": usage})
        data = write() if array.size <= _FEW else await anyio.to_thread.run_sync(write)
        return Response(data, media_type="application/json")


def embed(site: EncoderSite, body: EmbeddingRequest) -> Response:
    texts: Any = body.input
    if isinstance(texts, str) or (texts and isinstance(texts[0], int)):
        texts = [texts]
    options: Json = {"prompt_name": body.prompt_name, **body.limits(site)}

    def row(index: int, vector: Any) -> bytes:
        if body.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        return to_json({"object": "embedding", "index": index, "embedding": embedding})

    def write(vectors: Any, envelope: Json) -> bytes:
        """Encode one row at a time, because each call of the JSON encoder holds the GIL."""
        head = to_json({"object": "list", **envelope})[:-1]
        return b'%s,"data":[%s]}' % (head, b",".join(map(row, range(len(vectors)), vectors)))

    encode = partial(site.model.embed, texts, dimensions=body.dimensions, **options)
    return _Encoding(site, body, encode, write)


def rerank(site: EncoderSite, body: RerankRequest) -> Response:
    texts = [one if isinstance(one, str) else one.text for one in body.documents]

    def write(logits: Any, envelope: Json) -> bytes:
        """Clients compare scores with a threshold, so they are from 0 to 1 for every model."""
        is_raw = body.raw_scores or not body.use_activation
        scores = logits if is_raw else np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: body.top_n or None].tolist()
        ]
        return to_json({"id": f"rerank-{secrets.token_hex(12)}", **envelope, "results": results})

    limits = {"max_document_length": body.max_tokens_per_doc, **body.limits(site)}
    encode = partial(site.model.rerank, body.query, texts, raw_scores=True, **limits)
    return _Encoding(site, body, encode, write)
