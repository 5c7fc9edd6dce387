"""Lays rows of tokens out for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from guardrail.engines.local.cache import OnePassCache, RowCache
from guardrail.engines.local.runner import Runner
from guardrail.engines.windows import Window


@dataclass(frozen=True)
class Batch:
    """Windows laid out for one forward pass."""

    windows: list[Window]
    tokens: Tensor
    positions: Tensor
    cache: RowCache
    columns: list[slice]  # where each window's own tokens lie


def prepare(runner: Runner, windows: list[Window], depth: int) -> Batch:
    """Computes the shared frame once, through the first `depth` layers. Its last token is fed again with each row."""
    frame_cache, frame = RowCache(), windows[0].frame
    shared = len(frame) - 1 if len(windows) > 1 and len(frame) > 1 else 0
    if shared:
        runner.read(*lay_out([frame[:shared]], [0], frame_cache), frame_cache, [depth], lambda _, hidden: hidden)
    cache = OnePassCache(frame_cache.stores, shared)
    rows = [[*frame[shared:], *window.tokens] for window in windows]
    columns = [slice(len(frame) - shared + window.overlap, len(row)) for window, row in zip(windows, rows, strict=True)]
    return Batch(windows, *lay_out(rows, [shared] * len(rows), cache), cache, columns)


def lay_out(
    rows: Sequence[Sequence[int]], starts: Sequence[int], cache: RowCache, first_row: int = 0, block: int = 1
) -> tuple[Tensor, Tensor]:
    """Tokens and positions [rows, longest], padded on the right where no real token looks. Aims the cache at them."""
    longest = -(-max(map(len, rows)) // block) * block
    tokens = torch.tensor([[*row, *[row[-1]] * (longest - len(row))] for row in rows])
    positions = torch.tensor(starts)[:, None] + torch.arange(longest)
    cache.aim(first_row, positions, max(starts) + longest)
    return tokens, positions
