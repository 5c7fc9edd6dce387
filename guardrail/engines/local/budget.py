"""The memory that KV caches may take, shared by all the guards on one loaded model."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch
from transformers import PreTrainedModel

T = TypeVar("T")

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for activations, and for the app
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_defaults: WeakKeyDictionary[PreTrainedModel, "CacheBudget"] = WeakKeyDictionary()


@dataclass(eq=False)
class Kept(Generic[T]):
    """Keys and values that only save time. The budget sets `value` to None when it needs their memory."""

    value: T | None


class CacheBudget:
    """Running requests `claim` bytes. What they leave is lent out by `keep`, and taken back oldest first.

    All references are weak, so a guard or a stream that is dropped gives its share back.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._claims: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._kept: WeakKeyDictionary[Kept[object], int] = WeakKeyDictionary()  # the least recently used first
        self._refused: WeakKeyDictionary[object, None] = WeakKeyDictionary()  # the longest waiting first
        self._lock = threading.Lock()

    def claim(self, owner: object, *sizes: int) -> int | None:
        """Makes the first of `sizes` that fits the owner's whole claim, and returns it.

        An owner that is refused goes before all others from then on, so that a busy guard can't starve it.
        """
        with self._lock:
            free = self.size - sum(self._claims.values()) + self._claims.get(owner, 0)
            granted = next((size for size in sizes if size <= free), None)
            if granted is None or next(iter(self._refused), owner) is not owner:
                self._refused.setdefault(owner)
                return None
            self._refused.pop(owner, None)
            self._claims[owner] = granted
            self._evict(0)
            return granted

    def release(self, owner: object, size: int, waiting: bool) -> None:
        """Lowers the owner's claim to `size`. Unless it is still `waiting` for more, it leaves the queue."""
        with self._lock:
            self._claims[owner] = size
            if not waiting:
                self._refused.pop(owner, None)

    def keep(self, size: int, make: Callable[[], T]) -> Kept[T]:
        """Calls `make` only if the claims leave room for its result."""
        with self._lock:
            if size > self.size - sum(self._claims.values()):
                return Kept(None)
            self._evict(size)
            kept = Kept(make())
            self._kept[kept] = size  # type: ignore[index]
            return kept

    def use(self, kept: Kept[T]) -> T | None:
        """The value, if it is still there. It is now the last to be evicted."""
        with self._lock:
            if kept in self._kept:
                self._kept[kept] = self._kept.pop(kept)  # type: ignore[index, arg-type]
            return kept.value

    def forget_claims(self) -> None:
        self._claims.clear()
        self._refused.clear()

    def _evict(self, room: int) -> None:
        excess = sum(self._claims.values()) + sum(self._kept.values()) + room - self.size
        for kept in list(self._kept):
            if excess > 0:
                excess -= self._kept.pop(kept)
                kept.value = None


def default_budget(model: PreTrainedModel, device: torch.device) -> CacheBudget:
    if model not in _defaults:
        _defaults[model] = CacheBudget(int(free_memory(model, device) * _SHARE_OF_FREE_MEMORY))
    return _defaults[model]


def free_memory(model: PreTrainedModel, device: torch.device) -> int:
    """The bytes that are free on the device beside the loaded model."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    memory = psutil.virtual_memory()
    total = memory.total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
            total = min(total, int(limit.read_text()))
    # Weights that are mapped from a file count as available, and aren't resident until they are first read.
    weights = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
    held = max(weights, psutil.Process().memory_info().rss)
    return int(max(min(memory.available, total - held), total // 16))
