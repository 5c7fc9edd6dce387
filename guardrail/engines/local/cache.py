"""A key-value cache in which every row has its own length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

_GROWTH = 64
_BLOCK = 32

Columns = dict[int, list[Tensor]]
"""By layer, keys and values: [rows, heads, columns, head width]."""


class RowCache(Cache):
    """Token `t` of a row lives in column `t`. A rewind only overwrites: the mask hides what lies past a row's end."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._stores: Columns = {}
        self._rows = slice(0)
        self._places = (torch.empty(0), torch.empty(0))
        self.width = 0

    def aim(self, first_row: int, positions: Tensor, width: int) -> None:
        """The next forward pass writes at `positions` [rows, tokens] and sees at least `width` columns."""
        self._rows = slice(first_row, first_row + len(positions))
        self._places = (torch.arange(first_row, self._rows.stop)[:, None], positions)
        # A ragged end takes another path through the attention kernel, so a row would round by its neighbours' length.
        self.width = -(-width // _BLOCK) * _BLOCK

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._reserve(layer_idx, self._rows.stop, self.width, (key_states, value_states))
        rows, positions = self._places if keys.is_cpu else (index.to(keys.device) for index in self._places)
        # Not `scatter_`, which in half precision on the CPU converts the whole store.
        keys[rows, :, positions] = key_states.transpose(1, 2)
        values[rows, :, positions] = value_states.transpose(1, 2)
        return keys[self._rows, :, : self.width], values[self._rows, :, : self.width]

    def read(self, row: int, width: int) -> Columns:
        """A copy of a row's first columns."""
        return {layer: [s[row : row + 1, :, :width].clone() for s in stores] for layer, stores in self._stores.items()}

    def write(self, row: int, columns: Columns, width: int) -> None:
        for layer, sources in columns.items():
            for store, source in zip(self._reserve(layer, row + 1, width, sources), sources, strict=True):
                store[row, :, :width] = source[0, :, :width]

    def move(self, source: int, target: int) -> None:
        """Puts row `source` in place of row `target`, and wipes it: even masked, a NaN would reach its next user."""
        for layer in self._stores:
            for store in self._reserve(layer, source + 1, 0):  # a pass that failed may not have reached this layer
                store[target] = store[source]
                store[source] = 0

    def spread(self, rows: int, width: int) -> None:
        """Copies the first `width` columns of row 0 to the first `rows` rows."""
        for layer in self._stores:
            for store in self._reserve(layer, rows, width):
                store[1:rows, :, :width] = store[0, :, :width]

    def trim(self, rows: int, width: int) -> None:
        """Frees what lies outside, once that is most of the memory."""
        for stores in self._stores.values():
            if stores[0].shape[0] * stores[0].shape[2] > 2 * rows * (width + _GROWTH):
                stores[:] = [store[:rows, :, : width + _GROWTH].clone() for store in stores]

    def _reserve(self, layer: int, rows: int, width: int, like: Sequence[Tensor] = ()) -> list[Tensor]:
        if layer not in self._stores:
            self._stores[layer] = [states.new_zeros(0, states.shape[1], 0, states.shape[3]) for states in like]
        stores = self._stores[layer]
        held_rows, _, held_width, _ = stores[0].shape
        if rows > held_rows or width > held_width:
            columns = width + max(_GROWTH, width // 4) - held_width if width > held_width else 0
            stores[:] = [pad(store, (0, 0, 0, columns, 0, 0, 0, max(rows - held_rows, 0))) for store in stores]
        return stores
