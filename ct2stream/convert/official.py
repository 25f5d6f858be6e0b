"""Converting with CTranslate2's own converter, and checking what it wrote.

That converter ignores settings that it does not know, and then writes a model that loads but talks
nonsense. The known faults are patched. To catch the rest, transformers and the converted model both
score a text. Rounding would hide a fault, so that comparison is always made in float32. If another
type is wanted, it is made on a shallow copy with only the first layers and tokens, which needs
little memory. The loss from int8 is then measured on the whole model.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from torch.nn.utils import parametrize

from ct2stream.convert.faults import (
    RawConfig,
    check_faults,
    exact_context,
    find_faults,
    likely_faults,
    patches,
    text_config,
)
from ct2stream.convert.files import WEIGHTS, read_json, write_json
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Source
from ct2stream.convert.loaders import complete_config
from ct2stream.convert.lora import Lora
from ct2stream.convert.loss import Array, perplexity_rise
from ct2stream.convert.merging import merge_into_model
from ct2stream.convert.original import stated_context
from ct2stream.convert.samples import tokenize_samples
from ct2stream.convert.tokenizer import declared_context
from ct2stream.convert.weights import copy_with, read_contents
from ct2stream.errors import ModelLoadError

# These limit the error in a log-prob. Rounding stays well under them, and a fault goes far over.
_LARGEST_EXACT_ERROR = 0.005
_MEAN_ROUNDED_ERROR = 1.5
# In float32, a large model's whole embedding table would exceed CTranslate2's 4 GiB per tensor.
_SHALLOW_TOKENS = 32768
_DEPTHS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")


def _keep_first_layers(config: Any) -> None:
    """Keep the fewest layers that still include one of each kind."""
    kinds = getattr(config, "layer_types", None) or []
    depth = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    for name in _DEPTHS:
        if getattr(config, name, 0) > depth:
            setattr(config, name, depth)
    if kinds:
        config.layer_types = kinds[:depth]
    for name in ("encoder", "decoder", "text_config"):
        if (part := getattr(config, name, None)) is not None:
            _keep_first_layers(part)


def _keep_first_tokens(spec: Any) -> None:
    embeddings, projection = spec.decoder.embeddings, spec.decoder.projection
    embeddings.weight = embeddings.weight[:_SHALLOW_TOKENS]
    projection.weight = projection.weight[:_SHALLOW_TOKENS]
    if projection.has_bias():
        projection.bias = projection.bias[:_SHALLOW_TOKENS]
    spec.register_vocabulary(spec._vocabulary[:_SHALLOW_TOKENS])


class _Widened(torch.nn.Module):  # type: ignore[misc]
    def forward(self, weight: Any) -> Any:
        return weight.float()


@contextmanager
def _computing_in_float32(model: Any) -> Iterator[None]:
    """Half precision can overflow. To save memory, each weight is widened only while in use."""
    places = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype in (torch.float16, torch.bfloat16)
    ]
    for module, name in places:
        parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    with torch.no_grad():
        yield
    for module, name in places:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)


class _Converter(TransformersConverter):  # type: ignore[misc]
    """The official converter, which also scores a text before it takes the model apart."""

    def __init__(
        self,
        source: Source,
        folder: Path,
        tokenizer: Any,
        lora: Lora | None,
        stored: str,
        shallow: bool = False,
    ) -> None:
        super().__init__(str(folder), trust_remote_code=source.trust_remote_code)
        self._name, self._tokenizer, self._lora = source.name, tokenizer, lora
        self._stored, self._shallow = stored, shallow
        self._rows: list[list[int]] = []
        self._expected: Array = np.zeros(0, np.float32)  # transformers' logits, by row and token.
        self.loss: float | None = None
        self.config: RawConfig = {}

    def _load(self) -> Any:
        spec = super()._load()
        if self._shallow and not self.config["is_encoder_decoder"]:
            _keep_first_tokens(spec)
        return spec

    def load_tokenizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._tokenizer

    def load_model(self, model_class: Any, path: str, **kwargs: Any) -> Any:
        if self._stored == "float32":
            kwargs["dtype"] = torch.float32
        if self._shallow:
            _keep_first_layers(kwargs["config"])
        kwargs["attn_implementation"] = "eager"  # The default leaves out soft-capping.
        model, report = model_class.from_pretrained(path, output_loading_info=True, **kwargs)
        if missing := sorted(report["missing_keys"]):
            raise ModelLoadError(
                f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}, and they "
                "would be random. Use a checkpoint of the whole text-generating model."
            )
        if self._lora:
            merge_into_model(self._lora, model, whole=not self._shallow)
        self.config = model.config.to_dict()
        limit = exact_context(f for f in likely_faults(self.config) if f.limit and not f.patch)
        size = model.get_input_embeddings().num_embeddings
        if self._shallow:
            size = min(size, _SHALLOW_TOKENS)
        ids = torch.tensor(tokenize_samples(self._tokenizer, size, limit).held_out)
        ids = ids[:, : stated_context(self.config)].contiguous()
        labels = {"labels": ids} if model.config.is_encoder_decoder else {}
        with _computing_in_float32(model):
            self._expected = model(input_ids=ids, **labels).logits.float().numpy()
        self._rows = ids.tolist()
        complete_config(model.config)
        return model

    def write(self, output: Path) -> int | None:
        """Convert, patch and check. Returns the longest exact context, or None for any length."""
        self.convert(str(output), quantization=self._stored, force=True)
        gc.collect()
        _complete_engine_config(output, self.config)
        faults = find_faults(read_contents(output / WEIGHTS), self.config)
        lasting = [fault for fault in faults if not fault.patch]
        check_faults(lasting, self._name, None)
        if patch := patches(faults):
            copy_with(output / WEIGHTS, output / "patched", patch)
            (output / "patched").replace(output / WEIGHTS)
        self._compare(ModelFolder(output))
        return exact_context(lasting)

    def _compare(self, folder: ModelFolder) -> None:
        logits = _engine_logits(folder, self._rows)
        size = min(logits.shape[-1], self._expected.shape[-1])  # Either may be padded.
        expected, logits = self._expected[..., :size], logits[..., :size]
        if self._stored.startswith("int8"):
            self.loss = perplexity_rise([(expected.reshape(-1, size), logits.reshape(-1, size))])
            return
        ids = torch.tensor(self._rows)
        targets = (ids.roll(-1, 1) if folder.kind == "decoder" else ids)[..., None]
        a, b = (torch.tensor(x).log_softmax(-1).gather(-1, targets) for x in (expected, logits))
        errors, exact = (a - b).abs().numpy(), self._stored == "float32"
        error = np.max(errors) if exact else np.mean(errors)
        if not error <= (_LARGEST_EXACT_ERROR if exact else _MEAN_ROUNDED_ERROR):
            advice = "CTranslate2 may not support a setting of this model. Try a later ctranslate2"
            raise ModelLoadError(
                f"The converted {self._name} disagrees with transformers, by {error:.3f} in a "
                f"log-prob, so it was not kept. {advice if exact else 'Try quantization float32'}."
            )


def convert_officially(
    source: Source,
    folder: Path,
    tokenizer: Any,
    output: Path,
    quantization: str,
    lora: Lora | None = None,
) -> tuple[int | None, int | None, float | None]:
    """Convert into `output`.

    Returns the model's stated context length, its longest exact context, and its loss in int8.
    """
    if not source.progress:
        transformers.utils.logging.disable_progress_bar()
    if quantization != "float32":
        _Converter(source, folder, tokenizer, lora, "float32", shallow=True).write(output)
    # Plain "int8" would keep the other weights in bfloat16, which a CPU cannot run.
    stored = "int8_float32" if quantization == "int8" else quantization
    converter = _Converter(source, folder, tokenizer, lora, stored)
    limit = converter.write(output)
    return stated_context(converter.config) or declared_context(tokenizer), limit, converter.loss


def _complete_engine_config(output: Path, original: RawConfig) -> None:
    config = read_json(output / "config.json")
    # The converter writes null for a token that the tokenizer lacks, and CTranslate2 rejects that.
    for name in ("bos_token", "eos_token", "unk_token"):
        if config.get(name) is None:
            config[name] = config.get("eos_token") or ModelFolder(output).tokens[0]
    epsilons = (text_config(original).get(name) for name in _EPSILONS)
    config["layer_norm_epsilon"] = next(filter(None, epsilons), config.get("layer_norm_epsilon"))
    write_json(output / "config.json", config)


def _engine_logits(folder: ModelFolder, rows: list[list[int]]) -> Array:
    """Run the rows in CTranslate2. For an encoder-decoder, each is both source and target."""
    ctranslate2.set_log_level(40)  # This hides the warning that the CPU lacks half precision.
    if folder.kind == "decoder":
        return np.array(ctranslate2.Generator(str(folder.path)).forward_batch(rows))
    sources = [[folder.tokens[i] for i in row] for row in rows]
    results = ctranslate2.Translator(str(folder.path)).translate_batch(
        sources,
        # mBART starts its reply with the language token, which its labels have last.
        target_prefix=[row if folder.has_start_token else [row[-1], *row] for row in sources],
        beam_size=1,
        end_token=[],
        min_decoding_length=0,
        max_decoding_length=len(rows[0]),
        return_logits_vocab=True,
    )
    return np.array([[np.asarray(step).ravel() for step in one.logits[0]] for one in results])
