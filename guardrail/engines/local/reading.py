"""Feeds whole texts through the model: long ones in windows, and all in batches of like length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.runner import Runner
from guardrail.engines.renderer import Passage

BATCH_TOKENS = 1024
_WINDOW = 384


@dataclass(frozen=True)
class Window:
    """A part of passage number `owner`. Its first `overlap` tokens are only there as context."""

    owner: int
    start: int
    frame: tuple[int, ...]
    tokens: Sequence[int]
    overlap: int


@dataclass(frozen=True)
class Batch:
    """Windows laid out for one forward pass."""

    windows: list[Window]
    tokens: Tensor
    positions: Tensor
    cache: RowCache
    columns: list[slice]  # where each window's own tokens lie


def plan(passages: Sequence[Passage], context: int) -> Iterator[list[Window]]:
    return group([window for owner, passage in enumerate(passages) for window in _windows(owner, passage, context)])


def group(windows: Sequence[Window]) -> Iterator[list[Window]]:
    """Windows that share a frame and fill one forward pass with little padding."""
    batch: list[Window] = []
    for window in sorted(windows, key=lambda window: (window.frame, -len(window.tokens))):
        if batch and (batch[0].frame != window.frame or (len(batch) + 1) * len(batch[0].tokens) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


def prepare(runner: Runner, windows: list[Window], depth: int) -> Batch:
    """Computes the shared frame once, through the first `depth` layers. Its last token is fed again with each row."""
    cache, frame = RowCache(), windows[0].frame
    shared = len(frame) - 1 if len(windows) > 1 and len(frame) > 1 else 0
    if shared:
        runner.read(*lay_out([frame[:shared]], [0], cache), cache, [depth], lambda _, hidden: hidden)
        cache.spread(len(windows), shared)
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


def window_for(frame: tuple[int, ...], context: int) -> tuple[tuple[int, ...], int, int]:
    """As much of the frame as fits, the size of a window after it, and how far windows overlap."""
    frame = frame[-(context // 2) :]
    size = min(_WINDOW, context - len(frame))
    return frame, size, size // 8


def _windows(owner: int, passage: Passage, context: int) -> Iterator[Window]:
    frame, size, shared = window_for(passage.frame, context)
    start = 0
    while start < len(passage.tokens):
        overlap = shared if start else 0
        end = start - overlap + size
        yield Window(owner, start, frame, passage.tokens[start - overlap : end], overlap)
        start = end
