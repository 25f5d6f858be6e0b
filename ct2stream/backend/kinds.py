"""The kinds of model: all that differs between a Generator's calls and a Translator's."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ct2stream.config import ModelKind


class Rows(NamedTuple):
    """The rows of a call, spelled as the engine takes them."""

    prompts: list[list[str]]
    replies: list[list[str]]  # what each is to start with
    static: list[str]  # the start of every prompt, for the engine to cache
    min_tokens: int
    max_tokens: int
    cache_static: bool = True
    streams_all: bool = False


class Kind(Protocol):
    engine_class: str
    feeds_prompts: bool  # a call feeds each prompt's excess over the shortest a token a step

    def workers(self, engine: Any) -> int: ...

    def echoed(self, reply: Sequence[int]) -> list[int]:
        """What the engine streams of the tokens that a reply is made to start with."""

    def submit(self, engine: Any, rows: Rows, **options: Any) -> list[Any]: ...


class Decoder:
    engine_class, feeds_prompts = "Generator", True

    def workers(self, engine: Any) -> int:
        return int(engine.num_generators)

    def echoed(self, reply: Sequence[int]) -> list[int]:
        return []

    def submit(self, engine: Any, rows: Rows, **options: Any) -> list[Any]:
        whole = [prompt + reply for prompt, reply in zip(rows.prompts, rows.replies, strict=True)]
        results: list[Any] = engine.generate_batch(
            [tokens[len(rows.static) :] or tokens[-1:] for tokens in whole],
            static_prompt=rows.static or None,
            cache_static_prompt=rows.cache_static,
            include_prompt_in_result=rows.streams_all,
            min_length=rows.min_tokens,
            max_length=rows.max_tokens,
            **options,
        )
        return results


class EncoderDecoder:
    engine_class, feeds_prompts = "Translator", False

    def workers(self, engine: Any) -> int:
        return int(engine.num_translators)

    def echoed(self, reply: Sequence[int]) -> list[int]:
        return list(reply)

    def submit(self, engine: Any, rows: Rows, **options: Any) -> list[Any]:
        results: list[Any] = engine.translate_batch(
            rows.prompts,
            target_prefix=rows.replies,
            max_input_length=0,
            min_decoding_length=rows.min_tokens,
            max_decoding_length=rows.max_tokens,
            **options,
        )
        return results


KINDS: dict[ModelKind, Kind] = {"decoder": Decoder(), "encoder-decoder": EncoderDecoder()}
