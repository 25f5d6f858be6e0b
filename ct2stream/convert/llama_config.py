"""The configurations that the direct converter understands in full. It guesses at nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ct2stream.convert.rope import Rope
from ct2stream.errors import ModelLoadError

_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "granite": {"max_position_embeddings": 2048},
    "granitemoehybrid": {"max_position_embeddings": 2048, "num_local_experts": 8},
}
_GRANITE = (
    "embedding_multiplier logits_scaling residual_multiplier attention_multiplier init_method "
    "shared_intermediate_size num_local_experts num_experts_per_tok output_router_logits "
    "router_aux_loss_coef time_step_limit"
).split()
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_READ = {
    *_SIZES,
    *"model_type num_attention_heads num_key_value_heads head_dim max_position_embeddings "
    "rms_norm_eps rope_theta rope_scaling rope_parameters tie_word_embeddings attention_bias "
    "mlp_bias sliding_window layer_types auto_map".split(),
}
# These change nothing in a forward pass.
_IRRELEVANT = set(
    "architectures dtype torch_dtype transformers_version transformers.js_config use_cache "
    "initializer_range attention_dropout pretraining_tp max_window_layers is_llama_config "
    "max_length do_sample temperature top_p top_k unsloth_version unsloth_fixed".split()
)
# These are understood at one value only.
_FIXED = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "use_sliding_window": False,
    "use_mrope": False,
    "normalization_function": "rmsnorm",
    "position_embedding_type": "rope",
    "partial_rotary_factor": 1,
}

EMBEDDINGS = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


class NotUnderstood(Exception):
    """Says what sends a model to the official converter."""


def _dense_granite(config: dict[str, Any]) -> dict[str, Any]:
    kinds = set(config.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}
    if kinds or config["num_local_experts"]:
        raise ModelLoadError(
            f"This Granite has {'Mamba layers' if kinds else 'experts'}, which CTranslate2 cannot "
            "run. Use a dense, attention-only one, such as ibm-granite/granite-4.0-350m."
        )
    if config.get("position_embedding_type") != "rope":
        raise NotUnderstood("it has no rotary positions")
    inner = config.get("shared_intermediate_size", 1024)
    return config | {"layer_types": None, "intermediate_size": inner}


@dataclass(frozen=True, slots=True)
class LlamaConfig:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    context_length: int
    rope: Rope
    tied: bool
    biased: tuple[str, ...]
    qk_norm: bool
    fused_mlp: bool
    embedding_scale: float
    logits_scale: float
    residual_scale: float
    attention_scale: float

    @classmethod
    def read(cls, given: Mapping[str, Any], trust_remote_code: bool) -> "LlamaConfig":
        family = given["model_type"]
        if family not in _DEFAULTS:
            raise NotUnderstood(f"it is a {family} model")
        if trust_remote_code and "auto_map" in given:
            raise NotUnderstood("it brings its own code")
        granite, hybrid = family.startswith("granite"), family == "granitemoehybrid"
        if hybrid:
            given = _dense_granite(_DEFAULTS[family] | dict(given))
        for key, value in given.items():
            if granite and (key in _GRANITE or key.startswith("mamba_")):
                continue
            known = key in _READ or key in _IRRELEVANT or key.endswith("_token_id") or key[0] == "_"
            if not known and value is not None and _FIXED.get(key, ...) != value:
                raise NotUnderstood(f"its configuration sets {key}")
        config = _DEFAULTS[family] | dict(given)
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise NotUnderstood("some of its layers have a sliding window")
        for key in (*_SIZES, "num_attention_heads", "max_position_embeddings"):
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise NotUnderstood(f"its configuration has no usable {key}")

        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        if kv_heads == 1 and heads * head_size != config["hidden_size"]:
            raise NotUnderstood("it has one key head of unusual size")
        try:
            rope = Rope.read(config, head_size)
        except ValueError as error:
            raise NotUnderstood(str(error)) from None
        biased = ["q", "k", "v"] if family == "qwen2" else []
        if config.get("attention_bias") and family not in ("mistral", "qwen2"):
            biased = ["q", "k", "v", "o"]
        if config.get("mlp_bias") and family in ("llama", "granite"):
            biased += ["gate", "up", "down"]
        # Within its window, a sliding window changes nothing.
        window = config.get("sliding_window") if family == "mistral" else None
        return cls(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            inner=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.get("rms_norm_eps", 1e-6),
            context_length=min(rope.positions, window or rope.positions),
            rope=rope,
            tied=bool(config.get("tie_word_embeddings")),
            biased=tuple(biased),
            qk_norm=family == "qwen3",
            fused_mlp=hybrid,
            embedding_scale=config.get("embedding_multiplier", 1),
            logits_scale=1 / config.get("logits_scaling", 1),
            residual_scale=config.get("residual_multiplier", 1),
            attention_scale=config.get("attention_multiplier", 1) if granite else head_size**-0.5,
        )

    def layer_tensors(self, layer: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Our short name for each of a layer's tensors, with its name and shape on disk."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        linears = {
            "self_attn.q": (queries, self.width),
            "self_attn.k": (keys, self.width),
            "self_attn.v": (keys, self.width),
            "self_attn.o": (self.width, queries),
            "mlp.gate": (self.inner, self.width),
            "mlp.up": (self.inner, self.width),
            "mlp.down": (self.width, self.inner),
        }
        found: dict[str, tuple[str, tuple[int, ...]]] = {
            "attention_norm": ("input_layernorm.weight", (self.width,)),
            "mlp_norm": ("post_attention_layernorm.weight", (self.width,)),
        }
        for path, shape in linears.items():
            short = path.split(".")[1]
            found[short] = (f"{path}_proj.weight", shape)
            if short in self.biased:
                found[f"{short}_bias"] = (f"{path}_proj.bias", shape[:1])
        if self.fused_mlp:
            del found["up"]
            found["gate"] = ("shared_mlp.input_linear.weight", (2 * self.inner, self.width))
            found["down"] = ("shared_mlp.output_linear.weight", (self.width, self.inner))
        for short in ("q_norm", "k_norm") if self.qk_norm else ():
            found[short] = (f"self_attn.{short}.weight", (self.head_size,))
        return {k: (f"model.layers.{layer}.{name}", shape) for k, (name, shape) in found.items()}

    def check_tensors(self, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
        """The checkpoint must hold exactly what the configuration calls for."""
        if not shapes:
            raise NotUnderstood("its weights are not in safetensors")
        table = (self.vocabulary, self.width)
        expected: dict[str, tuple[int, ...]] = {EMBEDDINGS: table, "model.norm.weight": table[1:]}
        if not self.tied or OUTPUT in shapes:
            expected[OUTPUT] = table
        for layer in range(self.layers):
            expected.update(self.layer_tensors(layer).values())
        for name in sorted(expected.keys() | shapes.keys()):
            if shapes.get(name, ()) != expected.get(name, ()) and not name.endswith(".inv_freq"):
                raise NotUnderstood(f"its tensor {name} is not as its configuration says")
