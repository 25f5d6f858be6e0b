"""A call that writes whole replies, on any device."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ct2stream.backend.beams import replay
from ct2stream.backend.kinds import KINDS, Rows
from ct2stream.backend.opening import Engines, on_host
from ct2stream.backend.seeding import Turn, token_seed
from ct2stream.config import ModelConfig
from ct2stream.options import Sampling

_POLL_SECONDS = 1e-3


@dataclass(frozen=True, slots=True)
class Arguments:
    """Of one call, in token ids."""

    prompts: Sequence[Sequence[int]]
    replies: Sequence[Sequence[int]]  # what each row's starts with
    static: int  # tokens at the start of every row, which are computed once
    cache_static: bool  # whether those are looked up in CTranslate2's cache, and put there
    sampling: Sampling
    max_tokens: int
    logits: bool
    device: int
    seed: int | None = None
    position: int = 0  # in the seeded reply, of the first step
    min_tokens: int = 0
    end_ids: Collection[int] = ()
    suppressed: Sequence[int] = ()
    scores: bool = False
    streams_all: bool = False  # a decoder makes a step of each token after the static ones


class Backend:
    def __init__(self, engines: Engines, config: ModelConfig) -> None:
        self.engines, self.config, self.kind = engines, config, KINDS[config.kind]
        self.workers = sum(map(self.kind.workers, engines.each))
        gpus = 0 if engines.on_cpu else len(engines.each[0].device_index)
        # Whoever made a wrapped engine has given each worker its cores.
        self.cores = engines.cores or gpus or self.workers
        # The GPUs of a wrapped engine each have a cache, and nothing tells which a call will get.
        self.knows_cache = gpus <= 1

    def generate(
        self, call: Arguments, on_step: Callable[[Any], bool], unwanted: Callable[[], bool]
    ) -> None:
        """Make one call and wait for its end, unless it is `unwanted` by the time that it can."""
        engine, sampling = self.engines.each[call.device], call.sampling
        turn = None if sampling.greedy else Turn(unwanted)
        seeded, beams = -1, sampling.beam_size > 1

        def seed(step: int) -> None:
            nonlocal seeded
            seeded = step
            if turn:
                turn.take(
                    None if call.seed is None else token_seed(call.seed, call.position + step)
                )

        def callback(step: Any) -> bool:
            is_new = step.step >= seeded
            if is_new and turn:
                turn.release()  # the draw is made, and `on_step` may wait for other calls
            leaves = on_step(step)
            if is_new:
                seed(step.step + 1)
            return leaves

        prompts = list(map(self._spell, call.prompts))
        replies = list(map(self._spell, call.replies))
        static = (prompts[0] + replies[0])[: call.static]
        limits = call.min_tokens, call.max_tokens
        rows = Rows(prompts, replies, static, *limits, call.cache_static, call.streams_all)
        try:
            seed(0)
            # Another user of a wrapped engine may have every worker, and be waiting for the seed.
            while turn and call.seed is not None and self._is_full(engine) and not unwanted():
                turn.release()
                time.sleep(_POLL_SECONDS)
                seed(0)
            if unwanted():
                return
            results = self.kind.submit(
                engine,
                rows,
                **{"return_end_token": True} if beams else {"callback": callback},
                asynchronous=True,
                beam_size=sampling.beam_size,
                end_token=sorted(call.end_ids),
                sampling_temperature=sampling.temperature,
                sampling_topk=sampling.top_k,
                sampling_topp=sampling.top_p,
                repetition_penalty=sampling.repetition_penalty,
                no_repeat_ngram_size=sampling.no_repeat_ngram_size,
                suppress_sequences=[[token] for token in self._spell(call.suppressed)] or None,
                return_scores=call.scores,
                return_logits_vocab=call.logits,
            )
            # Every row ends with the call, and to fetch its failure twice aborts the process.
            if beams:
                replay([one.result().hypotheses[0] for one in results], self._ids, on_step)
            while results and not beams:
                results.pop().result()  # one at a time, as each copies its row's logits
        finally:
            if turn:
                turn.release()

    def array(self, storage: Any) -> NDArray[np.float32]:
        """A step's logits. On the CPU, the array is valid only while `storage` lives."""
        return np.asarray(storage) if self.engines.on_cpu else np.array(on_host(storage))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.config.tokens)}

    def _is_full(self, engine: Any) -> bool:
        return bool(engine.num_active_batches >= self.kind.workers(engine))

    def _spell(self, ids: Sequence[int]) -> list[str]:
        return [self.config.tokens[i] for i in ids]
