"""A tiny model with random weights, for each family that can be converted."""

import pydoc_data.topics
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

VOCABULARY = 400
_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_COMMON = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DENSE = {**_COMMON, "intermediate_size": 96, "max_position_embeddings": 256}
_GROUPED = {**_DENSE, "num_key_value_heads": 2}
_GEMMA = {**_GROUPED, "head_dim": 16}
_GEMMA2 = {**_GEMMA, "query_pre_attn_scalar": 16}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {**_GEMMA, **_LAYERS, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
_GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 1}
_BART = {"d_model": 64, "max_position_embeddings": 256, "decoder_start_token_id": 2}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 96}
_VISION = {**_COMMON, "intermediate_size": 32, "image_size": 16, "patch_size": 8}


def _rope(kind: str, **settings: Any) -> dict[str, Any]:
    return {**_GROUPED, "rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


# The name in the table, then the model_type and its configuration.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama": ("llama", _GROUPED),
    "Llama, tied, with biases": (
        "llama",
        {**_DENSE, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "Llama, linear RoPE": ("llama", _rope("linear", factor=4.0)),
    "Llama 3 RoPE": (
        "llama",
        _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "Llama, dynamic RoPE": ("llama", _rope("dynamic", factor=4.0)),
    "Llama, YaRN RoPE": ("llama", _rope("yarn", factor=4.0)),
    "Llama, LongRoPE": (
        "llama",
        _rope(
            "longrope",
            factor=2.0,
            original_max_position_embeddings=128,
            short_factor=[1.0 + i / 8 for i in range(8)],
            long_factor=[2.0 + i for i in range(8)],
        ),
    ),
    "Mistral": ("mistral", {**_GROUPED, "head_dim": 32}),
    "Qwen2": ("qwen2", _GROUPED),
    "Qwen3": ("qwen3", {**_GROUPED, "head_dim": 32}),
    "BLOOM": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "CodeGen": ("codegen", {**_GPT, "rotary_dim": 8}),
    "Falcon": ("falcon", _COMMON),
    "Gemma": ("gemma", _GEMMA),
    "Gemma 2": ("gemma2", _GEMMA2),
    "Gemma 3": ("gemma3_text", _GEMMA2 | _LAYERS),
    "Gemma 4": ("gemma4_text", _GEMMA4),
    "GPT-2": ("gpt2", _GPT),
    "GPT-BigCode": ("gpt_bigcode", _GPT),
    "GPT-J": ("gptj", {**_GPT, "rotary_dim": 8}),
    "GPT-NeoX": ("gpt_neox", _DENSE),
    "OPT": ("opt", {**_COMMON, "ffn_dim": 96, "word_embed_proj_dim": 64}),
    "Phi": ("phi", _DENSE),
    "Phi-3": ("phi3", _GROUPED),
    "BART": ("bart", _BART),
    "M2M100, NLLB": ("m2m_100", _BART),
    "Marian": ("marian", {**_BART, "pad_token_id": 399, "decoder_start_token_id": 399}),
    "mBART": ("mbart", _BART),
    "Pegasus": ("pegasus", {**_BART, "decoder_start_token_id": 1}),
    "T5": ("t5", _T5),
    "Flan-T5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mT5": ("mt5", _T5),
    "UMT5": ("umt5", _T5),
    "T5Gemma": ("t5gemma", dict.fromkeys(["encoder", "decoder"], _GEMMA2 | _IDS)),
    "T5Gemma 2": (
        "t5gemma2",
        {
            "encoder": {
                "text_config": _GEMMA2 | _LAYERS | _IDS,
                "vision_config": _VISION,
                "mm_tokens_per_image": 4,
            },
            "decoder": _GEMMA2 | _LAYERS | _IDS,
        },
    ),
}


def _tokenizer(pad_last: bool) -> transformers.PreTrainedTokenizerFast:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<mask>" if pad_last else "<pad>", "</s>", "<unk>"]
    text = pydoc_data.topics.topics["types"]
    tokenizer.train_from_iterator([text], VOCABULARY - pad_last, 2, False, special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
    )


def build(name: str, folder: Path) -> None:
    """Save a model of the family, with a tokenizer, as transformers does."""
    model_type, settings = FAMILIES[name]
    config = transformers.AutoConfig.for_model(model_type, **{**_IDS, **settings})
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    # As initialized, norms are all ones, biases zero and attention even, which would hide faults.
    random = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=random)
        if model_type == "marian" and key == "model.shared.weight":
            weight.data[-1] = 0  # as in real checkpoints, where it starts the reply
    if model_type in ("bart", "mbart"):
        model.final_logits_bias[0, 2] = -100  # or it would repeat its start, which is its end
    if model_type == "marian":
        model.final_logits_bias[0, -1] = -100  # and is never generated
    model.save_pretrained(folder)
    _tokenizer(pad_last=model_type == "marian").save_pretrained(folder)
