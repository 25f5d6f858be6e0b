"""Carrying out a plan. Layers are read, rounded and written one at a time, to save memory."""

import importlib.metadata
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ct2stream.convert.direct.checkpoint import Array, Checkpoint
from ct2stream.convert.direct.declaration import Layer, Plan, Stack, Weight, weight
from ct2stream.convert.direct.forward import Tensors
from ct2stream.convert.direct.model_file import ModelFile
from ct2stream.convert.direct.quantizer import Quantizer
from ct2stream.convert.direct.rope import Rope
from ct2stream.convert.direct.rounding import Rounded, round_rows
from ct2stream.convert.files import ENCODER_SPEC, WEIGHTS, write_json
from ct2stream.convert.samples import Samples, tokenize_samples
from ct2stream.convert.variables import ACTIVATIONS
from ct2stream.text.vocabulary import Vocabulary

_TABLES = ("embeddings", "output")
# The roles of a layer's tensors, and CTranslate2's names for them. Each may have a ROLE_bias too.
# Without a gate, the activation follows "up". There is one more role, T5's "relative_positions".
_LINEARS = {
    ("q", "k", "v"): "self_attention/linear_0",
    ("o",): "self_attention/linear_1",
    ("cross_q",): "attention/linear_0",
    ("cross_k", "cross_v"): "attention/linear_1",
    ("cross_o",): "attention/linear_2",
    ("up",): "ffn/linear_0",
    ("down",): "ffn/linear_1",
}
_GATED = _LINEARS | {("gate",): "ffn/linear_0", ("up",): "ffn/linear_0_noact"}
_NORMS = {
    "attention_norm": "self_attention/layer_norm",
    "q_norm": "self_attention/q_norm",
    "k_norm": "self_attention/k_norm",
    "cross_norm": "attention/layer_norm",
    "mlp_norm": "ffn/layer_norm",
}
_SANDWICHED = _NORMS | {
    "attention_norm": "input_layer_norm",
    "after_attention_norm": "post_attention_layer_norm",
    "mlp_norm": "pre_feedforward_layer_norm",
    "after_mlp_norm": "post_feedforward_layer_norm",
}


def _attention_variables(stack: Stack, layer: Layer) -> dict[str, Any]:
    rope = layer.rope
    placed = rope or stack.max_distance or "positions" in stack.tensors
    if layer is stack.layers[0] and not placed:
        # Without positions, CTranslate2 adds sinusoids. RoPE that never rotates prevents that.
        rope = Rope.linear(stack.head_size, 10_000, math.inf)
    found = rope.variables() if rope else {}
    found["queries_scale"] = np.float32(layer.attention_scale * (rope.gain**2 if rope else 1))
    found["head_dim"] = np.int32(stack.head_size)
    if stack.kv_heads != stack.heads:
        found["num_heads_kv"] = np.int32(stack.kv_heads)
    if layer.window:  # without absolute_window, CTranslate2's window is right only while decoding
        found |= {"sliding_window": np.int32(layer.window), "absolute_window": np.int8(True)}
    if layer.softcap:
        found["attn_logit_softcapping"] = np.float32(layer.softcap)
    if stack.max_distance:
        found["relative_attention_max_distance"] = np.int32(stack.max_distance)
    return found


