"""A Generator or a Translator, and the arguments that it needs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ct2stream.engine.request import Request
from ct2stream.engine.seeding import randomness
from ct2stream.engine.workers import Workers
from ct2stream.facts import Facts


class Backend:
    """`reloadable` is given only for an engine that we own: it says if its files are unchanged."""

    def __init__(
        self,
        workers: Workers,
        facts: Facts,
        cores: int | None = None,
        reloadable: Callable[[], bool] | None = None,
    ) -> None:
        engine = self._engine = workers.engine
        self.workers, self.facts, self._reloadable = workers, facts, reloadable
        self.replicas, self.scales = workers.replicas, workers.scales
        self.on_cpu: bool = engine.device == "cpu"
        self.exact: bool = engine.compute_type == "float32"
        # Whoever made a wrapped engine has given each replica its cores.
        self.cores = cores or (self.replicas if self.on_cpu else len(engine.device_index))

    def generate(
        self, requests: list[Request], cached: int, on_step: Callable[[Any], bool], threads: int
    ) -> None:
        """Make one call and wait for its end. The rows share their first `cached` tokens."""
        first = requests[0]
        settings = first.channel.settings
        sampling = settings.sampling
        least = max(request.min_tokens for request in requests)
        end_ids = first.channel.end_ids if least else self.facts.end_ids
        longest = max(request.channel.tokens_left + len(request.hidden) for request in requests)
        rows = [self._spell(request.ids[cached:]) for request in requests]
        arguments: dict[str, Any] = {
            "asynchronous": True,
            "beam_size": 1,
            "end_token": sorted(end_ids),
            "sampling_temperature": sampling.temperature,
            "sampling_topk": sampling.top_k,
            "sampling_topp": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
            "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
            "return_scores": any(request.channel.settings.logprobs for request in requests),
        }
        if self.facts.encoder_decoder:
            method = self._engine.translate_batch
            arguments.update(
                target_prefix=[self._spell(r.hidden + r.target_prefix) for r in requests],
                max_input_length=0,
                max_decoding_length=longest,
                min_decoding_length=least,
            )
        else:
            method = self._engine.generate_batch
            arguments.update(
                static_prompt=self._spell(first.prompt[:cached]) or None,
                include_prompt_in_result=False,
                max_length=longest,
                min_length=least,
            )
        with nullcontext() if sampling.greedy else randomness(settings.seed):
            if not all(request.channel.done for request in requests):
                self.workers.run(
                    lambda callback: method(rows, callback=callback, **arguments), on_step, threads
                )

    def _spell(self, ids: Sequence[int]) -> list[str]:
        return [self.facts.tokens[i] for i in ids]

    def predict(self, ids: list[int], count: int, threads: int) -> tuple[list[int], list[float]]:
        """The likeliest token, and its log-prob, after each of the last `count` of `ids`."""
        import ctranslate2

        output = self.workers.run_beside(lambda: self._engine.forward_batch([ids]), threads)
        if not self.on_cpu:
            output = output.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)
        logits = np.asarray(output)[0, -count:]
        logprobs = [-math.log(np.exp(row - row.max()).sum()) for row in logits]
        return logits.argmax(axis=1).tolist(), logprobs

    @property
    def can_flush(self) -> bool:
        return self._reloadable is not None and self._reloadable()

    def flush(self) -> None:
        """Drop every cached prefix, in the only way that the engine offers. No call may run."""
        self.workers.release_all(self.cores, math.inf)
        self._engine.unload_model()
        self._engine.load_model()
        self.workers.hold_all()

    def close(self) -> None:
        owned = self._reloadable is not None
        # A wrapped engine may be busy with its owner's calls for ever.
        self.workers.release_all(self.cores, math.inf if owned else 0.5)
        if owned:
            self._engine.unload_model()
        del self._engine, self.workers
