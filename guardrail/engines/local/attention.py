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

    def __init__(self, cache: BagCache, position: int, heads: int, shared: int, rotation: Tensor) -> None:
        """`rotation` [size, size] is RoPE at this position, as a matrix."""
        self._cache, self._position, self._heads, self._shared = cache, position, heads, shared
        self._rotation, self._size = rotation, len(rotation)
        self._like, self._nothing = [torch.empty(0, shared, 0, self._size)] * 2, torch.zeros(())

    def attend(self, fused: Tensor, layer: int) -> Tensor:
        """Stores the new key and value, and attends. `fused` holds the heads' queries, then keys, then values."""
        keys, values = self._cache.reserve(layer, 1, self._cache.width, self._like)
        heads, shared, size, at, capacity = self._heads, self._shared, self._size, self._position, keys.shape[2]
        # Each view is one call of `as_strided`, with a shape, its strides and an offset.
        head, start = size * capacity, fused.storage_offset()
        rotated = torch.mm(fused.as_strided((heads + shared, size), (size, 1), start), self._rotation)
        key = rotated.as_strided((shared, size), (size, 1), heads * size)
        value = fused.as_strided((shared, size), (size, 1), start + (heads + shared) * size)
        keys.as_strided((shared, size), (head, capacity), at).copy_(key)
        values.as_strided((shared, size), (head, 1), at * size).copy_(value)
        queries = rotated.as_strided((shared, heads // shared, size), (heads // shared * size, size, 1))
        known = keys.as_strided((shared, size, at + 1), (head, capacity, 1))
        scores = torch.baddbmm(self._nothing, queries, known, beta=0, alpha=size**-0.5)
        return torch.bmm(scores.softmax(-1), values.as_strided((shared, at + 1, size), (head, size, 1)))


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


def _sums(table: Tensor, lines: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, lines, offsets, False, 0, False, weights.view(-1))[0]
