"""What programs written against earlier releases rely on. Things may be added, but none may go."""

import dataclasses
import inspect
import pkgutil

import httpx
import pytest

import ct2stream.testing
from ct2stream.cli import build_parser
from ct2stream.server import create_app
from tests.helpers import PATIENCE, serving

RELEASED_NAMES = """
    Batch CachedModel Chunk ClosedError ContextLengthError Error GenerationError LoadOptions Model
    ModelLoadError NgramCorpus Options OverloadedError PromptError Result Stats Stream SyncBatch
    SyncModel SyncStream TextDecoder Timings Usage cached_models convert_model load load_sync
    remove_cached_model wrap
"""
# To export a name is to promise to keep it.
ADDED_NAMES = """
Flaw SyncTranslation Translation TranslationResult split_sentences
Encoder EncoderOptions ModelKindError SyncEncoder load_encoder load_encoder_sync
ConstraintError Event ReasoningDelta ReplyParser TextDelta ToolCall ToolCallDelta verify_model
wrap_sync Quantization Score ScoreOptions
"""

_MODEL = """
def generate(self, prompt, **options): ...
def generate_batch(self, prompts, **options): ...
def chat(self, messages, *, template_args=None, truncate=None, **options): ...
def chat_batch(self, conversations, *, template_args=None, truncate=None, **options): ...
def count_tokens(self, text_or_messages, *, template_args=None): ...
def token_bytes(self, token_id): ...
def stats(self): ...
def list_corpora(self): ...
def remove_corpus(self, name): ...
"""
_STREAM = """
def cancel(self): ...
def chunks(self): ...
def steps(self): ...
"""
_BATCH = """
def cancel(self): ...
def completed(self): ...
"""
SIGNATURES = {
    "ct2stream": """
def load(source, **options): ...
def load_sync(source, **options): ...
def wrap(
    engine, tokenizer, *, context_length=None, end_tokens=None, max_batch_size=32, max_queue=1024,
    prefix_cache_mb=1024, batch_memory_mb=None,
): ...
def convert_model(
    source, output_dir=None, *, quantization=None, revision=None, force=False,
    trust_remote_code=False, progress=True,
): ...
def cached_models(): ...
def remove_cached_model(name): ...
def ContextLengthError(prompt_tokens, context_length, estimated=False): ...
def NgramCorpus(max_tokens=1_000_000, *, learn_tokens=0): ...
def TextDecoder(
    tokenizer, *, prompt_ids=(), stop=(), boundary="word", skip_special_tokens=True
): ...
""",
    "ct2stream:Model": f"""{_MODEL}
async def prefill(self, text_or_messages, *, template_args=None): ...
async def add_corpus(self, name, texts): ...
async def aclose(self, drain=0): ...
""",
    "ct2stream:SyncModel": f"""{_MODEL}
def prefill(self, text_or_messages, *, template_args=None): ...
def add_corpus(self, name, texts): ...
def close(self, drain=0): ...
""",
    "ct2stream:Stream": f"{_STREAM}async def result(self): ...",
    "ct2stream:SyncStream": f"{_STREAM}def result(self): ...",
    "ct2stream:Batch": f"{_BATCH}async def results(self, return_exceptions=False): ...",
    "ct2stream:SyncBatch": f"{_BATCH}def results(self, return_exceptions=False): ...",
    "ct2stream:TextDecoder": """
def push(self, token_id): ...
def flush(self): ...
""",
    "ct2stream:NgramCorpus": """
def add(self, name, documents): ...
def remove(self, name): ...
def sizes(self): ...
def learn(self, reply): ...
def matcher(self): ...
""",
    "ct2stream.server": """
def create_app(model, *, name="ct2stream", api_key=None, cors_origins=()): ...
""",
    "ct2stream.server.ray": "def build_app(args): ...",
    "ct2stream.cli": "def main(): ...",
}
ATTRIBUTES = {
    "Model": "accelerated closed context_length __aenter__ __aexit__",
    "SyncModel": "accelerated closed context_length __enter__ __exit__",
    "Stream": "text __aiter__ __anext__ __aenter__ __aexit__",
    "SyncStream": "text __iter__ __next__ __enter__ __exit__",
    "Batch": "__getitem__ __len__ __aiter__ __anext__ __aenter__ __aexit__",
    "SyncBatch": "__getitem__ __len__ __iter__ __next__ __enter__ __exit__",
    "TextDecoder": "stopped stop_string",
}
FIELDS = {
    "CachedModel": "name path source revision quantization size",
    "Chunk": "text token_ids logprobs",
    "Result": "text token_ids logprobs finish_reason stop_string usage timings",
    "Stats": """waiting running prompt_tokens generated_tokens engine_calls cached_tokens
        prefix_cache_hits prefix_cache_entries prefix_cache_mb""",
    "Timings": "started first_token finished",
    "Usage": """prompt_tokens completion_tokens cached_tokens accepted_prediction_tokens
        rejected_prediction_tokens""",
}
OPTIONS = {
    "Options": """max_tokens min_tokens temperature top_p top_k repetition_penalty
        no_repeat_ngram_size stop stop_token_ids seed logprobs boundary skip_special_tokens priority
        prediction target_prefix source_lang target_lang""",
    "LoadOptions": """device device_index quantization compute_type revision tokenizer
        context_length trust_remote_code progress threads max_batch_size max_queue prefix_cache_mb
        batch_memory_mb speculate""",
}

_CONVERTING = "--quantization int8 --revision main --trust-remote-code"
_LOADING = f"""{_CONVERTING} --device cpu --device-index 0,1 --compute-type int8 --tokenizer T
    --context-length 9 --threads 1 --max-batch-size 2 --max-queue 3 --prefix-cache-mb 0.5
    --batch-memory-mb 0.5 --speculate"""
