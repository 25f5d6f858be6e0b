"""Two replicas on a real local Ray, from the sample config."""

import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from ct2stream.server.ray import build_app
from tests.helpers import PATIENCE, ROOT, free_port, ids, wait_for


def test_arguments():
    app = build_app({"model": "m", "autoscaling": {"max_replicas": 4}, "num_cpus": 3})
    deployment = app._bound_deployment
    assert deployment.max_ongoing_requests > 1024 and deployment.ray_actor_options["num_cpus"] == 3
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.max_replicas, scaling.target_ongoing_requests) == (4, 16)
    with pytest.raises(TypeError, match="'replica'"):
        build_app({"model": "m", "replica": 2})
    with pytest.raises(ValueError, match="not both"):
        build_app({"model": "m", "replicas": 2, "autoscaling": {}})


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
        return [{name: float(value) for name, value in one.items()} for one in found.values()]

    def running():
        return sum(one["num_requests_running"] for one in replicas())

    expected = tokenizer.decode(alone(ids(9), 50))
    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(streamed, range(24))) == {expected}
    assert all(one["generation_tokens_total"] for one in replicas())

    body = {"prompt": ids(9), "max_tokens": 500_000, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        assert len(list(itertools.islice(lines, 4))) == 4 and running() == 1
    wait_for(lambda: running() == 0)

    ours = psutil.Process().children(recursive=True)
    victim = next(process for process in ours if "ServeReplica" in "".join(process.cmdline()))
    victim.kill()
    victim.wait(PATIENCE)
    assert [streamed() for _ in range(8)] == [expected] * 8
