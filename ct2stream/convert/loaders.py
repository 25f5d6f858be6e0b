"""Fixes for the loaders of CTranslate2's converter that have fallen behind transformers."""

from typing import Any

from ctranslate2 import specs
from ctranslate2.converters import transformers as official

# The converter needs this setting, which transformers has dropped from these configurations.
_NORMALIZE_BEFORE = {"bart": False, "mbart": True, "pegasus": True}


def complete_config(config: Any) -> None:
    if config.model_type in _NORMALIZE_BEFORE:
        config.normalize_before = _NORMALIZE_BEFORE[config.model_type]
        config.normalize_embedding = config.model_type != "pegasus"
    text = config.get_text_config()
    # Gemma 4's full-attention layers have their own head sizes. The converter reads the old names.
    if text.model_type.startswith("gemma4") and getattr(text, "is_heterogeneous", False):
        full = text.per_layer_config["full_attention"]
        text.allow_global_per_layer_attribute_access = True
        text.global_head_dim = full.head_dim
        text.num_global_key_value_heads = full.num_key_value_heads


@official.register_loader("FalconConfig")
class FalconLoader(official.FalconLoader):  # type: ignore[misc]
    """The official loader always trusts `multi_query`, and guesses the layer norms from it."""

    def get_model_spec(self, model: Any) -> Any:
        if model.config.new_decoder_architecture:
            model.config.multi_query = False  # transformers uses only num_kv_heads here.
        return super().get_model_spec(model)

    def set_decoder(self, spec: Any, module: Any) -> None:
        separate, shared = ["input_layer_norm", "post_attention_layer_norm"], ["shared_layer_norm"]
        if module.config.parallel_attn:
            for ours, theirs in zip(spec.layer, module.h, strict=True):
                for name in vars(ours).keys() & {*separate, *shared}:
                    delattr(ours, name)
                for name in separate if hasattr(theirs, "ln_attn") else shared:
                    vars(ours)[name] = specs.common_spec.LayerNormSpec()  # setattr refuses it.
        super().set_decoder(spec, module)


@official.register_loader("Gemma4UnifiedTextConfig")
class Gemma4Loader(official.Gemma4Loader):  # type: ignore[misc]
    """The official loader would open this text-only model with the wrong class."""

    architecture_name = "Gemma4UnifiedForCausalLM"


@official.register_loader("PhiConfig")
class PhiLoader(official.PhiLoader):  # type: ignore[misc]
    """The official loader knows only the layout that Phi had as remote code."""

    def get_model_spec(self, model: Any) -> Any:
        if hasattr(model, "transformer"):
            return super().get_model_spec(model)
        config, body = model.config, model.model
        if config.qk_layernorm or config.num_key_value_heads != config.num_attention_heads:
            raise ValueError("Phi with grouped or normalized keys is not supported")
        spec = specs.TransformerDecoderModelSpec.from_config(
            config.num_hidden_layers,
            config.num_attention_heads,
            activation=official._SUPPORTED_ACTIVATIONS[config.hidden_act],
            rotary_dim=body.layers[0].self_attn.rotary_ndims,
            rotary_interleave=False,
            rotary_base=config.rope_parameters["rope_theta"],
            parallel_residual=True,
            shared_layer_norm=True,
        )
        decoder = spec.decoder
        decoder.scale_embeddings = False
        self.set_embeddings(decoder.embeddings, body.embed_tokens)
        self.set_layer_norm(decoder.layer_norm, body.final_layernorm)
        self.set_linear(decoder.projection, model.lm_head)
        for ours, theirs in zip(decoder.layer, body.layers, strict=True):
            parts = [specs.common_spec.LinearSpec() for _ in "qkv"]
            for part, name in zip(parts, "qkv", strict=True):
                self.set_linear(part, getattr(theirs.self_attn, f"{name}_proj"))
            official.utils.fuse_linear(ours.self_attention.linear[0], parts)
            self.set_linear(ours.self_attention.linear[1], theirs.self_attn.dense)
            self.set_layer_norm(ours.shared_layer_norm, theirs.input_layernorm)
            self.set_linear(ours.ffn.linear_0, theirs.mlp.fc1)
            self.set_linear(ours.ffn.linear_1, theirs.mlp.fc2)
        spec.config.layer_norm_epsilon = config.layer_norm_eps
        return spec
