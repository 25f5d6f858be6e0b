"""A tiny model with random weights, for each family that can be converted."""

import copy
import functools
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
_WINDOW = {"sliding_window": 48}
_GEMMA2 = {**_GEMMA, **_WINDOW, "query_pre_attn_scalar": 24}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOW = {**_GROUPED, **_WINDOW, "use_sliding_window": True, "max_window_layers": 1}
_GEMMA4 = {**_GEMMA, **_LAYERS, **_WINDOW, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_T5GEMMA2 = _GEMMA2 | _LAYERS | _IDS | {"query_pre_attn_scalar": 16}
_GRANITE = {**_GROUPED, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_GRANITE |= {"attention_multiplier": 0.2, "residual_multiplier": 0.5}
_GRANITE4 = {"layer_types": 2 * ["attention"], "position_embedding_type": "rope"}
_GRANITE4 |= {"num_local_experts": 0, "shared_intermediate_size": 96, "mamba_n_heads": 4}
_GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 1}
_BART = {"d_model": 64, "max_position_embeddings": 256, "decoder_start_token_id": 2}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 96}
_VISION = {**_COMMON, "intermediate_size": 32, "image_size": 16, "patch_size": 8}
_FALCON = {**_COMMON, "max_position_embeddings": 256}
_NEW_FALCON = {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}
# As in 12B and 31B, the full layers have fewer key-value heads, whose keys are their values too.
_LARGE_GEMMA4 = _GEMMA4 | _IDS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LARGE_GEMMA4 |= {"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision"}
_QWEN3_5 = {**_GROUPED, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16}
_QWEN3_5 |= {"linear_num_value_heads": 4, "linear_value_head_dim": 24}
_QWEN3_5["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 2}


def _rope(kind: str, **settings: Any) -> dict[str, Any]:
    return {**_GROUPED, "rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def _longrope(original: int, **settings: Any) -> dict[str, Any]:
    count = int(8 * settings.get("partial_rotary_factor", 1))
    return _rope(
        "longrope",
        original_max_position_embeddings=original,
        short_factor=[1.0 + i / 8 for i in range(count)],
        long_factor=[2.0 + i for i in range(count)],
        **settings,
    ) | {"max_position_embeddings": 2 * original}


def _phi3(original: int, **settings: Any) -> dict[str, Any]:
    return _longrope(original, **settings) | {"original_max_position_embeddings": original}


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
    "Llama, LongRoPE": ("llama", _longrope(128, factor=2.0)),
    "Llama, GELU": ("llama", {**_GROUPED, "hidden_act": "gelu"}),
    "Mistral": ("mistral", {**_GROUPED, "head_dim": 32, "sliding_window": None}),
    "Mistral, with a window": ("mistral", _GROUPED | _WINDOW),
    "Qwen2": ("qwen2", _GROUPED),
    "Qwen2, with a window": ("qwen2", _QWEN_WINDOW),
    "Qwen3": ("qwen3", {**_GROUPED, "head_dim": 32}),
    "Qwen3, with a window": ("qwen3", {**_QWEN_WINDOW, "head_dim": 32}),
    "Qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "Qwen3.5, from an image model": (
        "qwen3_5",
        {
            "text_config": _QWEN3_5 | _IDS | {"tie_word_embeddings": True},
            "vision_config": _QWEN_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "Granite": ("granite", _GRANITE),
    "Granite 4, dense": ("granitemoehybrid", _GRANITE | _GRANITE4),
    "SmolLM3": ("smollm3", {**_GROUPED, "no_rope_layer_interval": 2}),
    "SmolLM3, with a window": (
        "smollm3",
        {**_GROUPED, **_WINDOW, "use_sliding_window": True, "no_rope_layers": [0, 1]},
    ),
    "BLOOM": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "CodeGen": ("codegen", {**_GPT, "rotary_dim": 8}),
    "Falcon": ("falcon", _COMMON),
    "Falcon, with its own RoPE base": ("falcon", {**_FALCON, "rope_theta": 5e5}),
    "Falcon 40B and 180B": ("falcon", _NEW_FALCON),
    "Falcon 2 11B": ("falcon", {**_NEW_FALCON, "num_ln_in_parallel_attn": 1, "rope_theta": 5e5}),
    "Falcon RW": (
        "falcon",
        {**_FALCON, "alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    ),
    "Gemma": ("gemma", _GEMMA),
    "Gemma 2": ("gemma2", _GEMMA2),
    "Gemma 3": ("gemma3_text", _GEMMA2 | _LAYERS),
    "Gemma 3, from an image model": (
        "gemma3",
        {
            "text_config": _GEMMA2 | _LAYERS | _IDS,
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
        },
    ),
    "Gemma 4": ("gemma4_text", _GEMMA4),
    "Gemma 4 12B": ("gemma4_unified", {"text_config": _LARGE_GEMMA4}),
    "Gemma 4 12B, text alone": ("gemma4_unified_text", _LARGE_GEMMA4),
    "Gemma 4 31B": ("gemma4", {"text_config": _LARGE_GEMMA4, "vision_config": _VISION}),
    "Gemma 4 E2B and E4B": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": 2 * _LAYERS["layer_types"]},
    ),
    "Gemma 4 26B-A4B": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4}
        | {"top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "GPT-2": ("gpt2", _GPT),
    "GPT-BigCode": ("gpt_bigcode", _GPT),
    "GPT-J": ("gptj", {**_GPT, "rotary_dim": 8}),
    "GPT-NeoX": ("gpt_neox", _DENSE),
    "GPT-NeoX, linear RoPE": (
        "gpt_neox",
        {**_DENSE, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "OPT": ("opt", {**_COMMON, "ffn_dim": 96, "word_embed_proj_dim": 64}),
    "Phi": ("phi", _DENSE),
    "Phi-3": ("phi3", _GROUPED),
    "Phi-3, with a window": ("phi3", _GROUPED | _WINDOW),
    "Phi-3, LongRoPE": ("phi3", _phi3(128)),
    # The engine's table of positions grows, and so passes the original length, at 2,048.
    "Phi-3, LongRoPE from 2,100": ("phi3", _phi3(2100, attention_factor=1.2)),
    "Phi-4-mini": ("phi3", _phi3(128, partial_rotary_factor=0.5) | {"sliding_window": 512}),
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
                "text_config": _T5GEMMA2,
                "vision_config": _VISION,
                "mm_tokens_per_image": 4,
            },
            "decoder": _T5GEMMA2,
        },
    ),
}


@functools.cache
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


def build(name: str, folder: Path, **changes: Any) -> None:
    """Save a model of the family, with a tokenizer, as transformers does."""
    model_type, settings = FAMILIES[name]
    ids = {} if "text_config" in settings else _IDS
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(ids | settings | changes)
    )
    torch.manual_seed(0)
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    elif "text_config" in settings:
        model = transformers.AutoModelForImageTextToText.from_config(config)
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
