"""A key-value cache in which every row has its own length."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

BLOCK = 64

Columns = dict[int, list[Tensor]]
"""By layer, keys and values: [rows, heads, columns, head width]."""
Shape = tuple[int, int]
"""Rows and columns."""


class RowCache(Cache):
    """Token `t` of a row lives in column `t`. A rewind only overwrites: the mask hides what lies past a row's end."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.stores: Columns = {}
        self.rows = slice(0)
        self._places = (torch.empty(0), torch.empty(0))
        self.width = 0
        self._widest = sys.maxsize

    def aim(self, first_row: int, positions: Tensor, width: int) -> None:
        """The next forward pass writes at `positions` [rows, tokens] and sees at least `width` columns."""
        self.rows = slice(first_row, first_row + len(positions))
        self._places = (torch.arange(first_row, self.rows.stop, device=positions.device)[:, None], positions)
        # A ragged end takes another path through the attention kernel, so a row would round by its neighbours' length.
        self.width = _blocks(width)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.put(key_states, value_states, layer_idx)
        return keys[self.rows, :, : self.width], values[self.rows, :, : self.width]

    def put(self, key_states: Tensor, value_states: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self.reserve(layer, self.rows.stop, self.width, (key_states, value_states))
        rows, positions = self._places if keys.is_cpu else (index.to(keys.device) for index in self._places)
        # Not `scatter_`, which in half precision on the CPU converts the whole store.
        keys[rows, :, positions] = key_states.transpose(1, 2).to(keys.dtype)
        values[rows, :, positions] = value_states.transpose(1, 2)
        return keys, values

    def read(self, row: int, width: int) -> Columns:
        """A copy of a row's first columns."""
        return {layer: [s[row : row + 1, :, :width].clone() for s in stores] for layer, stores in self.stores.items()}

    def write(self, row: int, columns: Columns, width: int) -> None:
        for layer, sources in columns.items():
            for store, source in zip(self.reserve(layer, row + 1, width, sources), sources, strict=True):
                store[row, :, :width] = source[0, :, :width]

    def move(self, source: int, target: int) -> None:
        """Puts row `source` in place of row `target`, and wipes it: even masked, a NaN would reach its next user."""
        for layer in self.stores:
            for store in self.reserve(layer, source + 1, 0):  # a pass that failed may not have reached this layer
                store[target] = store[source]
                store[source] = 0

    @property
    def held(self) -> Shape:
        """The rows and columns that are allocated."""
        shapes = [keys.shape for keys, _ in self.stores.values()]
        return max((shape[0] for shape in shapes), default=0), max((shape[2] for shape in shapes), default=0)

    def shape(self, rows: int, width: int) -> Shape:
        """The rows and columns that must be allocated for that many rows of that many tokens."""
        return rows, _blocks(width)

    def confine(self, rows: int, width: int) -> None:
        """Frees what lies outside this shape, and keeps the stores from growing wider than it."""
        self._widest = width
        for stores in self.stores.values():
            held_rows, _, held_width, _ = stores[0].shape
            if held_rows > rows or held_width > width:
                self._resize(stores, min(rows, held_rows), min(width, held_width))

    def reserve(self, layer: int, rows: int, width: int, like: Sequence[Tensor] = ()) -> list[Tensor]:
        if layer not in self.stores:
            self.stores[layer] = self._allocate(like, rows, _blocks(width))
        stores = self.stores[layer]
        held_rows, _, held_width, _ = stores[0].shape
        if rows > held_rows or width > held_width:
            self._resize(
                stores,
                max(rows, held_rows),
                min(_blocks(width + width // 4), self._widest) if width > held_width else held_width,
            )
        return stores

    def _resize(self, stores: list[Tensor], rows: int, width: int) -> None:
        resized = self._allocate(stores, rows, width)
        for new, old in zip(resized, stores, strict=True):
            new[: len(old), :, : old.shape[2]] = old[:rows, :, :width]
        stores[:] = resized

    def _allocate(self, like: Sequence[Tensor], rows: int, width: int) -> list[Tensor]:
        return [states.new_zeros(rows, states.shape[1], width, states.shape[3]) for states in like]


class OnePassCache(RowCache):
    """For rows that are read once. It holds only the `length` tokens of the `frame` that all rows start with."""

    def __init__(self, frame: Columns, length: int) -> None:
        super().__init__()
        self._frame, self._length = frame, length

    def put(self, key_states: Tensor, value_states: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        new = key_states, value_states
        keys, values = stores = self._allocate(new, self.rows.stop, self.width)
        for n, store in enumerate(stores):
            store[:, :, self._length : self._length + new[n].shape[2]] = new[n]
            if self._length:
                store[:, :, : self._length] = self._frame[layer][n][:, :, : self._length]
        return keys, values


def _blocks(width: int) -> int:
    return width + -width % BLOCK
