"""An encoder's head, prompts and length, from its sentence-transformers files or its classifier.

Where a file is absent, the default is the one that sentence-transformers has.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ct2stream.convert.direct.checkpoint import Checkpoint
from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.direct.declaration import Stack
from ct2stream.convert.encoder_folder import EncoderSettings
from ct2stream.convert.files import MODULES, read_json
from ct2stream.convert.head import FUNCTIONS, POOLINGS, Array, Head, HeadLayer

_FLAGS = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_POOLING_FLAGS = dict(zip(_FLAGS.split(), POOLINGS, strict=True))  # as older files have them
_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# The arguments that sentence-transformers passes to transformers, under their old and new names.
_ARGUMENTS = (
    "model_args tokenizer_args config_args model_kwargs processor_kwargs config_kwargs "
    "processing_kwargs"
).split()
_SETTINGS, _TRANSFORMER = "config_sentence_transformers.json", "sentence_*_config.json"
_BARE = ("Model", "ForMaskedLM", "ForPreTraining")
# A classifier's hidden layer, the function after it, and its last layer.
_CLASSIFIERS = {
    "bert": ("pooler.dense", "Tanh", "classifier"),
    "distilbert": ("pre_classifier", "ReLU", "classifier"),
}
_USUAL_CLASSIFIER = ("classifier.dense", "Tanh", "classifier.out_proj")


@dataclass(frozen=True, slots=True)
class _Declared:
    """A layer of the head whose tensors have not been read yet."""

    function: str
    tensor: str | None = None
    outputs: int = 0
    bias: bool = True
    folder: str = ""


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[Config]:
    config = Config(read_json(folder / name))
    try:
        yield config
        config.check_all_read()
    except NotUnderstood as reason:
        raise NotUnderstood(str(reason).replace("its configuration", f"its {name}")) from None


def _function(path: Any) -> str:
    found = re.fullmatch(r"torch\.nn\.(?:\w+\.)*(\w+)", str(path))
    if not found or found[1] not in FUNCTIONS:
        raise NotUnderstood(f"it has the activation function {path}")
    return found[1]


def _tensor(checkpoint: Checkpoint, name: str, *shape: int) -> Array:
    if checkpoint.shapes.get(name) != shape:
        raise NotUnderstood(f"it has no tensor {name} of shape {shape}")
    return checkpoint.read(name)


@dataclass(slots=True)
class Modules:
    folder: Path
    width: int
    settings: EncoderSettings = field(default_factory=EncoderSettings)
    max_length: int | None = None
    _truncate_dim: int | None = None
    _poolings: list[str] = field(default_factory=lambda: ["mean"])
    _steps: list[_Declared] = field(default_factory=list)

    @classmethod
    def read(
        cls, folder: Path, config: Mapping[str, Any], stack: Stack, require: Callable[..., None]
    ) -> "Modules":
        """Read everything except the weights. `require` downloads files by name or pattern."""
        require(MODULES, _SETTINGS, "sentence_bert_config.json", _TRANSFORMER)
        modules, listed = cls(folder, stack.width), list(_listed(folder))
        architecture = str([*(config.get("architectures") or ()), "Model"][0])
        if listed[1:]:
            for index, (kind, path) in enumerate(listed[1:]):
                if kind not in (("Dense", "Normalize") if index else ("Pooling",)):
                    raise NotUnderstood(f"its {MODULES} has a {kind} module in place {index + 1}")
                require(name := f"{path}/config.json")
                with _reading(folder, name) as options:
                    modules._add(kind, path, options)
        elif architecture.endswith("ForSequenceClassification") and not stack.is_decoder:
            modules.settings.task = "rerank"
        elif listed or stack.is_decoder or not architecture.endswith(_BARE):
            raise NotUnderstood(f"its architecture, {architecture}, has no Pooling module")
        modules._read_transformer()
        with _reading(folder, _SETTINGS) as options:
            modules._read_prompts(options)
            if options.get("truncate_dim") is not None:
                modules._truncate_dim = options.size("truncate_dim")
            if modules.settings.task == "rerank":
                modules._add_classifier(config, options.get("activation_fn"))
        return modules

    @property
    def weight_folders(self) -> set[str]:
        return {step.folder for step in self._steps} - {""}

    def head(self, checkpoint: Checkpoint) -> Head:
        steps, inputs = [], self.width * len(self._poolings)
        for step in self._steps:
            weight = bias = None
            if step.tensor:
                source = Checkpoint(self.folder / step.folder) if step.folder else checkpoint
                weight = _tensor(source, f"{step.tensor}.weight", step.outputs, inputs)
                bias = _tensor(source, f"{step.tensor}.bias", step.outputs) if step.bias else None
                inputs = step.outputs
            steps.append(HeadLayer(step.function, weight, bias))
        return Head(self.width, self._poolings, steps, self._truncate_dim)

    def _add(self, kind: str, path: str, options: Config) -> None:
        if kind == "Pooling":
            options.size("embedding_dimension", options.get("word_embedding_dimension"))
            flagged = [m for f, m in _POOLING_FLAGS.items() if options.get(f"pooling_mode_{f}")]
            modes = options.get("pooling_mode", flagged or "mean")
            self._poolings = modes if isinstance(modes, list) else [modes]
            if not modes or not all(str(mode) in POOLINGS for mode in self._poolings):
                raise NotUnderstood(f"its configuration sets pooling_mode to {modes!r}")
            self.settings.include_prompt = bool(options.get("include_prompt", True))
            return
        options.require(**_VECTOR, use_residual=False)
        if kind == "Normalize":
            self._steps.append(_Declared(kind))
        else:
            options.ignore("in_features")  # the weight's shape is checked
            function = _function(options.get("activation_function", "torch.nn.Tanh"))
            outputs, bias = options.size("out_features"), bool(options.get("bias", True))
            self._steps.append(_Declared(function, "linear", outputs, bias, path))

    def _read_transformer(self) -> None:
        names = sorted(path.name for path in self.folder.glob(_TRANSFORMER))
        task, output, name = "feature-extraction", "last_hidden_state", "token_embeddings"
        if self.settings.task == "rerank":
            task, output, name = "sequence-classification", "logits", "scores"
        with _reading(self.folder, [*names, "sentence_bert_config.json"][0]) as options:
            options.require(transformer_task=task, module_output_name=name)
            options.require(**{arguments: {} for arguments in _ARGUMENTS})
            text = {"method": "forward", "method_output_name": output}
            options.require(modality_config={"text": text})
            options.ignore("unpad_inputs")
            self.settings.lowercase = bool(options.get("do_lower_case"))
            if options.get("max_seq_length") is not None:
                self.max_length = options.size("max_seq_length")

    def _read_prompts(self, options: Config) -> None:
        embeds = self.settings.task == "embed"
        options.require(model_type="SentenceTransformer" if embeds else "CrossEncoder")
        options.ignore("similarity_fn_name|keep_in_fp32_modules")
        prompts, default = options.get("prompts", {}), options.get("default_prompt_name")
        if not isinstance(prompts, dict) or not all(
            isinstance(text, str | None) for text in prompts.values()
        ):
            raise NotUnderstood(
                "its configuration has prompts that are not a mapping from names to texts"
            )
        self.settings.prompts = {name: text or "" for name, text in prompts.items()}
        if default is not None and default not in [*prompts, "query", "document"]:
            raise NotUnderstood(f"its configuration has no prompt named {default!r}")
        self.settings.default_prompt = prompts.get(default) or ""

    def _add_classifier(self, config: Mapping[str, Any], activation: Any) -> None:
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise NotUnderstood(f"it classifies into {labels} labels, and a reranker has one")
        activation = (
            activation
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        hidden, function, last = _CLASSIFIERS.get(config["model_type"], _USUAL_CLASSIFIER)
        self._poolings = ["cls"]
        self._steps = [
            _Declared(function, hidden, self.width),
            _Declared(_function(activation), last, 1),
        ]


def _listed(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the class and folder of each module in modules.json."""
    for index, module in enumerate(read_json(folder / MODULES, list)):
        kind, path = str(module.get("type")), str(module.get("path", ""))
        found = re.fullmatch(r"sentence_transformers\.(?:\w+\.)*(\w+)", kind)
        if not found or (not index and found[1] != "Transformer"):
            raise NotUnderstood(f"its {MODULES} has a {kind} module")
        if not re.fullmatch(r"\w[\w.-]*" if index else "", path):
            raise NotUnderstood(f"its {MODULES} keeps a {found[1]} module in {path!r}")
        yield found[1], path
