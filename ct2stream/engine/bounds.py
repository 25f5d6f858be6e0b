"""The limits that a caller can set, and what they come to for one model on this machine."""

from dataclasses import dataclass

from ct2stream.backend.backend import Backend
from ct2stream.host import free_memory
from ct2stream.options import check_integer, check_number
from ct2stream.scheduling.planner import Limits

_MB = 2**20
_GPU_BATCH_MB = 4096  # the engine cannot say what is free
LEAST_CACHE_MB, _MOST_CACHE_MB = 1024, 4096


def entry_mb(backend: Backend) -> float:
    """What a token of the prefix cache takes: half a running row's, which is copied as it grows."""
    return backend.facts.bytes_per_token / _MB / (2 if backend.owned else 1)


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

    def limits(self, backend: Backend) -> Limits:
        if self.batch_memory_mb is not None:
            memory = self.batch_memory_mb * _MB
        else:
            memory = free_memory() / 2 if backend.on_cpu else _GPU_BATCH_MB * _MB
        return Limits(
            backend.replicas,
            backend.cores,
            self.max_batch_size,
            memory,
            backend.facts.encoder_decoder,
            backend.devices,
            backend.has_idler,
        )

    def cache_capacity(self, backend: Backend) -> int:
        """In tokens."""
        facts, size = backend.facts, self.prefix_cache_mb
        if facts.encoder_decoder or not facts.caches_prefixes or not backend.knows_cache:
            return 0
        if size is None:
            share = free_memory() / 8 / _MB if backend.on_cpu else 0
            size = min(max(share, LEAST_CACHE_MB), _MOST_CACHE_MB)
        return int(size / entry_mb(backend))
