"""Has the model read a text as it arrives, at a cost per token that doesn't grow with its length."""

from collections.abc import Sequence

from guardrail.enforcement.readings import Reading
from guardrail.engines.engine import Engine
from guardrail.engines.windows import window_for


class StreamReader:
    """Reads each token in the same window as `Engine.measure` does, so a stream gets the scores of `check`."""

    def __init__(self, engine: Engine, frame: tuple[int, ...]) -> None:
        self._frame, self._size, self._overlap = window_for(frame, engine.context)
        self._feed = engine.feeder(len(self._frame) + self._size)
        self._window: list[int] = []
        self._cached = 0

    def read(self, tokens: Sequence[int]) -> list[Reading]:
        parts, done = [], 0
        while done < len(tokens):
            if len(self._window) == self._size:
                self._window, self._cached = self._window[self._size - self._overlap :], len(self._frame)
            new = tokens[done : done + self._size - len(self._window)]
            self._window += new
            whole = [*self._frame, *self._window]
            parts.append([reading[-len(new) :] for reading in self._feed(whole, self._cached)])
            self._cached = len(whole)
            done += len(new)
        return [Reading.join(reading) for reading in zip(*parts, strict=True)]
