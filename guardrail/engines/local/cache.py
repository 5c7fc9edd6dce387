"""A key-value cache in which every row has its own length."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

_GROWTH = 64
_BLOCK = 32


class RowCache(Cache):
    """Token `t` of a row lives in column `t`. A rewind only overwrites: the mask hides what lies past a row's end."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._stores: dict[int, list[Tensor]] = {}  # per layer, keys and values: [rows, heads, columns, head width]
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
        new = (key_states, value_states)
        if layer_idx not in self._stores:
            self._stores[layer_idx] = [states.new_zeros(0, states.shape[1], 0, states.shape[3]) for states in new]
        stores = self._reserve(layer_idx, self._rows.stop, self.width)
        rows, positions = (index.to(key_states.device) for index in self._places)
        for store, states in zip(stores, new, strict=True):
            # Not `scatter_`, which in half precision on the CPU converts the whole store.
            store[rows, :, positions] = states.transpose(1, 2)
        keys, values = (store[self._rows, :, : self.width] for store in stores)
        return keys, values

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

    def _reserve(self, layer: int, rows: int, width: int) -> list[Tensor]:
        stores = self._stores[layer]
        held_rows, _, held_width, _ = stores[0].shape
        if rows > held_rows or width > held_width:
            columns = width + max(_GROWTH, width // 4) - held_width if width > held_width else 0
            stores[:] = [pad(store, (0, 0, 0, columns, 0, 0, 0, max(rows - held_rows, 0))) for store in stores]
        return stores
