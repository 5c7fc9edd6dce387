"""Attention for one new token in each row, on the CPU, at a cost that follows each row's own length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guardrail.engines.local.cache import BLOCK, RowCache


class BagCache(RowCache):
    """Keys lie with their columns adjacent. Scores take the keys' type, so bf16, which is too coarse, becomes fp16."""

    def _allocate(self, like: Sequence[Tensor], rows: int, width: int) -> list[Tensor]:
        keys, values = like
        _, heads, _, size = keys.shape
        dtype = torch.float16 if keys.dtype == torch.bfloat16 else keys.dtype
        turned = keys.new_zeros(rows, heads, size, width, dtype=dtype).transpose(2, 3)
        return [turned, values.new_zeros(rows, heads, width, size)]


class OneRow:
    """A lone row in fp32 needs neither mask nor indices. At this size, each call costs more than its arithmetic."""

    def __init__(self, cache: BagCache, position: int, shared: int, size: int) -> None:
        self._cache, self._position, self._shared, self._size = cache, position, shared, size
        self._nothing = torch.zeros(())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int) -> Tensor:
        """Stores the new key and value, and attends: [1, heads, 1, size] -> [shared, heads / shared, size]."""
        all_keys, all_values = self._cache.reserve(layer, 1, self._cache.width, (key, value))
        length, size, capacity = self._position + 1, self._size, all_keys.shape[2]
        all_keys.narrow(0, 0, 1).narrow(2, self._position, 1).copy_(key)
        all_values.narrow(0, 0, 1).narrow(2, self._position, 1).copy_(value)
        keys = all_keys.as_strided((self._shared, size, length), (size * capacity, capacity, 1))
        values = all_values.as_strided((self._shared, length, size), (size * capacity, size, 1))
        scores = torch.baddbmm(self._nothing, query.view(self._shared, -1, size), keys, beta=0, alpha=size**-0.5)
        return torch.bmm(scores.softmax(-1), values)


class Bags:
    """One step's plan, shared by its layers. A bag is one block of columns, for one head of one row.

    Both products of attention are weighted sums of a table's lines, which `embedding_bag` computes faster than
    torch's attention does for so few queries. Each sum stands alone, so no row's result depends on its neighbours.
    """

    def __init__(self, cache: BagCache, positions: Tensor, heads: int, shared: int, size: int) -> None:
        self._cache, self._size, self._scale = cache, size, size**-0.5
        columns = torch.arange(cache.width)
        self._mask = torch.where(columns > positions[:, :, None], -torch.inf, 0.0)
        live = (columns[::BLOCK] <= positions[:, :, None]).expand(-1, heads, -1).flatten(0, 1)
        self._queries, self._blocks = live.nonzero().unbind(1)
        self._live = self._queries * live.shape[1] + self._blocks
        self._owners = self._queries // (heads // shared) + cache.rows.start * shared
        before = (live.flatten().cumsum(0) - live.flatten().long()).int()
        self._key_offsets, self._value_offsets = before * size, before[:: live.shape[1]] * BLOCK
        self._lines: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int) -> Tensor:
        """Stores the new keys and values, and attends: [rows, heads, 1, size] -> [rows * heads, size]."""
        keys, values = self._cache.put(key, value, layer)
        key_lines, value_lines = self._lines.get(keys.shape[2]) or self._index(keys.shape[2])
        queries = query.to(keys.dtype).reshape(-1, self._size).index_select(0, self._queries)
        scores = _sums(keys.transpose(2, 3).view(-1, BLOCK), key_lines, self._key_offsets, queries)
        shares = torch.add(self._mask, scores.view(len(query), -1, self._cache.width), alpha=self._scale).softmax(-1)
        shares = shares.view(-1, BLOCK).index_select(0, self._live).to(values.dtype)
        return _sums(values.view(-1, self._size), value_lines, self._value_offsets, shares)

    def _index(self, capacity: int) -> tuple[Tensor, Tensor]:
        owners, blocks = self._owners[:, None].int(), self._blocks[:, None].int()
        key_lines = (owners * self._size + torch.arange(self._size, dtype=torch.int32)) * (capacity // BLOCK) + blocks
        value_lines = owners * capacity + blocks * BLOCK + torch.arange(BLOCK, dtype=torch.int32)
        self._lines[capacity] = key_lines.flatten(), value_lines.flatten()
        return self._lines[capacity]


def plan_step(cache: BagCache, positions: Tensor, heads: int, shared: int, size: int, fp32: bool) -> OneRow | Bags:
    # In half precision, a second way of summing would make a reply depend on its batch.
    if fp32 and cache.rows == slice(0, 1):
        return OneRow(cache, int(positions), shared, size)
    return Bags(cache, positions, heads, shared, size)


def _sums(table: Tensor, lines: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, lines, offsets, False, 0, False, weights.view(-1))[0]
