"""The ways to get a model: `load`, `load_encoder`, `wrap`, and their blocking versions."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack

from ct2stream.backend.opening import Engines, open_engines
from ct2stream.batched.runner import BatchedRunner
from ct2stream.chat.formats import format_named
from ct2stream.continuous.draft_model import load_draft_model
from ct2stream.continuous.runner import ContinuousRunner
from ct2stream.convert.cache import locate
from ct2stream.convert.encoder_folder import EncoderFolder
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Quantization, Source
from ct2stream.convert.opening import load_tokenizer, open_draft_folder, open_folder
from ct2stream.convert.paging import paged_layers
from ct2stream.convert.tokenizer import copy_tokenizer, with_template
from ct2stream.convert.wrapped import wrapped_config
from ct2stream.core.bounds import LEAST_CACHE_MB, Bounds
from ct2stream.core.engine import Engine, Handle
from ct2stream.core.input_processor import INPUT_PROCESSORS
from ct2stream.core.lifetime import Lifetime
from ct2stream.draft.corpus import NgramCorpus
from ct2stream.embedding.backend import EncoderBackend
from ct2stream.embedding.encoder import Encoder, SyncEncoder
from ct2stream.embedding.engine import EncoderEngine
from ct2stream.embedding.inputs import EncoderInputs
from ct2stream.host import usable_cores
from ct2stream.model import Model
from ct2stream.options import check_integer, check_text
from ct2stream.sync import SyncModel
from ct2stream.waiting import Outcome

logger = logging.getLogger("ct2stream")

M = TypeVar("M", Model, Encoder)


class EncoderOptions(TypedDict, total=False):
    """Keyword arguments of `load_encoder` and `load_encoder_sync`. None means the default."""

    device: str | None
    device_index: int | Sequence[int] | None
    quantization: Quantization | None
    compute_type: str | None
    revision: str | None
    context_length: int | None
    trust_remote_code: bool | None
    progress: bool | None
    threads: int | None
    max_batch_size: int | None
    max_queue: int | None


class LoadOptions(EncoderOptions, total=False):
    """Keyword arguments of `load` and `load_sync`. None means the default."""

    tokenizer: Any
    prefix_cache_mb: float | None
    batch_memory_mb: float | None
    speculate: bool | NgramCorpus | None
    chat_template: str | None
    reply_format: str | None
    draft_model: str | os.PathLike[str] | None


def _corpus(speculate: Any) -> NgramCorpus | None:
    if isinstance(speculate, NgramCorpus):
        return speculate
    if not isinstance(speculate, bool):
        raise TypeError("speculate must be True, False or an NgramCorpus")
    return NgramCorpus() if speculate else None


def _device_indexes(given: Any) -> list[int]:
    indexes = given if isinstance(given, list | tuple | range) else [given]
    if not indexes:
        raise ValueError("device_index must name at least one GPU")
    return [check_integer("device_index", index) for index in indexes]


class _Loader:
    """Checks the options at once, and loads the model on a thread."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        options: EncoderOptions,
        kind: Literal["generator", "encoder"] = "generator",
    ) -> None:
        known = EncoderOptions if kind == "encoder" else LoadOptions
        if unknown := options.keys() - known.__annotations__.keys():
            raise TypeError(f"Unknown option {min(unknown)!r}: see ct2stream.{known.__name__}.")
        given: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        for name in given.keys() & {"threads", "context_length"}:
            check_integer(name, given[name], 1)
        for name in given.keys() & {"device", "compute_type", "chat_template"}:
            check_text(name, given[name])
        if given.get("compute_type") == "int4":
            raise ValueError("int4 is not a compute_type. Give quantization='int4'.")
        if "reply_format" in given:
            format_named(given["reply_format"])
        self._indexes = _device_indexes(given.get("device_index", 0))
        self._given = given
        self._bounds = Bounds(**{f.name: given[f.name] for f in fields(Bounds) if f.name in given})
        self._corpus = _corpus(given.get("speculate", True))
        if not isinstance(given.get("draft_model", ""), str | os.PathLike):
            raise TypeError("draft_model must be a Hub id or a model's folder")
        # An int8 compute_type is an explicit choice of int8, so it must not fall back to float32.
        asked = "int8" if given.get("compute_type", "").startswith("int8") else None
        self._source = Source(
            os.fspath(source),
            given.get("revision"),
            given.get("quantization", asked),
            given.get("trust_remote_code", False),
            given.get("progress", True),
            kind,
            given.get("tokenizer"),
        )
        self._abandoned = threading.Event()
        self._outcome = Outcome()

    def start(self) -> Outcome:
        # This is not a daemon, since Python must not exit while CTranslate2 is loading a model.
        threading.Thread(target=self._run, name="ct2stream-load").start()
        return self._outcome

    def abandon(self) -> None:
        self._abandoned.set()
        self._close_if_abandoned()

    def block(self) -> Any:
        try:
            return self.start().block()
        except BaseException:
            self.abandon()
            raise

    def _run(self) -> None:
        self._outcome.capture(self._load_encoder if self._source.kind == "encoder" else self._load)
        self._close_if_abandoned()

    def _close_if_abandoned(self) -> None:
        if self._abandoned.is_set() and isinstance(self._outcome.value, Lifetime):
            self._outcome.value.close()

    def _load(self) -> Engine:
        given, source = self._given, self._source
        folder = open_folder(source, self._abandoned, given.get("context_length"))
        drafting = [name for name in ("speculate", "draft_model") if given.get(name, False)]
        if drafting and folder.kind != "decoder":
            raise ValueError(f"{drafting[0]} is for decoder-only models, and this is not one.")
        drafts = None
        if "draft_model" in given:
            name = os.fspath(given["draft_model"])
            drafts = open_draft_folder(name, source, folder.tokens, self._abandoned)
        # Continuous batching needs the accelerator's linear layers, which do not support int16.
        layers = [] if given.get("compute_type") == "int16" else paged_layers(folder.contents)
        with ThreadPoolExecutor(1) as pool:  # The weights load while the tokenizer does.
            opening = pool.submit(
                self._open_engines,
                folder,
                kind=folder.kind,
                paged=bool(layers),
                # A Translator skips a source of only special tokens, which lie at the ends.
                warm_up_token=folder.tokens[len(folder.tokens) // 2],
            )
            try:
                tokenizer = load_tokenizer(folder, source.tokenizer, source.trust_remote_code)
                tokenizer = with_template(tokenizer, given.get("chat_template"))
                engines = opening.result()
                computed, accelerated = engines.each[0].compute_type, engines.accelerated
                config = folder.model_config(
                    tokenizer, computed, given.get("context_length"), accelerated
                )
                corpus = self._corpus if engines.step or given.get("speculate") else None
                inputs = INPUT_PROCESSORS[config.kind](
                    tokenizer, config, corpus, given.get("reply_format")
                )
                if is_int4 := folder.manifest.get("quantization") == "int4":
                    self._check_int4(engines)
                precision = "int4" if is_int4 else computed
                about = f"{source.name!r} on {engines.each[0].device}, {precision}"
                if engines.step is not None:
                    draft_model = (
                        load_draft_model(drafts, folder, engines.cores) if drafts else None
                    )
                    runner = ContinuousRunner(engines, config, self._bounds, layers, draft_model)
                    return Engine(runner, inputs, f"{about}, continuous")
                for name in drafting:
                    logger.warning(
                        "%s has no effect on this model here: drafts need continuous batching, "
                        "and that needs the accelerator.",
                        name,
                    )
                return Engine(
                    BatchedRunner(engines, config, self._bounds), inputs, f"{about}, batched"
                )
            except BaseException:
                if opening.exception() is None:
                    opening.result().close()
                raise

    def _check_int4(self, engines: Engines) -> None:
        """Warn if a model that is stored in int4 is being run in a way that gains nothing."""
        name, asked = self._source.name, self._given.get("quantization", "int4")
        if asked != "int4":
            logger.warning(
                "%s is stored in int4, so %s makes it no more accurate. Load the original model.",
                *(name, asked),
            )
        elif not (engines.accelerated and engines.each[0].compute_type.startswith("int8")):
            logger.warning(
                "%s is no smaller or faster in int4 than in int8, which is more accurate, unless "
                "it has the accelerator and the default compute_type.",
                name,
            )

    def _load_encoder(self) -> EncoderEngine:
        folder = EncoderFolder(locate(self._source, self._abandoned), self._source.name)
        inputs = EncoderInputs(folder, folder.context_length(self._given.get("context_length")))
        engines = self._open_engines(folder, kind="encoder", causal=folder.is_decoder)
        return EncoderEngine(EncoderBackend(engines, folder), inputs, folder.head, self._bounds)

    def _open_engines(self, folder: ModelFolder | EncoderFolder, **details: Any) -> Engines:
        given, asked = self._given, self._source.quantization
        # CTranslate2 converts the weights as it loads them, if they are stored in another type.
        default = "default" if asked in (None, folder.manifest.get("quantization")) else asked
        return open_engines(
            folder.path,
            **details,
            device=given.get("device", "auto"),
            indexes=self._indexes,
            compute_type=given.get("compute_type") or str(default),
            threads=given.get("threads") or usable_cores(),
        )


class Loading(Generic[M]):
    """What `load` and `load_encoder` return: await it, or enter it with `async with`."""

    def __init__(self, name: str, loader: _Loader, make: Callable[[Any], M]) -> None:
        self._name, self._loader = name, loader
        self._make: Callable[[Any], M] = make
        self._model: M | None = None
        self._used = False

    def __repr__(self) -> str:
        return f"<ct2stream.{self._name}(...), to be awaited or entered with `async with`>"

    async def _load(self) -> M:
        if self._used:
            raise RuntimeError(f"This load has been used already. Call {self._name} again.")
        self._used = True
        try:
            return self._make(await self._loader.start().wait())
        except BaseException:
            self._loader.abandon()
            raise

    def __await__(self) -> Generator[Any, None, M]:
        return self._load().__await__()

    async def __aenter__(self) -> M:
        self._model = await self._load()
        return self._model

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._model is not None:
            await self._model.__aexit__(kind, *rest)

    if not TYPE_CHECKING:  # These explain mistakes that a type checker should still report.

        def __enter__(self):
            load = self._name
            raise TypeError(
                f"{load} is async. Write `async with ct2stream.{load}(...) as model`, or "
                f"`with ct2stream.{load}_sync(...) as model`."
            )

        __exit__ = __aexit__

        def __getattr__(self, name):
            hint = ""
            if not name.startswith("_") and (hasattr(Model, name) or hasattr(Encoder, name)):
                load = self._name
                hint = f" Write `model = await ct2stream.{load}(...)`, or use `{load}_sync`."
            raise AttributeError(f"A load has no {name!r}.{hint}")


def load(source: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Loading[Model]:
    """Open a Hub id, a Hugging Face folder or a converted model, converting it once if need be."""
    return Loading("load", _Loader(source, options), lambda engine: Model(Handle(engine)))


def load_sync(source: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> SyncModel:
    """Like `load`, but blocking. It works whether or not an event loop is running."""
    return SyncModel(Handle(_Loader(source, options).block()))


def load_encoder(
    source: str | os.PathLike[str], **options: Unpack[EncoderOptions]
) -> Loading[Encoder]:
    """Like `load`, but for an embedding model or a reranker."""
    return Loading("load_encoder", _Loader(source, options, "encoder"), Encoder)


def load_encoder_sync(
    source: str | os.PathLike[str], **options: Unpack[EncoderOptions]
) -> SyncEncoder:
    """Like `load_encoder`, but blocking."""
    return SyncEncoder(_Loader(source, options, "encoder").block())


def wrap(
    engine: Any,
    tokenizer: Any,
    *,
    context_length: int | None = None,
    end_tokens: str | int | Sequence[str | int] | None = None,
    max_batch_size: int = Bounds().max_batch_size,
    max_queue: int = Bounds().max_queue,
    prefix_cache_mb: float = LEAST_CACHE_MB,
    batch_memory_mb: float | None = None,
    chat_template: str | None = None,
    reply_format: str | None = None,
) -> Model:
    """Stream from your own `ctranslate2.Generator` or `Translator`, which is never unloaded."""
    if not hasattr(engine, "translate_batch") and not hasattr(engine, "generate_batch"):
        raise TypeError(f"engine must be a Generator or a Translator, not {type(engine).__name__}")
    bounds = Bounds(max_batch_size, max_queue, prefix_cache_mb, batch_memory_mb)
    if chat_template is not None:
        check_text("chat_template", chat_template)
    tokenizer = with_template(copy_tokenizer(tokenizer), chat_template)
    config = wrapped_config(engine, tokenizer, context_length, end_tokens)
    inputs = INPUT_PROCESSORS[config.kind](tokenizer, config, None, reply_format)
    engines = Engines([engine], on_cpu=engine.device == "cpu")
    about = f"around a {type(engine).__name__} on {engine.device}"
    return Model(Handle(Engine(BatchedRunner(engines, config, bounds), inputs, about)))


def wrap_sync(engine: Any, tokenizer: Any, **options: Any) -> SyncModel:
    """Like `wrap`, with the same options, but the model's methods block."""
    return SyncModel(wrap(engine, tokenizer, **options)._handle)
