"""The keys and values of recent prompts, so that a conversation doesn't pay for its history at each turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from guardrail.engines.local.cache import Columns, RowCache

MAX_BYTES = 2**30
MAX_ENTRIES = 64


@dataclass(eq=False)
class Prefix:
    tokens: NDArray[np.int64]
    columns: Columns


class Prefixes:
    """Only ever given unsteered states. Lengths are multiples of `block`, where a cut changes no rounding."""

    def __init__(self, bytes_per_token: int, block: int) -> None:
        self._max_tokens, self._block = MAX_BYTES // bytes_per_token, block
        self._entries: list[Prefix] = []  # the least recently used first

    def find(self, tokens: Sequence[int]) -> tuple[Prefix | None, int]:
        """The entry that shares the longest start with `tokens`, and that length."""
        wanted, best, longest = np.array(tokens), None, 0
        for entry in self._entries:
            size = min(len(entry.tokens), len(wanted))
            differing = np.flatnonzero(entry.tokens[:size] != wanted[:size])
            length = int(differing[0] if len(differing) else size) // self._block * self._block
            if length > longest:
                best, longest = entry, length
        return best, longest

    def keep(self, tokens: Sequence[int], cache: RowCache, row: int) -> None:
        length = min(len(tokens), self._max_tokens) // self._block * self._block
        if not length:
            return
        entry, shared = self.find(tokens)
        if entry and shared in (length, len(entry.tokens)):  # one holds the other
            self._entries.remove(entry)
        if not entry or shared < length:
            entry = Prefix(np.array(tokens[:length]), cache.read(row, length))
        self._entries.append(entry)
        while len(self._entries) > MAX_ENTRIES or sum(len(e.tokens) for e in self._entries) > self._max_tokens:
            del self._entries[0]