class _Writer:
    """`samples` is given only for int8 and int4."""

    def __init__(
        self,
        file: ModelFile,
        plan: Plan,
        checkpoint: Checkpoint,
        samples: Samples | None,
        advance: Callable[[], Any],
    ) -> None:
        self._file, self._plan, self._checkpoint = file, plan, checkpoint
        self._samples, self._advance = samples, advance
        self._outputs: dict[str, Weight] = {}
        self._embeddings: dict[str, Weight] = {}
        self._quantizer: Quantizer | None = None
        self.loss: float | None = None  # of the last stack's output

    def stack(self, stack: Stack) -> None:
        """Write a stack, except for its `tables`. An encoder must be written before its decoder."""
        file, scope = self._file, "decoder" if stack.is_decoder else "encoder"
        # CTranslate2 skips learned positions if there are relative ones too, as in MPNet. So they
        # are stored as token types, and each call passes its tokens' positions as their types.
        added = "positions" if stack.max_distance else "token_types"
        file.exact(f"{scope}/num_heads", np.int16(stack.heads))
        file.exact(f"{scope}/pre_norm", np.int8(stack.pre_norm))
        file.exact(f"{scope}/activation", np.int8(ACTIVATIONS[stack.activation]))
        file.exact(f"{scope}/scale_embeddings", np.float32(stack.embedding_scale))
        if stack.softcap:
            file.exact(f"{scope}/final_logit_softcapping", np.float32(stack.softcap))
        if scope == "encoder":
            file.exact("encoder/embeddings_merge", np.int8(added in stack.tensors))  # 1 adds them

        small = self._read({r: w for r, w in stack.tensors.items() if r not in _TABLES})
        if self._samples:
            self._quantizer = Quantizer(
                self._plan, stack, self._checkpoint, small, self._samples, self._quantizer
            )
        for index, layer in enumerate(stack.layers):
            self._layer(f"{scope}/layer_{index}", stack, layer)
        output = stack.tensors.get("output")
        if self._quantizer:
            self.loss = self._quantizer.finish()
            output = output and output.times(self._quantizer.output_scales)
        if output:
            self._outputs[f"{scope}/projection"] = output
        name = "encoder/embeddings_0" if scope == "encoder" else "decoder/embeddings"
        self._embeddings[name] = stack.tensors["embeddings"]
        if "pad_position" in small:
            table = np.concatenate([small["positions"], small["pad_position"]])
            self._embeddings["encoder/embeddings_1"] = weight("", *table.shape, default=table)
        elif added in small:
            self._embeddings["encoder/embeddings_1"] = stack.tensors[added]
        if "output_bias" in small:
            file.floats(f"{scope}/projection/bias", small["output_bias"].ravel())
        if "positions" in small and added != "positions":
            file.floats(f"{scope}/position_encodings/encodings", small["positions"])
        self._norm(f"{scope}/layer_norm", small, "norm")
        self._norm(f"{scope}/layernorm_embedding", small, "embeddings_norm")

    def _read(self, weights: dict[str, Weight]) -> Tensors:
        return {role: tensor.read(self._checkpoint) for role, tensor in weights.items()}

    def tables(self) -> None:
        """Write the output matrix and embeddings. Tied ones are stored once, as the output."""
        stored: list[str] = []
        tables, checkpoint = self._outputs | self._embeddings, self._checkpoint

        def equal(a: Weight, b: Weight) -> bool:
            return all(map(np.array_equal, a.blocks(checkpoint), b.blocks(checkpoint)))

        for scope, table in tables.items():
            if same := next((other for other in stored if equal(table, tables[other])), None):
                self._file.share(scope, same)
            else:
                blocks: Iterable[Any] = table.blocks(checkpoint)
                if self._file.int8:
                    blocks = (round_rows(block, scope in self._outputs) for block in blocks)
                self._file.matrix(scope, table.count, blocks)
                stored.append(scope)

    def _norm(self, scope: str, tensors: Tensors, role: str) -> None:
        for name, key in (("gamma", role), ("beta", f"{role}_bias")):
            if key in tensors:
                self._file.floats(f"{scope}/{name}", tensors[key])

    def _layer(self, scope: str, stack: Stack, layer: Layer) -> None:
        file, tensors = self._file, self._read(layer.tensors)
        matrices: Mapping[str, Array | Rounded] = tensors
        if self._quantizer:
            matrices = self._quantizer.round_layer(layer, tensors)
        for roles, name in (_GATED if "gate" in tensors else _LINEARS).items():
            if roles[0] in tensors:
                rows = sum(len(tensors[role]) for role in roles)
                file.matrix(f"{scope}/{name}", rows, [matrices[role] for role in roles])
            if f"{roles[0]}_bias" in tensors:
                biases = [tensors[f"{role}_bias"] for role in roles]
                file.floats(f"{scope}/{name}/bias", np.concatenate(biases))
        for role, name in (_SANDWICHED if "after_mlp_norm" in tensors else _NORMS).items():
            self._norm(f"{scope}/{name}", tensors, role)
        if "relative_positions" in tensors:
            name = f"{scope}/self_attention/relative_attention_bias"
            file.floats(name, tensors["relative_positions"])
        variables = _attention_variables(stack, layer)
        for name, value in variables.items():
            file.exact(f"{scope}/self_attention/{name}", value)
        for name in ("queries_scale", "head_dim") if "cross_q" in tensors else ():
            file.exact(f"{scope}/attention/{name}", variables[name])
        self._advance()


def _write_vocabulary(plan: Plan, tokenizer: Any, output: Path) -> None:
    """Write the vocabulary, and CTranslate2's config.json, which names some of its tokens."""
    vocabulary = Vocabulary(tokenizer)
    size = plan.stack.tensors["embeddings"].shape[0]
    tokens = [
        (i < vocabulary.size and vocabulary.token(i)) or f"<no_token_{i}>" for i in range(size)
    ]
    name = "shared_vocabulary.json" if plan.encoder else "vocabulary.json"
    (output / name).write_text(json.dumps(tokens, indent=0), encoding="utf-8")
    config: dict[str, Any] = {
        name: getattr(tokenizer, name) or tokenizer.eos_token or tokens[0]
        for name in ("bos_token", "eos_token", "unk_token")
    }
    config["layer_norm_epsilon"] = plan.epsilon
    config["multi_query_attention"] = plan.stack.kv_heads != plan.stack.heads
    # Without a version, transformers mistakes any large tokenizer here for a faulty Mistral one.
    config["transformers_version"] = importlib.metadata.version("transformers")
    if plan.start_id is not None:
        config["decoder_start_token"] = tokens[plan.start_id]
        config["add_source_bos"] = config["add_source_eos"] = False
    write_json(output / "config.json", config)


def write(
    plan: Plan,
    checkpoint: Checkpoint,
    tokenizer: Any,
    output: Path,
    quantization: str,
    progress: bool,
) -> float | None:
    """Write CTranslate2's files. For int8 and int4, return the measured loss."""
    encoder, stack = plan.encoder, plan.stack
    layers = len(stack.layers) + (len(encoder.layers) if encoder else 0)
    with (
        (output / WEIGHTS).open("wb") as opened,
        tqdm(total=layers, unit="layer", disable=None if progress else True) as bar,
    ):
        spec = "TransformerSpec" if encoder else "TransformerDecoderSpec"
        int4 = quantization == "int4"
        stored = "int8" if int4 else quantization
        file = ModelFile(opened, spec if stack.is_decoder else ENCODER_SPEC, stored)
        size = stack.tensors["embeddings"].shape[0]
        samples, queries = None, plan.pooled and stack.is_decoder
        if file.int8:
            samples = tokenize_samples(tokenizer, size, plan.context_limit, int4, queries)
        writer = _Writer(file, plan, checkpoint, samples, bar.update)
        if encoder:
            writer.stack(encoder)
        writer.stack(stack)
        writer.tables()
        file.finish()
    _write_vocabulary(plan, tokenizer, output)
    return writer.loss
