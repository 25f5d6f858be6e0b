"""A converted generator on disk, whether ct2stream or CTranslate2's converter wrote it."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from ct2stream.config import ModelConfig, ModelKind
from ct2stream.convert.files import (
    ENCODER,
    ENCODER_SPEC,
    WEIGHTS,
    damaged,
    read_json,
    read_supported_manifest,
    reading,
    vocabulary_file,
)
from ct2stream.convert.review import Review
from ct2stream.convert.weights import read_contents
from ct2stream.errors import ModelLoadError, wrong_kind
from ct2stream.generation_config import read_defaults
from ct2stream.text.vocabulary import Vocabulary

_ATTENTION_OUTPUT = re.compile(
    r"(decoder/layer_\d+)/(self_attention/linear_1|attention/linear_2)/weight"
)
_STATE_SHAPE = ("num_value_heads", "key_head_dim", "value_head_dim")
_KINDS: dict[str, ModelKind] = {
    "TransformerDecoderSpec": "decoder",
    "TransformerSpec": "encoder-decoder",
}


class ModelFolder:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.manifest = read_supported_manifest(path)
        self.contents = read_contents(path / WEIGHTS)
        if self.contents.spec == ENCODER_SPEC or (path / ENCODER).is_file():
            raise wrong_kind(name or path, "encoder")
        if self.contents.spec not in _KINDS:
            raise ModelLoadError(
                f"{path} holds a {self.contents.spec} model, which does not generate text from "
                "text. Use a language model or a translation model."
            )
        self.kind = _KINDS[self.contents.spec]
        self._config = read_json(path / "config.json")
        self.has_start_token = self._config.get("decoder_start_token", "") is not None
        self.tokens = self._read_tokens("target")
        rows = self.contents.shapes.get("decoder/embeddings/weight", (0,))[0]
        if len(self.tokens) != rows:
            reason = f"its vocabulary has {len(self.tokens)} tokens and its weights have {rows}"
            raise damaged(path, reason)
        if self.kind != "decoder" and self._read_tokens("source") != self.tokens:
            raise ModelLoadError(
                f"{path} has separate source and target vocabularies, which ct2stream does not "
                "support. Use a model with a shared vocabulary."
            )
        self.review = Review(path, self.manifest, self._config, self.contents)

    @property
    def step_bytes(self) -> float:
        """Roughly the bytes that a step reads: all but the embeddings that are only looked up."""
        spans = self.contents.spans
        tied = "decoder/projection/weight" not in spans
        stored = sum(len(span) for name, span in spans.items() if tied or "embed" not in name)
        return stored * (0.6 if self.manifest.get("quantization") == "int4" else 1)

    def _read_tokens(self, side: str) -> list[str]:
        path = vocabulary_file(self.path, side)
        if path is None:
            raise damaged(self.path, "it has no vocabulary file")
        if path.suffix == ".json":
            return list(read_json(path, list))
        with reading(path):
            lines = path.read_bytes().decode().removesuffix("\n").split("\n")
        is_crlf = all(line.endswith("\r") for line in lines)
        return [line[:-1] for line in lines] if is_crlf else lines

    def _cache_width(self, repeated: bool) -> int:
        """Sum the width of a token's keys over all layers. CTranslate2 repeats grouped heads."""
        shapes, width = self.contents.shapes, 0
        for found in filter(None, map(_ATTENTION_OUTPUT.fullmatch, shapes)):
            queries = shapes[found[0]][1]
            if repeated:
                width += queries
            elif found[2].startswith("self"):  # One matrix makes the queries, keys and values.
                scope = f"{found[1]}/self_attention"
                gates = queries if self.contents.settings.get(f"{scope}/output_gate") else 0
                width += (shapes[f"{scope}/linear_0/weight"][0] - queries - gates) // 2
            else:
                width += shapes[f"{found[1]}/attention/linear_1/weight"][0] // 2
        return max(width, 1)

    def _state_bytes(self) -> int:
        """Sum linear attention's state over all layers. It does not depend on the text's length."""
        values = 0
        for name, shape in self.contents.shapes.items():
            if name.endswith("/linear_attention/conv_kernel"):
                scope = name.removesuffix("/conv_kernel")
                sizes = (self.contents.settings[f"{scope}/{size}"] for size in _STATE_SHAPE)
                values += math.prod(sizes) + math.prod(shape)
        return 4 * values

    def check_tokenizer(self, vocabulary: Vocabulary) -> None:
        # Either vocabulary may have a few extra tokens at its end, as padding.
        for i, token in enumerate(self.tokens[: vocabulary.size]):
            if (other := vocabulary.token(i)) and other != token:
                raise ModelLoadError(
                    f"The tokenizer does not match the vocabulary of {self.path}: id {i} is "
                    f"{other!r} in one and {token!r} in the other. Use the tokenizer of the "
                    "model that was converted."
                )

    def model_config(
        self, tokenizer: Any, compute_type: str, context_length: int | None, accelerated: bool
    ) -> ModelConfig:
        vocabulary = Vocabulary(tokenizer)
        self.check_tokenizer(vocabulary)
        path = self.path / "generation_config.json"
        generation = read_json(path)
        try:
            defaults = read_defaults(generation, len(self.tokens))
        except (TypeError, ValueError) as error:
            raise ModelLoadError(f"{path} has a bad setting: {error}. Correct it.") from error
        if defaults.unsupported:
            logging.getLogger("ct2stream").warning(
                "%s sets %s, which ct2stream cannot apply. Replies may differ from transformers'.",
                path,
                ", ".join(defaults.unsupported),
            )
        named = generation.get("eos_token_id")
        ends = [*(named if isinstance(named, list) else [named]), vocabulary.end_id]
        if self._config.get("eos_token") in self.tokens:
            ends.append(self.tokens.index(self._config["eos_token"]))
        start = None if self.has_start_token else generation.get("decoder_start_token_id")
        forced = [start, generation.get("forced_bos_token_id")] if self.kind != "decoder" else []
        width = self._cache_width(repeated=not accelerated)
        token_bytes = 2 * width * (2 if compute_type.endswith("float16") else 4)
        return ModelConfig(
            self.tokens,
            self.review.context_length(tokenizer, context_length),
            frozenset(i for i in ends if isinstance(i, int) and 0 <= i < len(self.tokens)),
            self.kind,
            bytes_per_token=token_bytes,
            state_tokens=math.ceil(self._state_bytes() / token_bytes),
            heads=self.contents.settings.get("decoder/num_heads", 8),
            forced_start=[i for i in forced if isinstance(i, int)],
            has_start_token=self.has_start_token,
            defaults=defaults,
            caches_prefixes=self.kind == "decoder",
            cache_copies=2,
        )
