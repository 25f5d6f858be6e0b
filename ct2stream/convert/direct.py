"""Llama-like checkpoints straight from safetensors to `ctranslate2.specs`, without torch.

Each layer is read, smoothed and quantized before the next, so little more than the result is ever
in memory.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2 import specs
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer
from tqdm import tqdm

from ct2stream.convert.llama_config import EMBEDDINGS, OUTPUT, LlamaConfig
from ct2stream.convert.smoothing import CALIBRATION_TEXT, Layer, Smoother, sizes
from ct2stream.convert.tensors import Array, Tensors
from ct2stream.errors import ModelLoadError
from ct2stream.host import usable_cores
from ct2stream.text.vocabulary import Vocabulary

_ROWS_AT_ONCE = 2048
_CALIBRATION_TOKENS = 256


def _row_peaks(matrix: Array) -> Array:
    largest: Array = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    return largest


class _Writer:
    """Puts tensors into a spec in their final type."""

    def __init__(self, quantization: str) -> None:
        self.int8 = quantization.startswith("int8")
        self._float = "float32" if quantization == "int8" else quantization.removeprefix("int8_")
        if self._float == "bfloat16":
            import ml_dtypes  # noqa: F401  (teaches NumPy the type)

    def vector(self, values: Array) -> Any:
        cast = values.astype(self._float, copy=False)
        if not np.isfinite(cast).all():
            raise ModelLoadError(
                f"Some weights are not finite in {self._float}. If the checkpoint is sound, "
                "convert it to float32, bfloat16 or int8."
            )
        return cast

    def matrix(self, spec: Any, rows: int, blocks: Iterable[Array], table: bool = False) -> None:
        """Store blocks of rows, which it may overwrite. A table is looked up, not multiplied."""
        start, scales = 0, []
        for block in blocks:
            if not start:
                spec.weight = np.empty((rows, block.shape[1]), "int8" if self.int8 else self._float)
            if self.int8:
                largest = _row_peaks(block)
                if not table:
                    # An x86 without VNNI multiplies two neighbours by up to 255 and adds them in
                    # 16 bits, which clips unless their sum, too, is within 8 bits.
                    largest = np.maximum(largest, _row_peaks(block[:, :-1:2] + block[:, 1::2]))
                self.vector(largest)
                scales.append(127 / np.where(largest > 1e-30, largest, 127))
                block *= scales[-1][:, None]
                spec.weight[start : start + len(block)] = np.rint(block, out=block)
            else:
                spec.weight[start : start + len(block)] = self.vector(block)
            start += len(block)
        if self.int8:
            spec.weight_scale = np.concatenate(scales)

    def linear(self, spec: Any, layer: Layer, *names: str) -> None:
        self.matrix(spec, sum(len(layer[name]) for name in names), [layer[n] for n in names])
        if f"{names[0]}_bias" in layer:
            spec.bias = self.vector(np.concatenate([layer[f"{name}_bias"] for name in names]))

    def layer(self, spec: Any, layer: Layer) -> None:
        attention, mlp = spec.self_attention, spec.ffn
        attention.layer_norm.gamma = self.vector(layer["attention_norm"])
        self.linear(attention.linear[0], layer, "q", "k", "v")
        self.linear(attention.linear[1], layer, "o")
        for name in layer.keys() & {"q_norm", "k_norm"}:
            getattr(attention, name).gamma = self.vector(layer[name])
        mlp.layer_norm.gamma = self.vector(layer["mlp_norm"])
        self.linear(mlp.linear_0, layer, "gate")
        self.linear(mlp.linear_0_noact, layer, "up")
        self.linear(mlp.linear_1, layer, "down")


def _empty_spec(config: LlamaConfig) -> Any:
    rope, kinds = config.rope, specs.RotaryScalingType
    named = {"linear": kinds.Linear, "llama3": kinds.Llama3}
    spec = specs.TransformerDecoderModelSpec.from_config(
        config.layers,
        config.heads,
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=rope.theta,
        rotary_scaling_type=kinds.Su if rope.divisors else named.get(rope.kind),
        rotary_scaling_factor=rope.settings.get("factor", 1),
        original_max_position_embeddings=rope.settings.get("original_max_position_embeddings", 0),
        num_heads_kv=None if config.kv_heads == config.heads else config.kv_heads,
        head_dim=config.head_size,
        qk_norm=config.qk_norm,
    )
    spec.decoder.scale_embeddings = config.embedding_scale != 1 and float(config.embedding_scale)
    spec.config.layer_norm_epsilon = config.epsilon
    for attention in (layer.self_attention for layer in spec.decoder.layer):
        if rope.kind == "llama3":
            attention.rotary_low_freq_factor = float(rope.settings["low_freq_factor"])
            attention.rotary_high_freq_factor = float(rope.settings["high_freq_factor"])
        elif rope.divisors:
            attention.rotary_scaling_short_factor = np.array(rope.divisors, np.float32)
            attention.rotary_scaling_long_factor = attention.rotary_scaling_short_factor
        attention.queries_scale = float(rope.gain * config.attention_scale)
    return spec


def _set_vocabulary(spec: Any, tokenizer: Any, size: int) -> None:
    vocabulary = Vocabulary(tokenizer)
    tokens = [
        (i < vocabulary.size and vocabulary.token(i)) or f"<no_token_{i}>" for i in range(size)
    ]
    spec.register_vocabulary(tokens)
    for name in ("bos_token", "eos_token", "unk_token"):
        setattr(spec.config, name, getattr(tokenizer, name) or tokenizer.eos_token or tokens[0])


def _calibration_ids(folder: Path, tokenizer: "Future[Any]") -> list[int]:
    try:
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(CALIBRATION_TEXT).ids
    except Exception:  # it has none, or a damaged one, which the full load will explain
        ids = tokenizer.result().encode(CALIBRATION_TEXT)
    return list(ids[:_CALIBRATION_TOKENS])


def convert_directly(
    config: LlamaConfig,
    tensors: Tensors,
    tokenizer: "Future[Any]",
    output: Path,
    quantization: str,
    progress: bool,
) -> None:
    """Write the engine's files. The tokenizer is slow to load, so it is asked for last."""

    def blocks(name: str) -> Iterator[Array]:
        for start in range(0, config.vocabulary, _ROWS_AT_ONCE):
            yield tensors.read(name, slice(start, start + _ROWS_AT_ONCE))

    spec, writer = _empty_spec(config), _Writer(quantization)
    decoder = spec.decoder
    writer.matrix(decoder.embeddings, config.vocabulary, blocks(EMBEDDINGS), table=True)
    smoother = None
    if writer.int8:
        ids = [i for i in _calibration_ids(tensors.folder, tokenizer) if i < config.vocabulary]
        embedded = decoder.embeddings.weight[ids] / decoder.embeddings.weight_scale[ids, None]
        smoother = Smoother(config, embedded * config.embedding_scale) if len(ids) > 1 else None

    def read(index: int) -> Layer:
        names = config.layer_tensors(index)
        layer = {short: tensors.read(name) for short, (name, _) in names.items()}
        if config.fused_mlp:
            layer["gate"], layer["up"] = np.split(layer["gate"], 2)
        for name in layer.keys() & {"o", "o_bias", "down", "down_bias"}:
            layer[name] *= config.residual_scale
        return layer

    # While a layer is smoothed, another thread stores the one before and reads the one after.
    with ThreadPoolExecutor(1) as pool, threadpool_limits(max(1, usable_cores() - 1), "blas"):
        reading, stored = pool.submit(read, 0), []
        for index in tqdm(range(config.layers), unit="layer", disable=None if progress else True):
            layer = reading.result()
            if index + 1 < config.layers:
                reading = pool.submit(read, index + 1)
            if smoother:
                smoother.smooth(layer)
            stored.append(pool.submit(writer.layer, decoder.layer[index], layer))
        for storing in stored:
            storing.result()

    norm = tensors.read("model.norm.weight") * config.logits_scale
    # A checkpoint that holds an output matrix is read as transformers reads it, tied or not.
    head = OUTPUT if OUTPUT in tensors.shapes else EMBEDDINGS
    shares_embeddings = head == EMBEDDINGS and smoother is None
    if smoother:
        scales = smoother.output_scales(norm, sizes(np.stack([sizes(b) for b in blocks(head)])))
        norm /= scales
        writer.matrix(decoder.projection, config.vocabulary, (b * scales for b in blocks(head)))
    elif shares_embeddings:
        decoder.projection.weight = decoder.embeddings.weight
    else:
        writer.matrix(decoder.projection, config.vocabulary, blocks(head))
    decoder.layer_norm.gamma = writer.vector(norm)
    _set_vocabulary(spec, tokenizer.result(), config.vocabulary)
    spec.validate()
    if shares_embeddings:
        decoder.projection.weight = "decoder/embeddings/weight"  # the format's way to say so
    spec.save(str(output))
