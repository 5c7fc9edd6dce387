"""The keys and values of recent prompts, so that a conversation doesn't pay for its history at each turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from guardrail.engines.local.budget import CacheBudget, Kept
from guardrail.engines.local.cache import Columns, RowCache

MAX_ENTRIES = 64


@dataclass(eq=False)
class _Prefix:
    tokens: NDArray[np.int64]
    columns: Kept[Columns]


class Prefixes:
    """Only ever given unsteered states. Lengths are multiples of `block`, where a cut changes no rounding."""

    def __init__(self, budget: CacheBudget, bytes_per_token: int, block: int) -> None:
        self._budget, self._bytes_per_token, self._block = budget, bytes_per_token, block
        self._entries: list[_Prefix] = []  # the least recently used first

    def find(self, tokens: Sequence[int]) -> tuple[Columns, int]:
        """The keys and values of the longest known start of `tokens`, and its length."""
        entry, length = self._longest(tokens)
        columns = self._budget.use(entry.columns) if entry else None
        return (columns, length) if columns else ({}, 0)

    def keep(self, tokens: Sequence[int], cache: RowCache, row: int) -> None:
        length = len(tokens) // self._block * self._block
        entry, shared = self._longest(tokens)
        if entry and shared in (length, len(entry.tokens)):  # one holds the other
            self._entries.remove(entry)
        if shared < length:
            del entry  # frees a shorter copy before the longer one is made
            columns = self._budget.keep(length * self._bytes_per_token, lambda: cache.read(row, length))
            entry = _Prefix(np.array(tokens[:length]), columns)
        if entry:
            self._entries = [*(kept for kept in self._entries if kept.columns.value), entry][-MAX_ENTRIES:]

    def _longest(self, tokens: Sequence[int]) -> tuple[_Prefix | None, int]:
        wanted, best, longest = np.array(tokens), None, 0
        for entry in self._entries:
            size = min(len(entry.tokens), len(wanted))
            differing = np.flatnonzero(entry.tokens[:size] != wanted[:size])
            length = int(differing[0] if len(differing) else size) // self._block * self._block
            if length > longest and entry.columns.value:
                best, longest = entry, length
        return best, longest
