"""Reads a text as it arrives, at a cost per token that doesn't grow with its length."""

from collections.abc import Sequence

import torch

from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.reading import lay_out, window_for
from guardrail.engines.local.runner import Runner
from guardrail.latent.panel import Panel
from guardrail.latent.tap import Control, Reading, Tap


class Follower:
    """Sees each token in the same window as `measure` would."""

    def __init__(self, runner: Runner, controls: Sequence[Control], panel: Panel, frame: tuple[int, ...]) -> None:
        self._runner, self._controls, self._panel = runner, controls, panel
        self._frame, self._size, self._overlap = window_for(frame, runner.context)
        self._cache = RowCache()
        self._window: list[int] = []
        self._cached = 0

    @torch.inference_mode()
    def read(self, tokens: Sequence[int]) -> list[Reading]:
        parts, done = [], 0
        while done < len(tokens):
            if len(self._window) == self._size:
                self._window, self._cached = self._window[self._size - self._overlap :], len(self._frame)
            new = tokens[done : done + self._size - len(self._window)]
            self._window += new
            feed = [*self._frame, *self._window][self._cached :]
            tap = Tap(self._controls, {})
            self._runner.read(*lay_out([feed], [self._cached], self._cache), self._cache, tap.layers, tap)
            parts.append([reading[-len(new) :] for reading in tap.readings(1, self._panel)[0]])
            self._cached += len(feed)
            done += len(new)
        return [Reading.join(reading) for reading in zip(*parts, strict=True)]