_SAMPLING = """--max-tokens 9 --min-tokens 1 --temperature 0.5 --top-p 0.5 --top-k 4 --seed 1
    --repetition-penalty 1.5 --no-repeat-ngram-size 2 --stop-token-ids 13,198 --boundary token
    --prediction P --target-prefix P --source-lang en --target-lang de --stop a --stop b"""
COMMAND_LINES = [
    f"generate M a --chat b --system S --json --logprobs {_SAMPLING} {_LOADING}",
    "generate M --input - --format text",
    "generate M --input F --format jsonl",
    "generate M --input F --format csv --template T --output O --resume",
    "chat",
    f"chat M --system S {_SAMPLING} {_LOADING}",
    f"""serve M --host ::1 --port 0 --name N --api-key K --cors-origin A --cors-origin B
        --drain 0.5 --corpus A --corpus B {_LOADING}""",
    f"convert M --output D --force {_CONVERTING}",
    "models",
    "models list",
    "models remove A B",
]
METRICS = """
    num_requests_running num_requests_waiting prompt_tokens_total generation_tokens_total
    prefix_cache_queries_total prefix_cache_hits_total request_success_total
    time_to_first_token_seconds request_queue_time_seconds request_time_per_output_token_seconds
    e2e_request_latency_seconds request_prompt_tokens request_generation_tokens
"""


def test_the_exported_names_are_exactly_these():
    assert sorted(ct2stream.__all__) == sorted((RELEASED_NAMES + ADDED_NAMES).split())
    assert all(hasattr(ct2stream, name) for name in [*ct2stream.__all__, "__version__"])
    doubles = "ScriptedModel ScriptedRequest SyncScriptedModel scripted scripted_sync"
    assert ct2stream.testing.__all__ == doubles.split()


def assert_takes_every_call(released, now):
    """Each argument keeps its place, its name and its default, and new ones are optional."""
    old, new = inspect.signature(released), inspect.signature(now)
    name = released.__name__
    assert inspect.iscoroutinefunction(now) == inspect.iscoroutinefunction(released), name
    named = [p for p in old.parameters.values() if p.kind is not p.VAR_KEYWORD]
    in_order = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
    assert list(new.bind_partial(*in_order).arguments) == in_order, name
    new.bind(**{p.name: None for p in named if p.default is p.empty})
    new.bind(**dict.fromkeys(old.parameters))  # `options` stands for any keyword
    for parameter in named:
        if parameter.default is not parameter.empty and parameter.name in new.parameters:
            assert new.parameters[parameter.name].default == parameter.default, (name, parameter)


@pytest.mark.parametrize("owner", SIGNATURES)
def test_signatures(owner):
    if owner.endswith(".ray"):
        pytest.importorskip("ray")
    released = {}
    exec(SIGNATURES[owner], {}, released)
    for name, function in released.items():
        assert_takes_every_call(function, getattr(pkgutil.resolve_name(owner), name))


@pytest.mark.parametrize(
    "changed",
    [
        lambda b=1, *, a=0, c=2: None,
        lambda a, z=0, b=1, *, c=2: None,
        lambda a, b=1, *, z=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, z: None,
    ],
)
def test_a_broken_signature_is_noticed(changed):
    def released(a, b=1, *, c=2): ...

    assert_takes_every_call(released, lambda a, b=1, y=0, *, z=0, c=2: None)
    with pytest.raises((AssertionError, TypeError)):
        assert_takes_every_call(released, changed)


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_attributes(owner):
    assert set(ATTRIBUTES[owner].split()) <= set(dir(getattr(ct2stream, owner)))


@pytest.mark.parametrize("owner", FIELDS)
def test_fields_keep_their_order_and_new_ones_have_defaults(owner):
    names, kind = FIELDS[owner].split(), getattr(ct2stream, owner)
    value = kind(*range(len(names)))
    assert [getattr(value, name) for name in names] == list(range(len(names)))
    assert [field.name for field in dataclasses.fields(kind)][: len(names)] == names


@pytest.mark.parametrize("owner", OPTIONS)
def test_options(owner):
    assert set(OPTIONS[owner].split()) <= getattr(ct2stream, owner).__optional_keys__


def test_errors_are_caught_as_before():
    errors = [getattr(ct2stream, name) for name in RELEASED_NAMES.split() if "Error" in name]
    assert all(issubclass(error, ct2stream.Error) for error in errors)
    assert issubclass(ct2stream.ContextLengthError, ct2stream.PromptError)
    error = ct2stream.ContextLengthError(9, 8)
    assert (error.prompt_tokens, error.context_length) == (9, 8)


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: " ".join(line.split()[:3]))
def test_command_lines(line):
    args = vars(build_parser().parse_args(line.split()))
    # argparse would also take a flag that is gone for the start of a longer one.
    flags = [word[2:].replace("-", "_") for word in line.split() if word.startswith("--")]
    assert callable(args["run"]) and all(args[flag] is not None for flag in flags)


def test_routes_and_metrics(shared_model):
    app = create_app(shared_model, name="org/tiny")
    with serving(app) as url, httpx.Client(base_url=url, timeout=PATIENCE) as http:
        for path in ["/", "/health", "/v1/models", "/v1/models/org/tiny"]:
            assert http.get(path).status_code == 200, path
        asked = {"prompt": "Hi", "max_tokens": 2}
        assert http.post("/v1/completions", json=asked).json()["object"] == "text_completion"
        asked = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert http.post("/v1/chat/completions", json=asked).json()["object"] == "chat.completion"
        report = http.get("/metrics").text
    assert [name for name in METRICS.split() if f"# TYPE ct2stream:{name} " not in report] == []
