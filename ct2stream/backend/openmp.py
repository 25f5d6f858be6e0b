"""A call's threads. OpenMP's count can be set only from the worker that it applies to."""

from typing import Any

from threadpoolctl import ThreadpoolController


class OpenMP:
    """The OpenMP runtimes in this process. With torch there are two, and either may be in use."""

    def __init__(self) -> None:
        self._runtimes: list[Any] = ThreadpoolController().select(user_api="openmp").lib_controllers

    def __bool__(self) -> bool:
        return bool(self._runtimes)

    def set_threads(self, count: int, idle: bool = False) -> None:
        """`idle` says that this worker has no more use for its helper threads just now."""
        for runtime in self._runtimes:
            runtime.set_num_threads(count)
            # libgomp stops spinning at barriers once it has more threads than cores, idle ones too.
            # That is wanted while this call runs beside another's prefill, and not once it ends.
            if (
                idle
                and runtime.prefix == "libgomp"
                and hasattr(runtime.dynlib, "omp_pause_resource_all")
            ):
                runtime.dynlib.omp_pause_resource_all(1)
