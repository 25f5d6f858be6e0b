"""Prometheus metrics. They have vLLM's names under our prefix, so its dashboards carry over."""

from collections.abc import Iterator, Mapping
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

import ct2stream
from ct2stream.server.catalog import Served

_PREFIX = "ct2stream:"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(5) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "Time from a request to its first token.",
    "request_queue_time_seconds": "Time that a request waited in the queue.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "Time from a request to its end.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a reply.",
}
_FROM_STATS = (
    (GaugeMetricFamily, "num_requests_running", "running", "Requests that are running."),
    (GaugeMetricFamily, "num_requests_waiting", "waiting", "Requests in the queue."),
    (CounterMetricFamily, "prompt_tokens", "prompt_tokens", "Prompt tokens received."),
    (CounterMetricFamily, "generation_tokens", "generated_tokens", "Tokens generated."),
    (CounterMetricFamily, "prefix_cache_queries", "prompt_tokens", "Prompt tokens looked up."),
    (CounterMetricFamily, "prefix_cache_hits", "cached_tokens", "Prompt tokens found cached."),
    (CounterMetricFamily, "num_preemptions", "preemptions", "Pre-emptions of requests."),
    (CounterMetricFamily, "recomputed_tokens", "recomputed_tokens", "Tokens computed again."),
)


class Metrics:
    """Each app has its own registry, so that one process can run several apps."""

    def __init__(self, models: Mapping[str, Served]) -> None:
        self._models = models
        registry = self._registry = CollectorRegistry()
        registry.register(self)

        def counter(metric: str, label: str, about: str) -> Counter:
            return Counter(_PREFIX + metric, about, ["model_name", label], registry=registry)

        self._finished = counter("request_success", "finished_reason", "Requests with a result.")
        self._failed = counter("request_failure", "error", "Requests that ended with an error.")
        self._http_errors = counter("http_errors", "status", "Error responses and error events.")
        self._histograms = {
            metric: Histogram(
                _PREFIX + metric,
                about,
                ["model_name"],
                registry=registry,
                buckets=_SECONDS if metric.endswith("seconds") else _TOKENS,
            )
            for metric, about in _HISTOGRAMS.items()
        }
        for histogram, name in product(self._histograms.values(), models):
            histogram.labels(name)  # this exports it before the first request

    def count_http_error(self, name: str | None, status: int) -> None:
        """If no model was chosen yet, the error counts for the only model, or has an empty name."""
        only = next(iter(self._models)) if len(self._models) == 1 else ""
        self._http_errors.labels(name or only, status).inc()

    def observe_encoding(self, name: str, outcome: tuple[int, float] | ct2stream.Error) -> None:
        """Count an HTTP request to an encoder. `outcome` is (tokens, seconds), or an error."""
        if isinstance(outcome, ct2stream.Error):
            return self.observe(name, outcome)
        self._finished.labels(name, "stop").inc()
        self._histograms["request_prompt_tokens"].labels(name).observe(outcome[0])
        self._histograms["e2e_request_latency_seconds"].labels(name).observe(outcome[1])

    def observe(self, name: str, result: ct2stream.Result | ct2stream.Error) -> None:
        """Count one of the model's requests, whoever made it. Any thread may call this."""
        if isinstance(result, ct2stream.Error):
            self._failed.labels(name, type(result).__name__).inc()
            return
        cancelled = result.finish_reason == "cancelled"
        self._finished.labels(name, "abort" if cancelled else result.finish_reason).inc()
        timings, tokens = result.timings, result.usage.completion_tokens
        values = {
            "time_to_first_token_seconds": timings.first_token,
            "request_queue_time_seconds": timings.started,
            "e2e_request_latency_seconds": timings.finished,
            "request_prompt_tokens": result.usage.prompt_tokens,
            "request_generation_tokens": tokens,
        }
        if timings.first_token is not None and tokens > 1:
            decoding = timings.finished - timings.first_token
            values["request_time_per_output_token_seconds"] = decoding / (tokens - 1)
        for metric, value in values.items():
            if value is not None:
                self._histograms[metric].labels(name).observe(value)

    def collect(self) -> Iterator[Metric]:
        stats = {name: model.stats() for name, model in self._models.items()}
        for kind, metric, field, about in _FROM_STATS:
            family = kind(_PREFIX + metric, about, labels=["model_name"])
            for name, counts in stats.items():
                family.add_metric([name], getattr(counts, field))
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)
