"""A tiny BERT, or one of its kin, with random weights and a real tokenizer, made without torch."""

import functools
import json
import pydoc_data.topics
import re

import numpy as np
import tokenizers
from safetensors.numpy import save_file

VOCABULARY, WIDTH, POSITIONS = 500, 32, 64
_SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
WORDS = pydoc_data.topics.topics["types"].split()
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_CLASSES |= {"mpnet": "MPNet", "distilbert": "DistilBert"}
# From BERT's names, of settings and of tensors.
_RENAMED = {
    "mpnet": {
        r"self\.(.)\w+": r"attn.\1",
        "attention.output.dense": "attention.attn.o",
        "attention.output": "attention",
    },
    "distilbert": {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_(hidden|attention)": "n",
        "encoder.layer": "transformer.layer",
        r"self\.(.)\w+": r"\1_lin",
        "attention.output.dense": "attention.out_lin",
        "attention.output.LayerNorm": "sa_layer_norm",
        "intermediate.dense": "ffn.lin1",
        "output.dense": "ffn.lin2",
        "output.LayerNorm": "output_layer_norm",
        "classifier.dense": "pre_classifier",
        "classifier.out_proj": "classifier",
    },
}


def text(words, start=0):
    return " ".join(WORDS[start : start + words])


@functools.cache
def _tokenizer():
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False)
    special = list(_SPECIAL.values())
    tokenizer.train_from_iterator(WORDS, VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return tokenizer.to_str()


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _save(path, shapes, biased=True):
    """Each shape is a weight's. All but the tables get a bias."""
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, 0.2, shape)
        if biased and not name.endswith(("_embeddings", "_bias")):
            weights[f"{name}.bias"] = random.normal(0, 0.2, shape[0])
    save_file({k: v.astype(np.float32) for k, v in weights.items()}, path, {"format": "pt"})


def write_tiny_encoder(folder, family="bert", *, reranker=False, modules=(), **changes):
    """`modules` follow the transformer, each as its class and its configuration."""
    name = _CLASSES[family]
    config = {
        "model_type": family,
        "architectures": [name + ("ForSequenceClassification" if reranker else "Model")],
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
        "type_vocab_size": 2 if family == "bert" else 1,
        "pad_token_id": 1,
        "id2label": {"0": "LABEL_0"},
        **changes,
    }
    square = (WIDTH, WIDTH)
    shapes = {
        "embeddings.word_embeddings": (VOCABULARY, WIDTH),
        "embeddings.position_embeddings": (config["max_position_embeddings"], WIDTH),
        "embeddings.token_type_embeddings": (config["type_vocab_size"], WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
        "pooler.dense": square,
    }
    layer = {
        **{f"attention.self.{part}": square for part in ("query", "key", "value")},
        **dict.fromkeys(["attention.output.LayerNorm", "output.LayerNorm"], (WIDTH,)),
        "attention.output.dense": square,
        "intermediate.dense": (2 * WIDTH, WIDTH),
        "output.dense": (WIDTH, 2 * WIDTH),
    }
    shapes |= {f"encoder.layer.{i}.{part}": shape for i in (0, 1) for part, shape in layer.items()}
    if family in _RENAMED:
        del config["type_vocab_size"], shapes["embeddings.token_type_embeddings"]
    if family == "mpnet":
        shapes["encoder.relative_attention_bias"] = (32, 4)
    if reranker:
        shapes = {f"{family.removeprefix('xlm-')}.{part}": shape for part, shape in shapes.items()}
        if family == "bert":
            shapes["classifier"] = (1, WIDTH)
        else:
            shapes |= {"classifier.dense": square, "classifier.out_proj": (1, WIDTH)}
    for old, new in _RENAMED.get(family, {}).items():
        config = {re.sub(old, new, key): value for key, value in config.items()}
        shapes = {re.sub(old, new, key): value for key, value in shapes.items()}
    write_json(folder / "config.json", config)
    _save(folder / "model.safetensors", shapes)
    (folder / "tokenizer.json").write_text(_tokenizer(), "utf-8")
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    write_json(folder / "tokenizer_config.json", settings | _SPECIAL)
    return write_modules(folder, modules)


def write_modules(folder, modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, options) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if options:
            write_json(folder / f"{index}_{kind}/config.json", options)
        if kind == "Dense":
            shape = {"linear": (options["out_features"], options["in_features"])}
            _save(folder / f"{index}_Dense/model.safetensors", shape, options.get("bias", True))
    if modules:
        write_json(folder / "modules.json", listed)
    return folder
