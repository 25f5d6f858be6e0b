"""A converted encoder on disk: CTranslate2's files, a tokenizer, and the head."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from safetensors.numpy import load, save
from tokenizers import Tokenizer

from ct2stream.convert.files import (
    ENCODER,
    ENCODER_SPEC,
    HEAD,
    WEIGHTS,
    read_json,
    read_supported_manifest,
    reading,
    write_json,
)
from ct2stream.convert.head import Head, HeadLayer
from ct2stream.convert.weights import read_contents
from ct2stream.errors import ModelLoadError, wrong_kind

Task = Literal["embed", "rerank"]


@dataclass(slots=True)
class EncoderSettings:
    """How texts are given to an encoder."""

    task: Task = "embed"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    include_prompt: bool = True  # Whether the pooling includes the prompt's tokens.
    lowercase: bool = False
    token_types: bool = False  # Whether token type ids tell apart the two texts of a pair.


def write_head(output: Path, settings: EncoderSettings, head: Head) -> None:
    functions = [step.function for step in head.steps]
    described = {"settings": asdict(settings), "poolings": head.poolings, "functions": functions}
    write_json(output / ENCODER, {**described, "truncate_dim": head.truncate_dim})
    tensors = {
        f"{index}.{name}": tensor
        for index, step in enumerate(head.steps)
        for name, tensor in (("weight", step.weight), ("bias", step.bias))
        if tensor is not None
    }
    (output / HEAD).write_bytes(save(tensors))


class EncoderFolder:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.manifest = path, name, read_supported_manifest(path)
        contents = self.contents = read_contents(path / WEIGHTS)
        self.is_decoder = contents.spec == "TransformerDecoderSpec"
        generates = self.is_decoder and ENCODER not in self.manifest.get("files", ())
        if generates or contents.spec == "TransformerSpec":
            raise wrong_kind(name, "generator")
        if not (self.is_decoder or contents.spec == ENCODER_SPEC) or not self.manifest:
            raise ModelLoadError(
                f"{name} holds a {contents.spec} model that ct2stream did not convert, so its "
                "pooling is unknown. Load the original Hugging Face model instead."
            )
        table = "decoder/embeddings" if self.is_decoder else "encoder/embeddings_0"
        self.vocabulary_size, width = contents.shapes[f"{table}/weight"]
        self._positions = (
            self.manifest.get("context_limit")
            or contents.shapes["encoder/position_encodings/encodings"][0]
        )
        with reading(path / ENCODER):
            described = read_json(path / ENCODER)
            self.settings = EncoderSettings(**described["settings"])
            functions, poolings = described["functions"], described["poolings"]
        with reading(path / HEAD):
            tensors = load((path / HEAD).read_bytes())
        with reading(path / "tokenizer.json"):
            self.tokenizer = Tokenizer.from_str((path / "tokenizer.json").read_text("utf-8"))
        steps = [
            HeadLayer(function, tensors.get(f"{i}.weight"), tensors.get(f"{i}.bias"))
            for i, function in enumerate(functions)
        ]
        self.head = Head(width, poolings, steps, described.get("truncate_dim"))

    def context_length(self, wanted: int | None) -> int:
        least = self.tokenizer.num_special_tokens_to_add(self.settings.task == "rerank") + 2
        if wanted and not least <= wanted <= self._positions:
            raise ValueError(
                f"context_length must be from {least} to {self._positions} for this model"
            )
        return int(wanted or self.manifest.get("context_length") or self._positions)
