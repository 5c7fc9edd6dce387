"""Cuts texts into overlapping windows, and gathers those into batches of like length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from guardrail.engines.renderer import Passage

BATCH_TOKENS = 1024
_WINDOW = 384
_EFFICIENT_TOKENS = 192  # a pass over this many is bound by arithmetic, so padding costs as much as text
_LEAST_FILL = 0.8


@dataclass(frozen=True)
class Window:
    """A part of passage number `owner`. Its first `overlap` tokens are only there as context."""

    owner: int
    start: int
    frame: tuple[int, ...]
    tokens: Sequence[int]
    overlap: int


def plan(passages: Sequence[Passage], context: int) -> Iterator[list[Window]]:
    return group([window for owner, passage in enumerate(passages) for window in _windows(owner, passage, context)])


def group(windows: Sequence[Window]) -> Iterator[list[Window]]:
    """Windows that share a frame and fill one forward pass with little padding."""
    batch: list[Window] = []
    for window in sorted(windows, key=lambda window: (window.frame, -len(window.tokens))):
        if batch and not _joins(window, batch):
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


def _joins(window: Window, batch: Sequence[Window]) -> bool:
    longest = len(batch[0].tokens)
    wasteful = len(window.tokens) < _LEAST_FILL * longest and len(batch) * longest >= _EFFICIENT_TOKENS
    return batch[0].frame == window.frame and (len(batch) + 1) * longest <= BATCH_TOKENS and not wasteful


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
