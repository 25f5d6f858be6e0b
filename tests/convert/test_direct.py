"""The direct converter against transformers, on a tiny model of each family and form."""

import json
import os

import ctranslate2
import numpy as np
import pytest

from ct2stream import ModelLoadError
from ct2stream.convert import direct
from tests.tiny import VOCABULARY, write_tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTH = 72
DENSE = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": LENGTH}
WINDOW = {**DENSE, "sliding_window": 12}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}
BIASES = {"attention_bias": True, "mlp_bias": True}
GRANITE = {**DENSE, "embedding_multiplier": 3, "logits_scaling": 1.5}
GRANITE |= {"residual_multiplier": 0.4, "attention_multiplier": 0.2}
GRANITE4 = {**GRANITE, "num_local_experts": 0, "shared_intermediate_size": 64, "mamba_n_heads": 4}
GRANITE4 |= {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
GEMMA = {**WINDOW, "head_dim": 16, "query_pre_attn_scalar": 9}
GEMMA3 = {**GEMMA, "sliding_window_pattern": 2}
LINEAR = {"rope_type": "linear", "factor": 8.0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": LENGTH}
T5 = {"d_model": 48, "d_kv": 8, "d_ff": 80, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 1, "relative_attention_max_distance": 40}
FLAN = {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BART = {"d_model": 48, "max_position_embeddings": LENGTH, "encoder_layers": 2, "decoder_layers": 3}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 80}
MARIAN = {**BART, "activation_function": "swish", "scale_embedding": True}
MARIAN |= dict.fromkeys(["pad_token_id", "decoder_start_token_id"], VOCABULARY - 1)
YARN = {"factor": 4.0, "original_max_position_embeddings": 18}


def rope(kind, **settings):
    return {**DENSE, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def long_rope(count, **settings):
    factors = {"short_factor": [1 + i / 2 for i in range(count)], "long_factor": [9.0] * count}
    lengths = {"original_max_position_embeddings": LENGTH, "max_position_embeddings": 400}
    return rope("longrope", **factors, **settings) | lengths


CASES = {
    "llama": DENSE,
    "llama tied": {**DENSE, **BIASES, "tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama gelu": {**DENSE, "hidden_act": "gelu", "num_key_value_heads": 1},
    "llama quick_gelu": {**DENSE, "hidden_act": "quick_gelu"},
    "llama gelu_fast": {**DENSE, "hidden_act": "gelu_fast"},
    "llama linear": rope("linear", factor=4.0),
    "llama dynamic": rope("dynamic", factor=4.0),
    "llama yarn": rope("yarn", **YARN),
    "llama yarn mscale": rope("yarn", **YARN, mscale=3.0, mscale_all_dim=0.5, truncate=False),
    "qwen3 yarn attn_factor": rope("yarn", **YARN, attn_factor=0.8782488562869419),
    "llama longrope": long_rope(6),
    "llama 3": rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "mistral": {**WINDOW, "head_dim": 16},
    "mistral one key head": {**WINDOW, "num_key_value_heads": 1},
    "mistral without a window": {**DENSE, "sliding_window": None},
    "qwen2": DENSE,
    "qwen2 window": QWEN_WINDOW,
    "qwen3": {**QWEN_WINDOW, "head_dim": 16, "attention_bias": True},
    "granite": {**GRANITE, **BIASES},
    "granitemoehybrid": {**GRANITE4, "tie_word_embeddings": True},
    "granitemoehybrid no positions": {**GRANITE4, "position_embedding_type": None},
    "gemma": {**DENSE, "head_dim": 16, "num_key_value_heads": 1},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA3, "num_key_value_heads": 1},
    "gemma3": {
        "text_config": {**GEMMA3, "vocab_size": VOCABULARY, "rope_scaling": LINEAR},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "phi3": WINDOW,
    "phi3 longrope": long_rope(6),
    "phi3 partial": {**long_rope(3, partial_rotary_factor=0.5), "tie_word_embeddings": True},
    "smollm3": {**DENSE, "no_rope_layer_interval": 2},
    "smollm3 window": {**WINDOW, "use_sliding_window": True, "no_rope_layers": [0, 1, 0]},
    "gpt2": GPT2,
    "gpt2 untied": {**GPT2, "tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    "t5": T5,
    "t5 flan": {**FLAN, "num_decoder_layers": 3},
    "mt5": T5,
    "bart": BART,
    "bart scaled": {**BART, "scale_embedding": True, "tie_word_embeddings": False},
    "marian": MARIAN,
    "m2m_100": BART,
}


def build(case, folder, tokenizer, **changes):
    """Save the model, and give it as transformers reads it back."""
    family = case.split()[0]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    settings = json.loads(json.dumps(({} if family == "gemma3" else ids) | CASES[case] | changes))
    config = transformers.AutoConfig.for_model(family, **settings)
    model = kind_of(config).from_config(config)
    # As initialized, norms are all ones, biases zero and attention even, which would hide faults.
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "embed_positions" not in name or family == "bart":
            weight.data = torch.randn(weight.shape) * 0.15 + ("norm" in name or "ln_" in name) / 2
    if family in ("bart", "marian"):
        model.final_logits_bias.normal_()[0, -1] = -100  # Marian's padding is never generated
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return reread(folder)


def kind_of(config):
    pair = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if pair else transformers.AutoModelForCausalLM


def reread(folder):
    kind = kind_of(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plan_of(folder, **changes):
    return direct.plan(json.loads((folder / "config.json").read_text()) | changes, False)


def convert(folder, tokenizer, quantization="float32"):
    """As the worker does it, less the seconds that it takes to start."""
    plan, checkpoint = plan_of(folder), direct.Checkpoint(folder)
    plan.check(checkpoint)
    output = folder / quantization
    output.mkdir(exist_ok=True)
    direct.write(plan, checkpoint, tokenizer, output, quantization, progress=False)
    return output


IDS = np.random.default_rng(0).integers(3, VOCABULARY - 1, LENGTH).tolist()


def expected(model, ids, source=IDS):
    """The log-prob of each token that is predicted."""
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([source]), labels=torch.tensor([ids])).logits[0]
        else:
            logits, ids = model(torch.tensor([ids])).logits[0], ids[1:]
    return logits.log_softmax(-1)[range(len(ids)), ids].numpy()


class Engine:
    def __init__(self, folder):
        (path,) = folder.glob("*vocabulary.json")
        self.tokens = np.array(json.loads(path.read_text()), object)
        self.pair = path.name.startswith("shared")
        kind = ctranslate2.Translator if self.pair else ctranslate2.Generator
        self.engine = kind(str(folder), intra_threads=1)

    def score(self, ids):
        sides = [[list(self.tokens[side])] for side in ([IDS, ids] if self.pair else [ids])]
        return np.array(self.engine.score_batch(*sides)[0].log_probs[: len(ids)])

    def generate(self, prompts, count, cached=()):
        """Each row's steps."""
        rows, steps = [list(self.tokens[p]) for p in prompts], [[] for _ in prompts]
        options = {"max_length": count, "return_scores": True, "beam_size": 1, "end_token": []}
        options["callback"] = lambda step: steps[step.batch_id].append(step)
        if self.pair:
            self.engine.translate_batch(
                rows,
                max_decoding_length=options.pop("max_length"),
                min_decoding_length=0,
                **options,
            )
        else:
            options["static_prompt"] = list(self.tokens[list(cached)])
            self.engine.generate_batch(rows, include_prompt_in_result=False, **options)
        return steps


def assert_equal(model, folder):
    """In one pass, then step by step: in a ragged batch, and after a cached prefix."""
    engine = Engine(folder)
    assert engine.score(IDS[:-1]) == pytest.approx(expected(model, IDS[:-1]), abs=5e-4)
    for start in (0,) if engine.pair else (0, 5, 30, 30):
        prompts = [IDS[start : start + 20], IDS[start : start + 15]]
        count = LENGTH - (0 if engine.pair else start + 25)
        for prompt, steps in zip(
            prompts, engine.generate(prompts, count, IDS[:start]), strict=True
        ):
            reply = [step.token_id for step in steps]
            whole = reply if engine.pair else IDS[:start] + prompt + reply
            assert len(reply) > 8
            right = expected(model, whole, prompt)[-len(reply) :]
            assert [step.log_prob for step in steps] == pytest.approx(right, abs=5e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_family_equals_transformers_over_its_whole_context(case, tmp_path, tokenizer):
    model = build(case, tmp_path, tokenizer)
    assert plan_of(tmp_path).context_length == (None if "t5" in case else LENGTH)
    assert_equal(model, convert(tmp_path, tokenizer))
    error = Engine(convert(tmp_path, tokenizer, "int8")).score(IDS[1:]) - expected(model, IDS[1:])
    assert 0 < np.abs(error).mean() < 0.15


def test_past_where_the_engine_rebuilds_its_rotations(tmp_path, tokenizer):
    """That is at 2,048 positions, and it then chooses between LongRoPE's two sets of factors."""
    lengths = {"original_max_position_embeddings": 2100, "max_position_embeddings": 9000}
    model = build("phi3 partial", tmp_path, tokenizer, sliding_window=2047, **lengths)
    engine, ids = Engine(convert(tmp_path, tokenizer)), (IDS * 29)[:2040]
    (steps,) = engine.generate([ids[2000:]], 60, cached=ids[:2000])
    right = expected(model, ids + [step.token_id for step in steps])
    assert [step.log_prob for step in steps] == pytest.approx(right[-60:], abs=1e-3)
    assert engine.score(ids[:50]) == pytest.approx(right[:49], abs=1e-3)


def test_every_family_has_a_case():
    assert {case.split()[0] for case in CASES} == set(direct.FAMILIES)


def rewrite_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change(config)))


def without(config, names):
    return {name: value for name, value in config.items() if name not in names.split()}


NEWER = "rope_parameters layer_types _sliding_window_pattern"
# How the Hub's copies, most of which transformers 4 wrote, say the same things.
OLDER = {
    "llama linear": lambda c: (
        without(c, "rope_parameters head_dim tie_word_embeddings hidden_act rms_norm_eps")
        | {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}
    ),
    "mistral": lambda c: c | {"layer_types": ["sliding_attention", *["full_attention"] * 2]},
    "qwen2 window": lambda c: without(c, NEWER),
    "granitemoehybrid": lambda c: without(c, NEWER) | {"layer_types": ["attention"] * 3},
    "gemma": lambda c: without(c, NEWER) | {"hidden_act": "gelu"},
    "gemma2": lambda c: without(c, f"{NEWER} final_logit_softcapping tie_word_embeddings"),
    "gemma3_text": lambda c: (
        without(c, NEWER)
        | {"rope_local_base_freq": 100, "rope_scaling": LINEAR, "sliding_window_pattern": 3}
    ),
    "gemma3": lambda c: c | {"text_config": without(c["text_config"], f"{NEWER} rms_norm_eps")},
    "phi3 partial": lambda c: (
        without(c, NEWER)
        | {"partial_rotary_factor": 0.5, "full_attn_mod": 1, "lm_head_bias": False}
        | {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3], "long_factor": [4, 5, 6]}}
    ),
    "smollm3": lambda c: without(c, f"{NEWER} no_rope_layers tie_word_embeddings"),
    "t5": lambda c: without(
        c, "scale_decoder_outputs dense_act_fn is_gated_act num_decoder_layers"
    ),
}


@pytest.mark.parametrize("case", OLDER)
def test_older_configurations(case, tmp_path, tokenizer):
    build(case, tmp_path, tokenizer)
    rewrite_config(tmp_path, OLDER[case])
    right = expected(reread(tmp_path), IDS)
    assert Engine(convert(tmp_path, tokenizer)).score(IDS) == pytest.approx(right, abs=5e-4)


@pytest.mark.parametrize(
    ("case", "limit"),
    [("mistral", None), ("llama dynamic", LENGTH), ("phi3 longrope", LENGTH), ("gpt2", LENGTH)],
)
def test_where_a_context_must_end(case, limit):
    config = {"model_type": case.split()[0], "vocab_size": 9, **CASES[case]}
    assert direct.plan(config, False).context_limit == limit


@pytest.mark.parametrize(("dtype", "case"), [("bfloat16", "llama tied"), ("float16", "gpt2")])
def test_shards_in_half_precision(dtype, case, tmp_path, tokenizer):
    model = build(case, tmp_path / "whole", tokenizer).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    right = expected(reread(tmp_path), IDS)
    assert Engine(convert(tmp_path, tokenizer)).score(IDS) == pytest.approx(right, abs=5e-4)


@pytest.mark.parametrize("form", ["zip", "before zip", "shards"])
@pytest.mark.parametrize("case", ["marian", "m2m_100"])
def test_torch_s_own_format(case, form, tmp_path, tokenizer):
    model = build(case, tmp_path, tokenizer)
    whole = (convert(tmp_path, tokenizer) / "model.bin").stat().st_size
    assert whole < 1.2 * (tmp_path / "model.safetensors").stat().st_size  # one table, not three
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()
    name = "model.encoder.layers.0.fc1.weight"  # as a view into a larger, transposed storage
    state[name] = torch.cat([state[name].T, state[name].T * 2])[48:].div_(2).T
    if form == "shards":
        index = {name: f"part{len(name) % 2}.bin" for name in state}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
        for shard in set(index.values()):
            torch.save({k: v for k, v in state.items() if index[k] == shard}, tmp_path / shard)
    else:
        path = tmp_path / "pytorch_model.bin"
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    folder = convert(tmp_path, tokenizer)
    assert (folder / "model.bin").stat().st_size == whole
    assert Engine(folder).score(IDS[1:]) == pytest.approx(expected(model, IDS[1:]), abs=5e-4)

    path = max(tmp_path.glob("*.bin"))
    for size in (path.stat().st_size - 50, 700, 0):
        os.truncate(path, size)
        with pytest.raises(ModelLoadError, match="damaged or incomplete"):
            direct.Checkpoint(tmp_path)


def test_a_start_token_outside_the_vocabulary(tmp_path, tokenizer):
    build("t5", tmp_path, tokenizer)
    with pytest.raises(direct.NotUnderstood, match="decoder_start_token_id"):
        plan_of(tmp_path, decoder_start_token_id=-1).check(direct.Checkpoint(tmp_path))


def test_a_pickle_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Marker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(direct.NotUnderstood, match=r"more than plain weights: .*mkdir"):
        direct.Checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 4}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4, "novel": 1}}, "novel"),
        ({"rope_scaling": {"rope_type": "linear"}}, "no factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"hidden_size": "64"}, "hidden_size to '64'"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "bidirectional"),
        ({"num_hidden_layers": 1}, "no place for its tensor layers.1"),
        ({"attention_bias": True}, "no tensor layers.0.self_attn.q_proj.bias"),
        ({"intermediate_size": 100}, "gate_proj.weight is not as"),
    ],
)
def test_what_is_not_understood_is_named(source, change, named):
    with pytest.raises(direct.NotUnderstood, match=named):
        plan_of(source, **change).check(direct.Checkpoint(source))


