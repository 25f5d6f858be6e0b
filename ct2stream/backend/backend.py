"""The batched runner's calls to CTranslate2, which generate whole replies on any device."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ct2stream.backend.opening import Engines, on_host
from ct2stream.backend.seeding import Turn, token_seed
from ct2stream.config import ModelConfig
from ct2stream.options import Sampling

_POLL_SECONDS = 1e-3


@dataclass(frozen=True, slots=True)
class Arguments:
    """The arguments of one call. Tokens are given as ids."""

    prompts: Sequence[Sequence[int]]
    replies: Sequence[Sequence[int]]  # the tokens that each row's reply must start with
    static: int  # the length of the prefix that all rows share, which is computed once
    cache_static: bool  # whether that prefix uses CTranslate2's cache of static prompts
    sampling: Sampling
    max_tokens: int
    logits: bool
    device: int
    seed: int | None = None
    position: int = 0  # the position of the call's first token in a seeded reply
    min_tokens: int = 0
    end_ids: Collection[int] = ()
    suppressed: Sequence[int] = ()
    scores: bool = False
    streams_all: bool = False  # a decoder also streams the prompt that follows the static prefix


class _BeamStep(NamedTuple):
    """The fields of a `GenerationStepResult` that the runner reads."""

    batch_id: int
    step: int
    token: str
    token_id: int
    is_last: bool
    log_prob: None = None


class Backend:
    def __init__(self, engines: Engines, config: ModelConfig) -> None:
        self.engines, self.config, self.is_decoder = engines, config, config.kind == "decoder"
        self.workers = sum(map(self._count_workers, engines.each))
        gpus = 0 if engines.on_cpu else len(engines.each[0].device_index)
        # The owner of a wrapped engine has set its threads, so each worker counts as one core.
        self.cores = engines.cores or gpus or self.workers
        # Each GPU of a wrapped engine has its own cache, and a call may run on any of them.
        self.knows_cache = gpus <= 1

    def generate(
        self, call: Arguments, on_step: Callable[[Any], bool], unwanted: Callable[[], bool]
    ) -> None:
        """Make one call and wait for its end. Skip it if it is `unwanted` before it can start."""
        engine = self.engines.each[call.device]
        turn = None if call.sampling.greedy else Turn(unwanted)
        seeded = -1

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
                turn.release()  # the tokens are sampled, and `on_step` may wait for other calls
            leaves = on_step(step)
            if is_new:
                seed(step.step + 1)
            return leaves

        try:
            seed(0)
            # Another model that wraps this engine may hold every worker while it waits for the
            # seed. Keeping the seed until a worker is free would then be a deadlock.
            while turn and call.seed is not None and self._is_full(engine) and not unwanted():
                turn.release()
                time.sleep(_POLL_SECONDS)
                seed(0)
            if unwanted():
                return
            # All rows share one failure, and fetching it twice aborts the process. So neither
            # branch reads another result after one has raised.
            if call.sampling.beam_size > 1:
                results = self._submit(engine, call, return_end_token=True)
                self._replay([one.result().hypotheses[0] for one in results], on_step)
            else:
                results = self._submit(engine, call, callback=callback)
                while results:
                    results.pop().result()  # one at a time, because each copies its row's logits
        finally:
            if turn:
                turn.release()

    def _submit(self, engine: Any, call: Arguments, **options: Any) -> Any:
        """Start the call, and return a future for each row."""
        sampling = call.sampling
        options.update(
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
        prompts = list(map(self._spell, call.prompts))
        replies = list(map(self._spell, call.replies))
        if not self.is_decoder:
            return engine.translate_batch(
                prompts,
                target_prefix=replies,
                max_input_length=0,
                min_decoding_length=call.min_tokens,
                max_decoding_length=call.max_tokens,
                **options,
            )
        rows = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        static = rows[0][: call.static]
        return engine.generate_batch(
            [tokens[len(static) :] or tokens[-1:] for tokens in rows],
            static_prompt=static or None,
            cache_static_prompt=call.cache_static,
            include_prompt_in_result=call.streams_all,
            min_length=call.min_tokens,
            max_length=call.max_tokens,
            **options,
        )

    def _replay(self, replies: list[list[str]], on_step: Callable[[Any], bool]) -> None:
        """CTranslate2 cannot stream a beam search, so deliver its finished replies as steps."""
        live, step = dict(enumerate(replies)), 0
        while live := {row: reply for row, reply in live.items() if step < len(reply)}:
            for row, reply in list(live.items()):
                token = reply[step]
                if on_step(_BeamStep(row, step, token, self._ids[token], step == len(reply) - 1)):
                    del live[row]
            step += 1

    def array(self, storage: Any) -> NDArray[np.float32]:
        """Return a step's logits. On the CPU, the array is valid only while `storage` lives."""
        return np.asarray(storage) if self.engines.on_cpu else np.array(on_host(storage))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.config.tokens)}

    def _count_workers(self, engine: Any) -> int:
        return int(engine.num_generators if self.is_decoder else engine.num_translators)

    def _is_full(self, engine: Any) -> bool:
        return bool(engine.num_active_batches >= self._count_workers(engine))

    def _spell(self, ids: Sequence[int]) -> list[str]:
        return [self.config.tokens[i] for i in ids]
