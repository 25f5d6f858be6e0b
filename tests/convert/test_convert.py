"""Conversion, the cache, and folders that other tools wrote."""

import hashlib
import json
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import ctranslate2
import numpy as np
import psutil
import pytest
import safetensors.numpy

import ct2stream
from ct2stream import ModelLoadError, convert_model
from ct2stream.convert import cache as cache_module
from tests.commands import on_terminal
from tests.helpers import COMMAND, ROOT, ids, run, started, wait_for
from tests.tiny import TEMPLATE, write_tiny, write_tiny_adapter
from tests.tiny_encoders import WIDTH, write_json, write_modules, write_tiny_encoder

pytestmark = pytest.mark.usefixtures("converting_process")


@pytest.fixture
def own_cache(tmp_path, monkeypatch, tiny):
    monkeypatch.setenv("CT2STREAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def no_torch(tmp_path):
    """The environment of a base install."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    return {"PYTHONPATH": tmp_path}


def scores(folder, prompt=None):
    """Log-probs from the plain engine."""
    tokens = json.loads((folder / "vocabulary.json").read_text())
    engine = ctranslate2.Generator(str(folder), intra_threads=1)
    return np.array(engine.score_batch([[tokens[i] for i in prompt or ids(200)]])[0].log_probs)


def test_the_folder_is_self_contained(source, tmp_path, load, alone):
    copy = shutil.copytree(source, tmp_path / "source")
    folder = convert_model(copy, tmp_path / "out", quantization="float32")
    shutil.rmtree(copy)
    manifest = json.loads((folder / "ct2stream.json").read_text())
    assert (manifest["format"], manifest["source"], manifest["converter"]) == (
        1,
        str(copy),
        "direct",
    )
    assert manifest["versions"]["ctranslate2"] == ctranslate2.__version__
    model = load(folder.rename(tmp_path / "moved"))
    assert model.context_length == 1024 and model.chat("Hi", max_tokens=2).result().text
    assert model.generate(ids(9), max_tokens=9).result().token_ids == alone(ids(9), 9)


def test_what_is_not_understood_goes_to_the_official_converter(tmp_path, tiny, no_torch):
    source = write_tiny(tmp_path / "in", some_new_setting=3)
    refused = run(*COMMAND, "convert", source, env=no_torch)
    assert refused.returncode == 1 and "some_new_setting" in refused.stderr
    assert "pip install torch" in refused.stderr
    folder = convert_model(source, quantization="float32")
    assert json.loads((folder / "ct2stream.json").read_text())["converter"] == "official"
    assert scores(folder) == pytest.approx(scores(tiny), abs=1e-3)


def test_remote_code_runs_only_when_trusted(tmp_path):
    mark = tmp_path / "ran"
    source = write_tiny(tmp_path / "in", auto_map={"AutoConfig": "custom.Config"})
    code = f"open({str(mark)!r}, 'w')\nfrom transformers import LlamaConfig\n"
    code += "class Config(LlamaConfig): pass\n"
    (source / "custom.py").write_text(code)
    convert_model(source, tmp_path / "a")
    assert not mark.exists()
    with pytest.raises(ModelLoadError, match="trust_remote_code=True"):
        convert_model(write_tiny(tmp_path / "mpt", model_type="mpt"))
    arguments = [source, "--output", tmp_path / "b", "--trust-remote-code"]
    run(*COMMAND, "convert", *arguments, env={"HF_MODULES_CACHE": tmp_path / "modules"})
    assert mark.exists()


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("model.safetensors", 9000, "damaged or incomplete"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", 20, "damaged or incomplete"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", 900, "Cannot load the tokenizer"),
    ],
)
def test_a_damaged_source(source, tmp_path, own_cache, name, size, cause):
    path = shutil.copytree(source, tmp_path / "in") / name
    path.unlink() if size is None else os.truncate(path, size)
    with pytest.raises(ModelLoadError, match=cause):
        ct2stream.load_sync(path.parent)
    assert list(own_cache.iterdir()) == []


@pytest.mark.parametrize(
    "name", ["model.bin", "vocabulary.json", "tokenizer.json", "ct2stream.json", "config.json"]
)
def test_a_damaged_conversion(tiny, tmp_path, name):
    path = shutil.copytree(tiny, tmp_path / "in") / name
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ModelLoadError, match=r"convert the model again|files are all there"):
        ct2stream.load_sync(path.parent)


def test_a_later_format_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "in")
    (folder / "ct2stream.json").write_text('{"format": 2}')
    with pytest.raises(ModelLoadError, match="Upgrade"):
        ct2stream.load_sync(folder)


def test_a_full_disk(source, tmp_path):
    done = run(
        "sh",
        "-c",
        'ulimit -f 64; exec "$@"',
        "-",
        *COMMAND,
        "convert",
        source,
        "--output",
        tmp_path / "out",
    )
    assert done.returncode == 1 and "disk is full" in done.stderr and "Free some" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def official(source, tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("official")
    ctranslate2.converters.TransformersConverter(str(source)).convert(str(folder), force=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "bos_token": "<|im_start|>"}))
    return folder


def test_the_official_tool_s_folder_loads(official, source, load, alone, tmp_path):
    with pytest.raises(ModelLoadError, match="tokenizer="):
        load(official)
    model = load(official, tokenizer=source)
    assert model.generate(ids(9), max_tokens=9).result().token_ids == alone(ids(9), 9)
    with pytest.raises(ModelLoadError, match="does not match the vocabulary"):
        load(official, tokenizer=write_tiny(tmp_path, topic="specialnames"))


def test_a_source_with_no_tokenizer_takes_the_one_given(
    source, tokenizer, load, alone, tmp_path, monkeypatch
):
    def reply(given):
        model = load(folder, tokenizer=given, quantization="float32")
        return model.generate(ids(9), max_tokens=9).result().token_ids

    folder = shutil.copytree(source, tmp_path / "in", ignore=shutil.ignore_patterns("tokenizer*"))
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"eos_token_id": tokenizer.eos_token_id})
    with pytest.raises(ModelLoadError, match=r"has no tokenizer.*tokenizer="):
        reply(None)
    reply(write_tiny(tmp_path / "other", topic="specialnames"))  # a mistake is not cached for good
    assert reply(tokenizer.backend_tokenizer) == alone(ids(9), 9)
    entry = convert_model(folder, quantization="float32")
    assert json.loads((entry / "config.json").read_text())["eos_token"] == tokenizer.eos_token
    assert reply(tokenizer) == alone(ids(9), 9)
    monkeypatch.setattr(cache_module, "run_job", None)
    assert reply(str(source)) == alone(ids(9), 9)
    with pytest.raises(ModelLoadError, match="carries no tokenizer"):
        reply(None)


def write_rich(folder):
    """Shards under names of their own, a second chat template, and files that nobody needs."""
    weights = safetensors.numpy.load_file(write_tiny(folder, template=None) / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    shards = {name: f"part[{i % 2}].safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        part = {name: weights[name] for name in weights if shards[name] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    texts = {
        "model.safetensors.index.json": json.dumps({"weight_map": shards}),
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": "Tools: " + TEMPLATE,
        "generation_config.json": '{"do_sample": true}',
        "eval_results.json": "[1]",
        "onnx/export.json": "[2]",
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_gguf(folder):
    """Such a repository often has a config.json, and a folder for each type."""
    (folder / "Q4_K_M").mkdir(parents=True)
    (folder / "Q4_K_M/model.gguf").write_bytes(b"GGUF")
    write_json(folder / "config.json", {"model_type": "llama"})
    return folder


DENSE_MODULES = [
    ("Pooling", {"embedding_dimension": WIDTH}),
    ("Dense", {"in_features": WIDTH, "out_features": 5}),
    ("Normalize", None),
]


class Fetched(list):
    """The names of the files that were served. Those in `failing` get a 503."""

    failing = ()


@pytest.fixture
def hub(source, official, tmp_path, own_cache, monkeypatch):
    """A stand-in for the Hub on the loopback interface."""
    fetched, commit = Fetched(), "a" * 40
    repos = {
        "plain": source,
        "ct2": official,
        "bert": write_tiny(tmp_path / "b", model_type="modernbert"),
        "dense": write_tiny_encoder(tmp_path / "d", modules=DENSE_MODULES),
        "pooled": write_modules(write_tiny(tmp_path / "p"), [("Pooling", None)]),
        "olmo": write_tiny(tmp_path / "o", model_type="olmo2"),
        "granite": write_tiny(tmp_path / "g", model_type="granite", some_new_setting=3),
        "relu2": write_tiny(tmp_path / "r", hidden_act="relu2"),
        "yarn": write_tiny(tmp_path / "y", rope_scaling={"type": "yarn", "factor": 4, "new": 1}),
        "gemma4": write_tiny(tmp_path / "e", model_type="gemma4_text", num_kv_shared_layers=1),
        "rich": write_rich(tmp_path / "rich"),
        "gguf": write_gguf(tmp_path / "gguf"),
        "bnb": write_tiny(tmp_path / "bnb", quantization_config={"quant_method": "bitsandbytes"}),
        "lora": write_tiny_adapter(tmp_path / "lora", "test/plain", revision="v1"),
        "tuned": write_tiny_adapter(tmp_path / "tuned", "test/pooled"),
        "dora": write_tiny_adapter(tmp_path / "dora", "test/plain", use_dora=True),
        "qlora": write_tiny_adapter(tmp_path / "qlora", "test/bnb"),
        "orphan": write_tiny_adapter(tmp_path / "orphan", "test/missing"),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name, _, rest = path.partition("/test/")[2].partition("/")
            status, headers, body = 200, {"X-Repo-Commit": commit}, b"{}"
            if name == "unlisted":
                status = 404 if rest.startswith("tree/") else 200
                body = json.dumps({"id": f"test/{name}", "sha": commit}).encode()
            elif name not in repos:
                status = 403 if name == "gated" else 404
                headers = {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}
            elif rest.startswith("resolve/"):
                file = repos[name] / unquote(rest.split("/", 2)[2])
                if file.relative_to(repos[name]).as_posix() in fetched.failing:
                    status = 503
                elif file.is_file():
                    fetched.append(file.name)
                    body = file.read_bytes()
                    headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
                else:
                    status, headers["X-Error-Code"] = 404, "EntryNotFound"
            elif rest.startswith("tree/") and rest.count("/") > 1:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            else:
                paths = (p for p in repos[name].rglob("*") if p.is_file())
                sizes = {p.relative_to(repos[name]).as_posix(): p.stat().st_size for p in paths}
                files = [
                    {"type": "file", "path": n, "rfilename": n, "oid": commit, "size": size}
                    for n, size in sizes.items()
                ]
                info = {"id": f"test/{name}", "sha": commit, "siblings": files}
                body = json.dumps(files if rest.startswith("tree/") else info).encode()
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        (tmp_path / "site").mkdir()  # the Hub's client waits 23 seconds over its retries
        (tmp_path / "site/sitecustomize.py").write_text(
            "import time; sleep = time.sleep; time.sleep = lambda s: sleep(min(s, 0.02))"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
        yield fetched
        server.shutdown()


@pytest.mark.parametrize("name", ["plain", "ct2"])
def test_a_hub_model_is_fetched_once(hub, name, load, source, alone, monkeypatch):
    options = {"quantization": "float32", "tokenizer": source}
    model = load(f"test/{name}", **options)
    assert model.generate(ids(9), max_tokens=9).result().token_ids == alone(ids(9), 9)
    assert [(m.source, m.revision) for m in ct2stream.cached_models()] == [
        (f"test/{name}", "a" * 40)
    ]
    monkeypatch.setattr(cache_module, "run_job", None)  # the only way to the network
    assert load(f"test/{name}", **options).context_length >= 1024


def test_an_encoder_s_modules_are_fetched_but_not_for_the_wrong_function(hub):
    with pytest.raises(ct2stream.ModelKindError, match=r"ct2stream\.load_encoder"):
        ct2stream.load_sync("test/dense")
    with pytest.raises(ct2stream.ModelKindError, match=r"ct2stream\.load\."):
        ct2stream.load_encoder_sync("test/plain")
    assert "model.safetensors" not in hub
    with ct2stream.load_encoder_sync("test/dense", progress=False) as encoder:
        assert encoder.embed("some words").shape == (5,)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test/bert", "model_type modernbert,.*These work:.*gpt2.*llama"),
        ("test/olmo", "model_type olmo2,.*across all heads"),
        ("test/granite", "cannot be converted: .*some_new_setting"),
        ("test/relu2", "the activation relu2"),
        ("test/yarn", "sets new, and .* no yarn RoPE scaling"),
        ("test/gguf", "is in GGUF"),
        ("test/dora", "sets use_dora"),
        ("test/qlora", "test/bnb is a quantized copy.*set base_model_name_or_path"),
        ("test/orphan", "needs its base model.*no Hub model named test/missing.*set base_model"),
        ("test/gemma4", "has embeddings for each layer and layers that share keys and values"),
        ("test/gated", "is gated. Accept its terms"),
        ("test/unlisted", "answered with status 404.*mirror"),
        ("test/missing", "no folder and no Hub model"),
        ("./not/a/folder", "neither a folder nor a Hub id"),
    ],
)
def test_refusals_come_before_any_weights(hub, name, cause):
    with pytest.raises(ModelLoadError, match=cause):
        ct2stream.load_sync(name)
    assert "model.safetensors" not in hub


def test_gguf_is_refused_with_what_to_give_instead(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_gguf(tmp_path / "gguf")
    names = ["model.gguf", "a/b/Model.GGUF", "owner/repo:Q4_K_M", "hf.co/owner/repo:UD-IQ2_M"]
    for name in [*names, folder, folder / "Q4_K_M/model.gguf"]:
        with pytest.raises(ModelLoadError, match=r"GGUF, which .* not read.*Hugging Face model"):
            ct2stream.load_sync(name)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    assert ct2stream.verify_model(convert_model(folder))


def test_an_adapter_and_its_base_s_revision_come_from_the_hub(hub, source, tmp_path):
    folder = convert_model("test/lora", quantization="float32")
    assert (tmp_path / "hf/hub/models--test--plain/refs/v1").exists()
    base = json.loads((folder / "ct2stream.json").read_text())["base"]
    assert (base["source"], base["revision"]) == ("test/plain", "a" * 40)
    local = convert_model(write_tiny_adapter(tmp_path / "local", source), quantization="float32")
    assert scores(folder).tolist() == scores(local).tolist()


def test_a_download_shows_one_bar_for_each_part_and_a_warm_cache_none(hub):
    def bars(name):
        """The last state of each line, but for the conversion's own bar."""
        lines = on_terminal("convert", name, "--force").read().split("\r\n")
        shown = [line.split("\r")[-1] for line in lines if "|" in line and "layer" not in line]
        return [re.sub(r"\|.*", "", line) for line in shown]

    assert bars("test/rich") == ["test/rich: 100%"]
    assert bars("test/rich") == []
    assert bars("test/dense") == 2 * ["test/dense: 100%"]  # the layers, then the Dense module


def test_offline(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelLoadError, match="not cached, and the Hub cannot be reached"):
        ct2stream.load_sync("test/plain")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("dense", "modules.json"),
        ("pooled", "modules.json"),
        ("tuned", "modules.json"),
        ("dense", "1_Pooling/config.json"),
        ("rich", "generation_config.json"),
        ("rich", "additional_chat_templates/tool_use.jinja"),
        ("rich", "model.safetensors.index.json"),
    ],
)
def test_a_file_that_fails_to_come_is_not_taken_for_absent(hub, name, file):
    hub.failing = [file]
    with pytest.raises(ModelLoadError, match="status 503"):
        convert_model(f"test/{name}")
    assert ct2stream.cached_models() == []


