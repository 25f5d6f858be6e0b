"""A tiny Llama and a tiny T5 with random weights and a real tokenizer, made without torch."""

import functools
import json
import pydoc_data.topics

import numpy as np
import tokenizers
from safetensors.numpy import save_file

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('This model has no tools') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}Hmm.{% endif %}{% endif %}"
)
VOCABULARY, WIDTH = 1000, 64


@functools.cache
def _tokenizer(topic):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([pydoc_data.topics.topics[topic]], VOCABULARY, 2, False, SPECIAL)
    return tokenizer.to_str()


def write_tiny(folder, *, topic="types", template=TEMPLATE, seed=0, **changes):
    """Greedy replies wander through the vocabulary, and never choose a special token."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": [0, 2],
        **changes,
    }
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], WIDTH))
    shapes["model.norm"] = (WIDTH,)
    inner = config["intermediate_size"]
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (WIDTH, WIDTH)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (WIDTH // 2, WIDTH)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, WIDTH)),
        "mlp.down_proj": (WIDTH, inner),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return _write(folder, config, shapes, seed, topic, chat_template=template)


def write_tiny_t5(folder):
    """Its start token has the id 1, and its end token 2."""
    config = {"model_type": "t5", "vocab_size": VOCABULARY, "d_model": WIDTH, "d_ff": WIDTH}
    config |= {"d_kv": 16, "num_heads": 4, "num_layers": 1, "tie_word_embeddings": False}
    shapes = {"shared": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}
    for side, crossed in {"encoder": [], "decoder": ["EncDecAttention"]}.items():
        at = f"{side}.block.0.layer"
        shapes[f"{side}.final_layer_norm"] = (WIDTH,)
        shapes[f"{at}.0.SelfAttention.relative_attention_bias"] = (32, 4)
        for index, part in enumerate(["SelfAttention", *crossed, "DenseReluDense"]):
            names = "qkvo" if "Attention" in part else ["wi", "wo"]
            shapes |= {f"{at}.{index}.{part}.{name}": (WIDTH, WIDTH) for name in names}
            shapes[f"{at}.{index}.layer_norm"] = (WIDTH,)
    return _write(folder, config, shapes, 0, "types", bos_token="<|im_start|>")


def write_tiny_adapter(folder, base, **changes):
    """A LoRA for the tiny Llama, as peft would save it."""
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 4}
    config |= {"target_modules": ["q_proj"], **changes}
    random, weights = np.random.default_rng(0), {}
    for index in range(2):
        for name, shape in {"A": (2, WIDTH), "B": (WIDTH, 2)}.items():
            at = f"base_model.model.model.layers.{index}.self_attn.q_proj.lora_{name}.weight"
            weights[at] = random.normal(0, 0.2, shape).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _write(folder, config, shapes, seed, topic, **settings):
    random = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"][: len(SPECIAL)] = 0

    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(_tokenizer(topic), "utf-8")
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
