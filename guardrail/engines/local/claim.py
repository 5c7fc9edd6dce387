"""A scheduler's KV cache, kept within the memory that it has claimed from the budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

from guardrail.engines.local.budget import CacheBudget, Kept
from guardrail.engines.local.cache import RowCache, Shape
from guardrail.errors import ModelError


class CacheClaim:
    """The cache is a rectangle, so every row is charged for the most tokens that any row may reach.

    With `keep_idle`, a cache that no request uses is kept until the budget needs its memory.
    """

    def __init__(
        self, budget: CacheBudget, bytes_per_token: int, empty: Callable[[], RowCache], keep_idle: bool
    ) -> None:
        self._budget, self._bytes_per_token, self._empty, self._keep_idle = budget, bytes_per_token, empty, keep_idle
        self._idle: Kept[RowCache] = Kept(None)
        self.cache = empty()
        self.width = 0
        """The columns that are claimed."""

    def longest_row(self, context: int) -> int:
        """The most tokens that one request may have when it has the whole budget."""
        widths = range(1, context + 1)
        if longest := bisect_left(widths, True, key=lambda n: self._size(self.cache.shape(1, n)) > self._budget.size):
            return longest
        least = self._size(self.cache.shape(1, 1))
        raise ModelError(f"'kv_cache_size' is {self._budget.size:,} bytes, and this model needs at least {least:,}")

    def grow(self, rows: int, widths: Sequence[int]) -> int:
        """Claims memory for as many more rows as fit, and returns how many. `n + 1` more need `widths[n]` columns."""
        if not widths:
            return 0
        if (idle := self._budget.use(self._idle)) is not None:
            self.cache, self._idle = idle, Kept(None)
        options: list[tuple[int, Shape]] = []
        for count in range(len(widths), 0, -1):
            needed = self.cache.shape(rows + count, widths[count - 1])
            options += [(count, self._with_held(needed)), (count, needed)]  # the first saves a copy
        sizes = [self._size(shape) for _, shape in options]
        granted = self._budget.claim(self, *sizes)
        if granted is None:
            if not rows:
                self.cache = self._empty()
            return 0
        count, shape = options[sizes.index(granted)]
        self._confine(shape)
        return count

    def shrink(self, rows: int, width: int, waiting: bool) -> None:
        """Gives back what these rows don't need, once that is most of it. More rows may be `waiting` to join."""
        if not rows:
            used, self.cache = self.cache, self._empty()
            self._budget.release(self, 0, waiting)
            if self._keep_idle and used.stores:
                self._idle = self._budget.keep(self._size(used.held), lambda: used)
            return
        needed = self.cache.shape(rows, width)
        shape = self._with_held(needed)
        shape = needed if self._size(shape) > 2 * self._size(needed) else shape
        self._confine(shape)
        self._budget.release(self, self._size(shape), waiting)

    def reset(self) -> None:
        self.cache = self._empty()
        self.shrink(0, 0, waiting=False)

    def _confine(self, shape: Shape) -> None:
        self.cache.confine(*shape)
        self.width = shape[1]

    def _with_held(self, shape: Shape) -> Shape:
        rows, width = self.cache.held
        return max(shape[0], rows), max(shape[1], width)

    def _size(self, shape: Shape) -> int:
        return math.prod(shape) * self._bytes_per_token
