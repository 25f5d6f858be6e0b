"""Two replicas on a real local Ray, from the sample config."""

import asyncio
import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from ct2stream.server.affinity import session_of
from ct2stream.server.ray import build_app
from tests.helpers import PATIENCE, ROOT, free_port, ids, wait_for
from tests.wire import CHAT, HI


def built(**args):
    """The deployment that holds the model, and the options that it loads it with."""
    deployment = build_app({"model": "m", **args})._bound_deployment
    if deployment.name == "ct2stream-router":
        deployment = deployment.init_args[0]._bound_deployment
    return deployment, deployment.init_args[1]


def test_arguments():
    deployment, _ = built(autoscaling={"max_replicas": 4}, num_cpus=3)
    assert deployment.max_ongoing_requests > 1024 and deployment.ray_actor_options["num_cpus"] == 3
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.max_replicas, scaling.target_ongoing_requests) == (4, 16)
    with pytest.raises(TypeError, match="'replica'"):
        built(replica=2)
    with pytest.raises(ValueError, match="not both"):
        built(replicas=2, autoscaling={})
    for args in ({}, {"replicas": 2, "routing": "load"}):
        assert build_app({"model": "m", **args})._bound_deployment.name == "ct2stream"


def test_replicas_are_added_for_whole_batches_and_finish_their_replies_before_they_go():
    config = built(replicas="auto")[0]._deployment_config
    scaling = config.autoscaling_config
    assert (scaling.max_replicas, scaling.get_target_ongoing_requests()) == (100, 16)
    assert config.graceful_shutdown_timeout_s == 3600
    for replicas in (1, 2):  # the second is behind the router
        ingress = build_app({"model": "m", "replicas": replicas})._bound_deployment
        assert ingress._deployment_config.graceful_shutdown_timeout_s == 3600


def test_text_from_the_command_line_is_read_as_its_type():
    texts = {"trust_remote_code": "false", "speculate": "True", "threads": "3", "revision": "123"}
    deployment, options = built(**texts, replicas="2", defaults="{max_tokens: 9}", api_key="007")
    assert [options[name] for name in texts] == [False, True, 3, "123"]
    assert deployment.num_replicas == 2
    assert deployment.init_args[2] == {"defaults": {"max_tokens": 9}, "api_key": "007"}
    for name, value in [("trust_remote_code", "nope"), ("progress", 1), ("threads", True)]:
        with pytest.raises(TypeError, match=name):
            built(**{name: value})


def test_it_takes_the_commands_list_of_models():
    for given in (["org/a", "b=org/c"], "[org/a, b=org/c]"):
        assert built(model=given)[0].init_args[0] == {"org/a": "org/a", "b": "org/c"}
    assert built(name="mine")[0].init_args[0] == {"mine": "m"}


def test_a_replica_without_a_gpu_uses_the_cpu():
    assert built()[1]["device"] == built(num_gpus=0, device="auto")[1]["device"] == "cpu"
    assert "device" not in built(num_gpus=0.5)[1]


@pytest.mark.parametrize("routing", ["load", "conversation"])
def test_a_replica_is_as_healthy_as_its_model(spied, routing):
    check_health, (model, _) = built(routing=routing)[0].func_or_class.check_health, spied()
    replica = SimpleNamespace(_models={"m": model})
    asyncio.run(check_health(replica))
    asyncio.run(model.aclose())
    with pytest.raises(RuntimeError, match="closed"):
        asyncio.run(check_health(replica))


def test_every_turn_of_a_conversation_names_one_session():
    def session(**body):
        return session_of(json.dumps(body).encode())

    system, parts = {"role": "system", "content": "Be brief."}, [{"type": "text", "text": "Hi"}]
    later = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Yes?"}, *HI]
    assert session(messages=[system, *HI]) == session(messages=[system, *later])
    assert session(input="Hi") == session(input=later) != session(input="Ho")
    assert session(input="Hi", prompt_cache_key="a") == session(input="Ho", prompt_cache_key="a")
    for body in (b"", b"[]", b"[" * 10**5, b'{"prompt": "a"}', b'{"messages": [1]}'):
        assert session_of(body) is None


@pytest.fixture
def http(tiny, monkeypatch):
    # On a busy machine Ray's proxy needs more than the 15 seconds that it is given to start.
    monkeypatch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", str(PATIENCE))
    config = ServeDeploySchema(**yaml.safe_load((ROOT / "examples/ray_serve.yaml").read_text()))
    args = {**config.applications[0].args, "model": str(tiny), "context_length": 600_000}
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        local = {"_node_ip_address": "127.0.0.1", "_temp_dir": folder, "include_dashboard": False}
        ray.init("local", num_cpus=2, object_store_memory=10**8, **local)
        try:
            serve.start(http_options={"host": config.http_options.host, "port": port})
            serve.run(build_app(args))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as client:
                yield client
        finally:
            serve.shutdown()
            ray.shutdown()


@pytest.mark.timeout(600)  # on a busy machine, Ray takes minutes to start
def test_two_replicas(http, alone, tokenizer):
    def streamed(_=None):
        body = {"prompt": ids(9), "max_tokens": 50, "stream": True}
        lines = http.post("/v1/completions", json=body).text.split("\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def replicas():
        """Each one's metrics, told apart by when they were made."""
        found = {}
        while len(found) < 2:
            lines = [line.split() for line in http.get("/metrics").text.splitlines()]
            values = {line[0].partition("{")[0][10:]: line[1] for line in lines if line[0] != "#"}
            found[values["e2e_request_latency_seconds_created"]] = values
        return [{name: float(value) for name, value in found[k].items()} for k in sorted(found)]

    def running():
        return sum(one["num_requests_running"] for one in replicas())

    def counts():
        return [one["request_prompt_tokens_count"] for one in replicas()]

    def reaches_both(request, wanted):
        """Ray passes over a replica that is slow to answer, so a burst may need repeating."""
        before = counts()
        with ThreadPoolExecutor(24) as pool:
            assert set(pool.map(request, range(24))) == {wanted}
        return all(now > then for then, now in zip(before, counts(), strict=True))

    expected = tokenizer.decode(alone(ids(9), 50))
    assert any(reaches_both(streamed, expected) for _ in range(4))

    def turn(number, tokens=1):
        body = {"messages": HI + [{"role": "assistant", "content": "Yes?"}, *HI] * number}
        return http.post(CHAT, json={**body, "max_tokens": tokens})

    before = counts()
    (request_id,) = list(map(turn, range(12))).pop().headers.get_list("x-request-id")
    assert request_id
    assert sorted(now - then for then, now in zip(before, counts(), strict=True)) == [0, 12]
    # These open alike, but cannot be one conversation.
    assert any(reaches_both(lambda _: turn(0, 200).status_code, 200) for _ in range(4))
    assert http.post(CHAT, content=b" " * 2**22).status_code == 413

    body = {"prompt": ids(9), "max_tokens": 500_000, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        assert len(list(itertools.islice(lines, 4))) == 4 and running() == 1
    wait_for(lambda: running() == 0)

    ours = psutil.Process().children(recursive=True)
    victim = next(process for process in ours if "".join(process.cmdline()).endswith(":ct2stream"))
    victim.kill()
    victim.wait(PATIENCE)
    assert [streamed() for _ in range(8)] == [expected] * 8
