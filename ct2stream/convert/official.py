"""Every other family, through CTranslate2's own converter, with a check of what it wrote.

That converter passes over settings that it does not know, and then writes a model that loads and
talks nonsense. So one sentence is scored by both transformers and the result.
"""

import gc
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
import transformers
from ctranslate2.converters import TransformersConverter

from ct2stream.convert.files import read_json, write_json
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Source
from ct2stream.convert.loaders import complete_config
from ct2stream.convert.tokenizer import declared_context
from ct2stream.errors import ModelLoadError

_SENTENCE = "The old bridge over the river was closed for the winter, so we took the train."
# Mean error of a log-prob. Rounding stays well under these, and a wrong model goes far over.
_EXACT_TOLERANCE = 0.05
_ROUNDED_TOLERANCE = 1.5


class _Converter(TransformersConverter):  # type: ignore[misc]
    """Scores the sentence before the converter takes the model apart."""

    def __init__(self, folder: Path, tokenizer: Any, exact: bool, trust_remote_code: bool) -> None:
        super().__init__(str(folder), trust_remote_code=trust_remote_code)
        self._tokenizer, self._exact = tokenizer, exact
        self.ids: list[int] = tokenizer.encode(_SENTENCE)[:32]
        self.target: list[int] = []
        self.expected: list[float] = []
        self.config: Any = None

    def load_tokenizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._tokenizer

    def load_model(self, model_class: Any, path: str, **kwargs: Any) -> Any:
        if self._exact:
            kwargs["dtype"] = torch.float32
        model, report = model_class.from_pretrained(path, output_loading_info=True, **kwargs)
        if missing := sorted(report["missing_keys"]):
            raise ModelLoadError(
                f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}, and they "
                "would be random. Use a checkpoint of the whole text-generating model."
            )
        self.config = model.config
        complete_config(model.config)
        ids = torch.tensor([self.ids])
        if model.config.is_encoder_decoder:
            self.target = self.ids
            logits = model(input_ids=ids, labels=ids).logits[0]
        else:
            self.target = self.ids[1:]
            logits = model(input_ids=ids).logits[0, :-1]
        logprobs = logits.float().log_softmax(-1)
        self.expected = logprobs[range(len(self.target)), self.target].tolist()
        return model


def convert_officially(
    source: Source, folder: Path, tokenizer: Any, output: Path, quantization: str
) -> int | None:
    """Convert into `output`, and return the context length if the model has one."""
    if not source.progress:
        transformers.utils.logging.disable_progress_bar()
    exact = quantization == "float32"
    converter = _Converter(folder, tokenizer, exact, source.trust_remote_code)
    # Plain "int8" would keep the other weights in bfloat16, which a CPU cannot run.
    stored = "int8_float32" if quantization == "int8" else quantization
    converter.convert(str(output), quantization=stored, force=True)
    gc.collect()
    _name_special_tokens(output)
    error = _disagreement(converter, ModelFolder(output))
    if not error <= (_EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE):
        raise ModelLoadError(
            f"The converted {source.name} disagrees with transformers, by {error:.2f} in a "
            "log-prob on average, so it was not kept. CTranslate2 may not support a setting of "
            f"this model. Try {'a later ctranslate2' if exact else 'quantization float32'}."
        )
    text = converter.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    lengths = (getattr(text, name, None) for name in names)
    return next(filter(None, lengths), None) or declared_context(tokenizer)


def _name_special_tokens(output: Path) -> None:
    """The converter writes null for one that a tokenizer lacks, which the engine cannot read."""
    config = read_json(output / "config.json")
    for name in ("bos_token", "eos_token", "unk_token"):
        if config.get(name) is None:
            config[name] = config.get("eos_token") or ModelFolder(output).tokens[0]
    write_json(output / "config.json", config)


def _disagreement(converter: _Converter, folder: ModelFolder) -> float:
    ctranslate2.set_log_level(40)  # that this CPU lacks half precision is no concern here
    tokens = [folder.tokens[i] for i in converter.ids]
    expected = converter.expected
    if folder.encoder_decoder:
        engine = ctranslate2.Translator(str(folder.path))
        # mBART starts its reply with the language token, which its labels have last.
        target = tokens if folder.has_start_token else [tokens[-1], *tokens]
        scores = engine.score_batch([tokens], [target])[0].log_probs
    else:
        scores = ctranslate2.Generator(str(folder.path)).score_batch([tokens])[0].log_probs
    return float(np.mean([abs(a - b) for a, b in zip(scores, expected, strict=False)]))
