"""The limits that a caller can set, and their defaults on this machine."""

from dataclasses import dataclass

from ct2stream.options import check_integer, check_number

MB = 2**20
SHORT = 256  # the most tokens in a request that counts as short
_GPU_BATCH_MB = 4096  # a fixed default, since CTranslate2 cannot report a GPU's free memory
LEAST_CACHE_MB, _MOST_CACHE_MB = 1024, 4096


def always_runs(length: int, running: list[int]) -> bool:
    """Whether a request is exempt from the memory limit, as one short and one long one are."""
    if length <= SHORT:
        return all(other > SHORT for other in running)
    return len(running) <= 1 and all(other <= SHORT for other in running)


@dataclass(frozen=True, slots=True)
class Bounds:
    max_batch_size: int = 32
    max_queue: int = 1024
    prefix_cache_mb: float | None = None
    batch_memory_mb: float | None = None

    def __post_init__(self) -> None:
        check_integer("max_batch_size", self.max_batch_size, 1)
        check_integer("max_queue", self.max_queue, 1)
        for name in ("prefix_cache_mb", "batch_memory_mb"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))

    def memory(self, on_cpu: bool, free: float, models: int = 1) -> tuple[float, float]:
        """Return the bytes for running requests and for the cache. `models` share the defaults."""
        batch = free / 2 / MB if on_cpu else _GPU_BATCH_MB
        cache = min(max(free / 8 / MB if on_cpu else 0, LEAST_CACHE_MB), _MOST_CACHE_MB)
        return (
            MB * (batch / models if self.batch_memory_mb is None else self.batch_memory_mb),
            MB * (cache / models if self.prefix_cache_mb is None else self.prefix_cache_mb),
        )
