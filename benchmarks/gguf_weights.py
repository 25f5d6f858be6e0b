"""Write a SmolLM2 checkpoint as GGUF, so that llama.cpp and OpenVINO run the same model."""

import json
from pathlib import Path

import gguf
from safetensors.torch import load_file

from benchmarks.common import checkpoint


def write_gguf(repo: str, target: Path, kind: str) -> None:
    folder = checkpoint(repo)
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    out = gguf.GGUFWriter(target, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_key_length(config["hidden_size"] // heads["q_proj"])
    out.add_value_length(config["hidden_size"] // heads["q_proj"])
    out.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {added["content"] for added in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if token in control else kinds.NORMAL for token in tokens])
    merges = tokenizer["model"]["merges"]
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    out.add_unk_token_id(tokens.index(settings["unk_token"]))
    out.add_pad_token_id(tokens.index(settings["pad_token"]))
    out.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = gguf.GGMLQuantizationType[kind]
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows, where transformers pairs a head's two halves.
            weight = (
                weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        new_name = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 2:
            out.add_tensor(new_name, gguf.quantize(weight, stored), raw_dtype=stored)
        else:
            out.add_tensor(new_name, weight)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
