"""Stream exact, word-aware text from many CTranslate2 requests at once."""

from ct2stream._version import __version__ as __version__
from ct2stream.batch import Batch
from ct2stream.chat.parser import ReplyParser
from ct2stream.convert.cache import CachedModel, cached_models, convert_model, remove_cached_model
from ct2stream.convert.job import Quantization
from ct2stream.convert.manifest import verify_model
from ct2stream.draft.corpus import NgramCorpus
from ct2stream.embedding.encoder import Encoder, SyncEncoder
from ct2stream.errors import (
    ClosedError,
    ConstraintError,
    ContextLengthError,
    Error,
    GenerationError,
    ModelKindError,
    ModelLoadError,
    OverloadedError,
    PromptError,
)
from ct2stream.events import Event, ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from ct2stream.loading import (
    EncoderOptions,
    LoadOptions,
    load,
    load_encoder,
    load_encoder_sync,
    load_sync,
    wrap,
    wrap_sync,
)
from ct2stream.model import Model
from ct2stream.options import Options, ScoreOptions
from ct2stream.results import Chunk, Flaw, Result, Score, Stats, Timings, TranslationResult, Usage
from ct2stream.stream import Stream
from ct2stream.sync import SyncBatch, SyncModel, SyncStream
from ct2stream.text.decoder import TextDecoder
from ct2stream.text.sentences import split_sentences
from ct2stream.translation.translation import SyncTranslation, Translation

__all__ = [
    "Batch",
    "CachedModel",
    "Chunk",
    "ClosedError",
    "ConstraintError",
    "ContextLengthError",
    "Encoder",
    "EncoderOptions",
    "Error",
    "Event",
    "Flaw",
    "GenerationError",
    "LoadOptions",
    "Model",
    "ModelKindError",
    "ModelLoadError",
    "NgramCorpus",
    "Options",
    "OverloadedError",
    "PromptError",
    "Quantization",
    "ReasoningDelta",
    "ReplyParser",
    "Result",
    "Score",
    "ScoreOptions",
    "Stats",
    "Stream",
    "SyncBatch",
    "SyncEncoder",
    "SyncModel",
    "SyncStream",
    "SyncTranslation",
    "TextDecoder",
    "TextDelta",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "Translation",
    "TranslationResult",
    "Usage",
    "cached_models",
    "convert_model",
    "load",
    "load_encoder",
    "load_encoder_sync",
    "load_sync",
    "remove_cached_model",
    "split_sentences",
    "verify_model",
    "wrap",
    "wrap_sync",
]