def test_nor_is_a_file_of_a_tokenizer_that_is_named(hub, official):
    hub.failing = ["chat_template.jinja"]
    done = run(*COMMAND, "generate", official, "--tokenizer", "test/rich", "Hi")
    assert done.returncode == 1 and "The chat_template.jinja of test/rich" in done.stderr
    offline = run(
        *COMMAND, "generate", official, "--tokenizer", "test/rich", "Hi", env={"HF_HUB_OFFLINE": 1}
    )
    assert "chat_template.jinja" not in offline.stderr


def test_offline_with_only_what_transformers_has_fetched(hub, tmp_path, monkeypatch):
    program = """if True:
        from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
        for kind, name in [(AutoModel, "test/dense"), (AutoModelForCausalLM, "test/plain")]:
            kind.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    """
    run(sys.executable, "-c", program, check=True)
    for listings in tmp_path.glob("hf/hub/*/trees"):  # not every version keeps them
        shutil.rmtree(listings)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelLoadError, match=r"The modules\.json of test/dense is not cached"):
        convert_model("test/dense")
    assert (convert_model("test/plain") / "tokenizer.json").is_file()


def test_an_entry_that_may_lack_a_file_is_made_again(hub, tmp_path, monkeypatch, caplog):
    def dimensions():
        with ct2stream.load_encoder_sync("test/dense") as encoder:
            return len(encoder.embed("some words"))

    # As an earlier release made it, when modules.json had not come.
    entry = convert_model("test/dense")
    manifest = json.loads((entry / "ct2stream.json").read_text())
    convert_model(write_tiny_encoder(tmp_path / "bare"), entry, force=True)
    bare = json.loads((entry / "ct2stream.json").read_text())
    del manifest["complete"]
    manifest |= {name: bare[name] for name in ("files", "sha256")}
    (entry / "ct2stream.json").write_text(json.dumps(manifest))
    shutil.rmtree(tmp_path / "hf")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert dimensions() == WIDTH and "failed to download" in caplog.text
    assert ct2stream.verify_model(entry)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    caplog.clear()
    assert dimensions() == 5
    monkeypatch.setattr(cache_module, "run_job", None)
    assert dimensions() == 5 and not caplog.text


