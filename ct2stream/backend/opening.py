"""Opening the engine: on which device, and with how many workers and threads."""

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

from ct2stream.backend.kinds import KINDS, Rows
from ct2stream.backend.openmp import OpenMP
from ct2stream.config import ModelKind
from ct2stream.errors import ModelLoadError
from ct2stream.host import free_memory
from ct2stream.native.accelerator import find_accelerator, is_expected
from ct2stream.native.step import Step

logger = logging.getLogger("ct2stream")

# A call cannot take in a new row, so a newcomer needs a worker to be spare. They share weights.
_SPARE_WORKERS = 4
_MOST_BUSY_WORKERS = 12
_GPU_ENCODERS = 2  # one computes while the states of the other are pooled
_ALLOCATOR = "CT2_CPU_ALLOCATOR_CACHE_MB"
_MOST_ALLOCATOR_MB, _ACCELERATED_ALLOCATOR_MB = 1024, 256
_importing = threading.Lock()


@dataclass(frozen=True, slots=True)
class Engines:
    """One for each device, so that it is known whose static prompts a call meets."""

    each: list[Any]
    cores: int = 0  # unknown for a wrapped engine
    openmp: OpenMP | None = None  # with none, the engine's threads are left alone
    owned: bool = False
    accelerated: bool = False
    step: Step | None = None  # what the next call computes, if each is one step
    on_cpu: bool = True

    def rest(self) -> None:
        """From a call's last callback: its worker is left with all the cores, and no helpers."""
        if self.openmp:
            self.openmp.set_threads(self.cores, idle=True)

    def close(self) -> None:
        # A wrapped engine may be busy with its owner's calls for ever.
        self.wait(math.inf if self.owned else 0.5)
        while self.each:
            engine = self.each.pop()
            if self.owned:
                engine.unload_model()

    def wait(self, timeout: float = math.inf) -> None:
        """Until the engines have let go of every callback. To exit before that aborts."""
        deadline = time.monotonic() + timeout
        while any(e.num_active_batches for e in self.each) and time.monotonic() < deadline:
            time.sleep(0.001)


def on_host(storage: Any) -> Any:
    """A GPU's tensor, in float32 and in the process's own memory."""
    import ctranslate2

    return storage.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)


def _try_out(engines: Engines, kind: ModelKind | Literal["encoder"], token: str) -> None:
    """Make the least of calls: a device can load a model that it cannot run."""

    def on_step(_: Any) -> bool:
        engines.rest()
        return True

    for engine in engines.each:
        if kind == "encoder":
            engine.forward_batch([[0]])
        else:
            rows = Rows([[token]], [[token]], [], 0, 1)
            KINDS[kind].submit(engine, rows, callback=on_step, beam_size=1)


def _import_engine(copies_cache: bool) -> Any:
    """Have the engine keep the buffers that it frees, which spares long rows their page faults.

    It reads the variable once, on import. So one that the user has set stands, an engine that is
    imported already stays as it is, and no child process inherits ours.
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
    """With the accelerator, each call of a model that can be `paged` is one step.

    A `causal` encoder is a decoder that embeds.
    """
    ctranslate2 = _import_engine(copies_cache=kind != "encoder" and not paged)

    def open_on(device: str) -> Engines:
        on_cpu = device == "cpu"
        if on_cpu and list(indexes) != [0]:
            raise ValueError("device_index chooses GPUs, and this model would run on the CPU.")
        # Elsewhere the engine multiplies matrices with Ruy, whose threads are not OpenMP's.
        x86 = platform.machine().lower() in ("x86_64", "amd64")
        openmp = (OpenMP() or None) if on_cpu and x86 else None
        accelerator = find_accelerator(ctranslate2) if on_cpu else None
        cores = threads if openmp else len(indexes)
        step = Step() if accelerator and paged else None
        engines = Engines([], cores, openmp, True, bool(accelerator), step, on_cpu)
        busy = min(threads, _MOST_BUSY_WORKERS) if openmp else 1
        if kind == "encoder":
            name = "Generator" if causal else "Encoder"
            workers, each = threads if on_cpu else _GPU_ENCODERS, 1
        else:
            name, workers, each = (
                KINDS[kind].engine_class,
                1 if step else busy + _SPARE_WORKERS,
                threads,
            )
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
                f"The engine cannot run {path} on {device}: {error}. Check device, "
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
