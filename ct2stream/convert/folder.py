"""A converted model on disk, whether we or the official converter wrote it."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from ct2stream.convert.faults import (
    Config,
    Fault,
    check_faults,
    exact_context,
    find_faults,
    text_config,
)
from ct2stream.convert.files import (
    FORMAT,
    WEIGHTS,
    damaged,
    read_json,
    read_manifest,
    vocabulary_file,
)
from ct2stream.convert.original import config_at, home_of, stated_context
from ct2stream.convert.tokenizer import declared_context
from ct2stream.convert.weights import read_contents
from ct2stream.errors import ModelLoadError
from ct2stream.facts import Facts
from ct2stream.options import sampling_defaults
from ct2stream.text.vocabulary import Vocabulary

logger = logging.getLogger("ct2stream")

_UNKNOWN_CONTEXT = 2048
# Gemma's tokenizers state no length. These are the shortest that its models were published with.
_GEMMA_CONTEXTS = {"gemma": 8192, "gemma2": 8192, "gemma3": 32768, "gemma4": 131072}
# Families of which the official converter can lose a setting, and leave no trace of it.
_LOSSY = ("falcon", "gptneox", "phi3", "qwen2", "qwen3", "t5gemma")
_ATTENTION_OUTPUT = re.compile(
    r"decoder/layer_\d+/(self_attention/linear_1|attention/linear_2)/weight"
)


def _plain_name(family: str) -> str:
    """One name for a model_type and for the official converter's loader of it."""
    return re.sub(r"(mt)?loader$|_unified|_text$|_", "", family.lower())


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        if self.manifest.get("format", FORMAT) > FORMAT:
            raise ModelLoadError(f"{path} was written by a later ct2stream. Upgrade to open it.")
        self._contents = read_contents(path / WEIGHTS)
        self._stamp = self._read_stamp()
        if self._contents.spec not in ("TransformerDecoderSpec", "TransformerSpec"):
            raise ModelLoadError(
                f"{path} holds a {self._contents.spec} model, which does not generate text from "
                "text. Use a language model or a translation model."
            )
        self.encoder_decoder = self._contents.spec == "TransformerSpec"
        self._config = read_json(path / "config.json")
        self.has_start_token = self._config.get("decoder_start_token", "") is not None
        self.tokens = self._read_tokens("target")
        rows = self._contents.shapes.get("decoder/embeddings/weight", (0,))[0]
        if len(self.tokens) != rows:
            reason = f"its vocabulary has {len(self.tokens)} tokens and its weights have {rows}"
            raise damaged(path, reason)
        if self.encoder_decoder and self._read_tokens("source") != self.tokens:
            raise ModelLoadError(
                f"{path} has separate source and target vocabularies, which ct2stream does not "
                "support. Use a model with a shared vocabulary."
            )
        named = self.manifest.get("family") or self._config.get("loader") or ""
        self._family = _plain_name(str(named))
        # A conversion that records its limit was held against its original at the time.
        self._reviewed = "context_limit" in self.manifest
        self.stated_context: int | None = self.manifest.get("context_length") or stated_context(
            self._config
        )
        self.faults = find_faults(self._contents, {})
        if limit := self.manifest.get("context_limit"):
            self.faults.append(Fault("a window or a RoPE that the engine cannot follow", limit))

    def review(self, tokenizer: Any, fetch: bool = False) -> None:
        """Look for more faults, against the original if the manifest or tokenizer leads to it."""
        if self._reviewed:
            return
        places = (
            lambda: self.path,  # some people merge the two configurations
            lambda: home_of(self.manifest.get("source"), self.manifest.get("revision")),
            lambda: home_of(tokenizer, fetch=fetch and isinstance(tokenizer, str)),
        )
        original = next(filter(self._came_from, (config_at(place()) for place in places)), {})
        self.faults = find_faults(self._contents, original)
        self.stated_context = self.stated_context or stated_context(original)
        if not original:
            self._review_alone()

    def _came_from(self, config: Config) -> bool:
        """Many models share a tokenizer, so it may well be another's."""
        text = text_config(config)
        width = self._contents.shapes["decoder/embeddings/weight"][1]
        layers = self._contents.layers("decoder")
        return (
            bool(config)
            and self._family in ("", _plain_name(config["model_type"]))
            and text.get("hidden_size", width) == width
            and text.get("num_hidden_layers", layers) == layers
        )

    def _review_alone(self) -> None:
        def setting(name: str) -> Any:
            return self._contents.settings.get(f"decoder/layer_0/self_attention/{name}")

        stated = self.stated_context
        if self.manifest.get("converter") == "direct":
            # It used to end the context at these, and to keep no other note of them.
            if stated and self._family == "mistral":
                self.faults.append(Fault("perhaps a sliding window", stated))
            if stated and stated == setting("original_max_position_embeddings"):
                self.faults.append(Fault("perhaps LongRoPE", stated))
            return
        if setting("max_position_embeddings") == 4096 and not setting("sliding_window"):
            self.faults.append(Fault("the sliding window of Phi-3's 4k models", 2047))
        if self._family in _LOSSY:
            logger.warning(
                "%s may lack a sliding window or a RoPE setting of its original, which is not at "
                "hand to compare. Name it with tokenizer=, or convert the model again.",
                self.path,
            )

    @property
    def context_limit(self) -> int | None:
        """How far these weights, as they are, equal transformers. None is without end."""
        return exact_context(self.faults)

    @property
    def windows(self) -> list[int]:
        settings = self._contents.settings
        return [value for name, value in settings.items() if name.endswith("/sliding_window")]

    @property
    def mended_limit(self) -> int | None:
        return exact_context(fault for fault in self.faults if not fault.cure)

    def curable(self, wanted: int | None) -> list[Fault]:
        """The faults that have a cure, and would show in the context that is to be used."""
        ends = filter(None, [wanted or self.stated_context, self.mended_limit])
        context = min(ends, default=math.inf)
        return [fault for fault in self.faults if fault.cure and fault.sound < context]

    def check_context(self, wanted: int | None, mended: bool = False) -> None:
        check_faults([f for f in self.faults if not (mended and f.cure)], str(self.path), wanted)

    def _read_tokens(self, side: str) -> list[str]:
        path = vocabulary_file(self.path, side)
        if path is None:
            raise damaged(self.path, "it has no vocabulary file")
        if path.suffix == ".json":
            return list(read_json(path, list))
        try:
            lines = path.read_bytes().decode().removesuffix("\n").split("\n")
        except ValueError as error:
            raise damaged(path, error) from error
        windows = all(line.endswith("\r") for line in lines)
        return [line[:-1] for line in lines] if windows else lines

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            status = (self.path / WEIGHTS).stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def is_unchanged(self) -> bool:
        """Whether the engine would load the same weights from here again."""
        return self._read_stamp() == self._stamp

    def compute_type(self, quantization: str | None) -> str:
        """What makes the engine run these weights as `quantization`."""
        stored = quantization in (None, self.manifest.get("quantization"))
        return "default" if stored else str(quantization)

    def check_tokenizer(self, vocabulary: Vocabulary) -> None:
        # Either may have a few more tokens at its end, for padding.
        for i, token in enumerate(self.tokens[: vocabulary.size]):
            if (other := vocabulary.token(i)) and other != token:
                raise ModelLoadError(
                    f"The tokenizer does not match the vocabulary of {self.path}: id {i} is "
                    f"{other!r} in one and {token!r} in the other. Use the tokenizer of the "
                    "model that was converted."
                )

    def facts(self, tokenizer: Any, compute_type: str, context_length: int | None) -> Facts:
        vocabulary = Vocabulary(tokenizer)
        self.check_tokenizer(vocabulary)
        path = self.path / "generation_config.json"
        generation = read_json(path)
        try:
            sampling = sampling_defaults(generation)
        except (TypeError, ValueError) as error:
            raise ModelLoadError(f"{path} has a bad setting: {error}. Correct it.") from error
        named = generation.get("eos_token_id")
        ends = [*(named if isinstance(named, list) else [named]), vocabulary.end_id]
        if self._config.get("eos_token") in self.tokens:
            ends.append(self.tokens.index(self._config["eos_token"]))
        start = None if self.has_start_token else generation.get("decoder_start_token_id")
        forced = [start, generation.get("forced_bos_token_id")] if self.encoder_decoder else []
        shapes = self._contents.shapes
        width = sum(s[1] for name, s in shapes.items() if _ATTENTION_OUTPUT.fullmatch(name))
        return Facts(
            self.tokens,
            self._context_length(tokenizer, context_length),
            frozenset(i for i in ends if isinstance(i, int) and 0 <= i < len(self.tokens)),
            self.encoder_decoder,
            # Keys and values for every head, in buffers that the engine lets grow to double.
            bytes_per_token=4 * max(width, 1) * (2 if compute_type.endswith("float16") else 4),
            heads=self._contents.settings.get("decoder/num_heads", 8),
            forced_start=[i for i in forced if isinstance(i, int)],
            sampling=sampling,
        )

    def _context_length(self, tokenizer: Any, wanted: int | None) -> int:
        table = self._contents.shapes.get("decoder/position_encodings/encodings", (0,))[0]
        if table and wanted and wanted > table:
            raise ValueError(f"context_length can be at most {table} for this model")
        self.check_context(wanted)
        length = wanted or self.stated_context or table or declared_context(tokenizer)
        guess = _GEMMA_CONTEXTS.get(self._family, _UNKNOWN_CONTEXT)
        context = min(filter(None, [length or guess, table, self.context_limit]))
        if not length and self.manifest.get("converter") not in ("direct", "official"):
            logger.warning(
                "%s does not say how long its context is, so it is taken as %d tokens. Set it "
                "with context_length= (--context-length on the command line).",
                *(self.path, context),
            )
        return int(context)