def test_shards_and_templates_are_fetched_and_then_serve_offline(hub, tiny, tmp_path, monkeypatch):
    folder = convert_model("test/rich", quantization="float32")
    assert scores(folder).tolist() == scores(tiny).tolist()
    assert not {"export.json", "model-00001-of-00001.safetensors"} & set(hub)
    template = "additional_chat_templates/tool_use.jinja"
    assert (folder / template).read_text() == "Tools: " + TEMPLATE

    (snapshot,) = tmp_path.glob("hf/hub/*/snapshots/*")
    (snapshot / "eval_results.json").unlink()  # transformers would not have fetched it
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    again = convert_model("test/rich", tmp_path / "again", quantization="float32")
    assert scores(again).tolist() == scores(tiny).tolist() and (again / template).exists()
    (snapshot / "part[1].safetensors").unlink()
    with pytest.raises(ModelLoadError, match=r"not cached|damaged or incomplete"):
        convert_model("test/rich")


@pytest.mark.parametrize(
    "option",
    [
        {"trust_remote_code": "false"},
        {"trust_remote_code": 1},
        {"progress": "no"},
        {"revision": 2},
        {"force": "false"},
    ],
)
def test_an_option_of_the_wrong_type(source, option, own_cache):
    for function in (convert_model, ct2stream.load_sync):
        with pytest.raises(TypeError, match=next(iter(option))):
            function(source, **option)
    assert not own_cache.exists()


