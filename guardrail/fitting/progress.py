"""Shows how far a fit has come and how long it will take, on stderr."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

Advance = Callable[[float], None]

_QUIET_SECONDS = 3
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(title: str, total: float) -> Iterator[Advance]:
    """A bar in a terminal or a notebook. Elsewhere, as in a log, a line now and then once the work proves slow."""
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda work: bar.advance(task, work)
        return
    began = time.monotonic()
    done, done_after, next_line = 0.0, 0.0, float(_QUIET_SECONDS)

    def advance(work: float) -> None:
        nonlocal done, done_after, next_line
        elapsed = time.monotonic() - began
        # The texts of a batch are reported one by one after it, so only the work before this call gives a true pace.
        if elapsed >= next_line and total / 50 < done < total:
            next_line = elapsed + _SECONDS_BETWEEN_LINES
            left = max(math.ceil(done_after * total / done - elapsed), 1)
            console.out(f"{title}: {done / total:.0%}, about {left // 60}:{left % 60:02} left", highlight=False)
        done, done_after = done + work, elapsed

    yield advance
