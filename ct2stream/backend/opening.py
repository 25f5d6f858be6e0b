"""Loading a model into CTranslate2: on which device, and with how many workers and threads."""

import logging
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from threadpoolctl import ThreadpoolController

from ct2stream.config import ModelKind
from ct2stream.errors import ModelLoadError
from ct2stream.host import free_memory
from ct2stream.native.accelerator import find_accelerator, is_expected
from ct2stream.native.step import Step

logger = logging.getLogger("ct2stream")

# A row cannot join a running call, so a new request needs a spare worker. Workers share weights.
_SPARE_WORKERS = 4
_MOST_BUSY_WORKERS = 12
_GPU_ENCODERS = 2  # one worker computes while the other's hidden states are pooled
_ALLOCATOR = "CT2_CPU_ALLOCATOR_CACHE_MB"
_MOST_ALLOCATOR_MB, _ACCELERATED_ALLOCATOR_MB = 1024, 256
_importing = threading.Lock()


@dataclass(frozen=True, slots=True)
class Engines:
    """A model's CTranslate2 objects: one per device, because each caches its own static prompts."""

    each: list[Any]
    cores: int = 0  # unknown for a wrapped engine
    # The process's OpenMP runtimes. If torch is imported there are two, and either may be in use.
    openmp: Sequence[Any] = ()
    owned: bool = False
    accelerated: bool = False
    step: Step | None = None  # describes the next call, for the continuous runner
    on_cpu: bool = True

    def set_threads(self, count: int) -> None:
        """Call this from a callback, because only a worker can set its own OpenMP thread count."""
        for runtime in self.openmp:
            runtime.set_num_threads(count)

    def rest(self) -> None:
        """From a call's last callback, give the worker all the cores and end its OpenMP threads."""
        self.set_threads(self.cores)
        # libgomp stops spinning at barriers when it has more threads than cores, even idle ones.
        # That helps while calls overlap, but it would slow down a later call that runs alone.
        for runtime in self.openmp:
            if runtime.prefix == "libgomp" and hasattr(runtime.dynlib, "omp_pause_resource_all"):
                runtime.dynlib.omp_pause_resource_all(1)

    def close(self) -> None:
        # A wrapped engine may be busy with its owner's calls for ever.
        self.wait(math.inf if self.owned else 0.5)
        while self.each:
            engine = self.each.pop()
            if self.owned:
                engine.unload_model()

    def wait(self, timeout: float = math.inf) -> None:
        """Wait until CTranslate2 has released every callback. Exiting sooner aborts the process."""
        deadline = time.monotonic() + timeout
        while any(e.num_active_batches for e in self.each) and time.monotonic() < deadline:
            time.sleep(0.001)


def on_host(storage: Any) -> Any:
    """Copy a tensor from a GPU to host memory, in float32."""
    import ctranslate2

    return storage.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)


def _try_out(engines: Engines, kind: ModelKind | Literal["encoder"], token: str) -> None:
    """Make a minimal call, because a device may load a model that it cannot run."""

    def on_step(_: Any) -> bool:
        engines.rest()
        return True

    for engine in engines.each:
        if kind == "encoder":
            engine.forward_batch([[0]])
        elif kind == "decoder":
            engine.generate_batch(
                [[token, token]], include_prompt_in_result=False, max_length=1, callback=on_step
            )
        else:
            engine.translate_batch(
                [[token]],
                target_prefix=[[token]],
                min_decoding_length=0,
                max_decoding_length=1,
                beam_size=1,
                callback=on_step,
            )


def _import_engine(copies_cache: bool) -> Any:
    """Import CTranslate2, and have it reuse freed buffers, which saves page faults on long rows.

    It reads the variable only on import. So the variable is set for the import alone, which keeps
    it from child processes. A value that the user has set is left as it is.
    """
    with _importing:
        ours = _ALLOCATOR not in os.environ and "ctranslate2" not in sys.modules
        if ours:
            accelerated = _ACCELERATED_ALLOCATOR_MB if copies_cache else 0
            most = accelerated if is_expected() else _MOST_ALLOCATOR_MB
            os.environ[_ALLOCATOR] = str(min(most, free_memory() // 8 // 2**20))
        try:
            import ctranslate2
        finally:
            if ours:
                del os.environ[_ALLOCATOR]
    return ctranslate2


def open_engines(
    path: Path,
    *,
    kind: ModelKind | Literal["encoder"],
    paged: bool = False,
    causal: bool = False,
    warm_up_token: str = "",
    device: str,
    indexes: Sequence[int],
    compute_type: str,
    threads: int,
) -> Engines:
    """Load the model on each device, and check that it runs.

    `paged` says that the model supports a paged KV cache. With the accelerator, each call is then
    one step. `causal` says that an encoder is stored as a decoder, as Qwen3-Embedding is.
    """
    ctranslate2 = _import_engine(copies_cache=kind != "encoder" and not paged)

    def open_on(device: str) -> Engines:
        on_cpu = device == "cpu"
        if on_cpu and list(indexes) != [0]:
            raise ValueError("device_index chooses GPUs, and this model would run on the CPU.")
        # On other processors, CTranslate2 multiplies with Ruy, which does not use OpenMP.
        x86 = platform.machine().lower() in ("x86_64", "amd64")
        openmp: Sequence[Any] = ()
        if on_cpu and x86:
            openmp = ThreadpoolController().select(user_api="openmp").lib_controllers
        accelerator = find_accelerator(ctranslate2) if on_cpu else None
        cores = threads if openmp else len(indexes)
        step = Step() if accelerator and paged else None
        engines = Engines([], cores, openmp, True, bool(accelerator), step, on_cpu)
        busy = min(threads, _MOST_BUSY_WORKERS) if openmp else 1
        if kind == "encoder":
            name = "Generator" if causal else "Encoder"
            workers, each = threads if on_cpu else _GPU_ENCODERS, 1
        else:
            name = "Generator" if kind == "decoder" else "Translator"
            workers, each = 1 if step else busy + _SPARE_WORKERS, threads
        try:
            with accelerator.adopting(step) if accelerator else nullcontext():
                engines.each.extend(
                    getattr(ctranslate2, name)(
                        str(path),
                        device,
                        device_index=index,
                        compute_type=compute_type,
                        inter_threads=workers,
                        intra_threads=each,
                        max_queued_batches=-1,
                    )
                    for index in indexes
                )
            if step is None:
                _try_out(engines, kind, warm_up_token)
        except Exception as error:
            engines.wait()
            raise ModelLoadError(
                f"CTranslate2 cannot run {path} on {device}: {error}. Check device, "
                "device_index and compute_type, and that there is memory for the model."
            ) from error
        how = f"accelerated with {accelerator.instructions}" if accelerator else "not accelerated"
        logger.info("The model runs on %s, %s.", "the CPU" if on_cpu else device, how)
        return engines

    if device != "auto":
        return open_on(device)
    if ctranslate2.get_cuda_device_count():
        try:
            return open_on("cuda")
        except ModelLoadError as error:
            if list(indexes) != [0]:
                raise
            logger.warning(
                "Using the CPU, because the GPU failed (device='cpu' skips this trial): %s",
                error.__cause__,
            )
    return open_on("cpu")