def test_verify_finds_damage_that_loading_cannot(source, tiny, own_cache, tmp_path):
    good, bad = (shutil.copytree(tiny, own_cache / name) for name in ("good", "bad"))
    with (bad / "model.bin").open("r+b") as file:
        file.seek(20_000)  # in the embeddings
        file.write(bytes(4096))
    done = run(*COMMAND, "models", "--verify")
    assert done.returncode == 1 and done.stdout.endswith("\ngood: ok\n")
    assert done.stdout.startswith(f"bad: FAILED: {bad / 'model.bin'} is damaged")
    assert run(*COMMAND, "models", "--verify", "good", tiny).returncode == 0
    assert ct2stream.verify_model(good) is True
    (good / "tokenizer.json").unlink()
    with pytest.raises(ModelLoadError, match=r"tokenizer\.json is damaged"):
        ct2stream.verify_model(good)
    with pytest.raises(ModelLoadError, match="not a converted model"):
        ct2stream.verify_model(source)


def test_the_worker_waits_on_no_pipe(source, tmp_path):
    """On Windows that would hang the import of native libraries."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, select, sys\n"
        "def note(event, args):\n"
        "    if event == 'import' and args[0] == 'numpy' and sys.flags.safe_path:\n"
        "        print('at its end:', select.select([0], [], [], 60)[0] and os.read(0, 1),\n"
        "              file=sys.stderr)\n"
        "sys.addaudithook(note)\n"
    )
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = run(*COMMAND, "convert", source, "--output", tmp_path / "out", env=path)
    assert done.returncode == 0 and "at its end: b''" in done.stderr


def test_two_processes_share_one_conversion(source, own_cache):
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: run(*COMMAND, "convert", source), range(2)))
    assert both[0].stdout == both[1].stdout == f"{next(own_cache.iterdir())}\n"
    assert sum("Converting" in done.stderr for done in both) == 1


def test_a_kill_leaves_nothing_that_loads(source, own_cache):
    with started(*COMMAND, "convert", source) as process:
        assert "Converting" in process.stderr.readline()
        (worker,) = psutil.Process(process.pid).children()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert ct2stream.cached_models() == [] and list(own_cache.iterdir())
    folder = convert_model(source)
    assert list(own_cache.iterdir()) == [folder]


def test_a_changed_source_or_a_damaged_entry_is_converted_again(tmp_path, own_cache):
    source = write_tiny(tmp_path / "in")
    first = scores(convert_model(source))
    write_tiny(source, seed=1)
    folder = convert_model(source)
    second = scores(folder)
    os.truncate(folder / "model.bin", 99)
    assert scores(convert_model(source)).tolist() == second.tolist() != first.tolist()

    listing = run(*COMMAND, "models").stdout
    assert folder.name in listing and str(source) in listing
    assert run(*COMMAND, "models", "remove", "../..").returncode == 1
    assert "Removed" in run(*COMMAND, "models", "remove", folder.name).stdout
    assert run(*COMMAND, "models").stdout == "The cache is empty.\n"


def test_an_output_folder_is_overwritten_only_by_force_and_only_if_a_model(source, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ModelLoadError, match="never overwritten"):
        convert_model(source, tmp_path, force=True)
    folder = shutil.copytree(tiny, tmp_path / "model")
    shutil.copy(tmp_path / "notes.txt", folder)
    with pytest.raises(ModelLoadError, match="--force"):
        convert_model(source, folder)
    broken = write_tiny(tmp_path / "broken")
    weights = safetensors.numpy.load_file(broken / "model.safetensors")
    weights["model.norm.weight"][0] = np.nan
    safetensors.numpy.save_file(weights, broken / "model.safetensors")
    with pytest.raises(ModelLoadError, match="not finite"):
        convert_model(broken, folder, force=True)
    assert scores(folder).tolist() == scores(tiny).tolist()
    convert_model(source, folder, force=True)
    assert json.loads((folder / "ct2stream.json").read_text())["quantization"] == "int8"
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_folder_that_only_has_a_vocabulary_is_not_a_model(source, tmp_path):
    (tmp_path / "vocabulary.txt").write_text("my words")
    with pytest.raises(ModelLoadError, match="never overwritten"):
        convert_model(source, tmp_path, force=True)


def test_streaming_never_imports_torch(tiny):
    program = "import ct2stream, sys; ct2stream.load_sync(sys.argv[1]).chat('Hi').result()"
    done = run(sys.executable, "-c", f"{program}; print('torch' in sys.modules)", tiny)
    assert (done.stdout, done.stderr) == ("False\n", "")