@pytest.mark.parametrize("family", direct.FAMILIES)
def test_every_family_is_an_allow_list(family):
    settings = next(CASES[case] for case in CASES if case.split()[0] == family)

    def plan(**more):
        text = settings.get("text_config", settings) | {"vocab_size": VOCABULARY, **more}
        given = {"text_config": text} if "text_config" in settings else text
        return direct.plan({"model_type": family, **given}, False)

    assert plan(novel=None, num_beams=4).stack.layers
    with pytest.raises(direct.NotUnderstood, match="sets novel"):
        plan(novel=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["mamba", "attention", "mamba"]}, "Mamba layers"),
        ({"layer_types": None}, "Mamba layers"),
        ({"num_local_experts": 62}, "experts"),
    ],
)
def test_granite_that_is_not_dense_is_refused(change, named):
    with pytest.raises(ModelLoadError, match=f"This Granite has {named}"):
        direct.plan({"model_type": "granitemoehybrid", **GRANITE4, **change}, False)


@pytest.mark.parametrize("kind", ["int8_float16", "int8_bfloat16", "float16", "bfloat16"])
@pytest.mark.parametrize("case", ["llama yarn", "marian"])
def test_other_types_stay_close(case, kind, tmp_path, tokenizer):
    model = build(case, tmp_path, tokenizer)
    folder = convert(tmp_path, tokenizer, kind)
    sizes = [path.stat().st_size for path in (folder / "model.bin", tmp_path / "model.safetensors")]
    assert sizes[0] < 0.6 * sizes[1]
    assert 0 < np.abs(Engine(folder).score(IDS[1:]) - expected(model, IDS[1:])).mean() < 0.15


def test_int8_neighbours_cannot_overflow_a_16_bit_sum(tmp_path, tokenizer):
    data = (convert(write_tiny(tmp_path), tokenizer, "int8") / "model.bin").read_bytes()
    name = b"decoder/projection/weight\0"
    start = data.index(name) + len(name) + 14  # its rank, two sizes, type and length
    pairs = np.frombuffer(data, np.int8, VOCABULARY * 64, start).astype(int).reshape(-1, 2)
    largest = max(pairs.clip(min=0).sum(-1).max(), -pairs.clip(max=0).sum(-1).min())
    assert 127 <= largest < 2**15 / 255
