"""The report's bar charts, as inline SVG."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from math import log1p

from guardrail.audit.stats import PolicyStats

_EPOCH = datetime(1970, 1, 5, tzinfo=UTC)  # A Monday, so that weeks start on one.
# Each step's multiple of the one before: 1 s, 10 s, 1 min, 10 min, 1 h, 6 h, a day, a week; then it doubles.
_WIDENINGS = (10, 6, 10, 6, 6, 4, 7)
_MOST_STEPS = 100
_BINS = 40
_WIDTH, _TOP, _BASE = 300, 14, 74


class Timeline:
    """Requests by step of time and action. The step widens as the span grows."""

    def __init__(self) -> None:
        self.step = timedelta(seconds=1)
        self._steps: dict[int, Counter[str]] = {}
        self._widenings = iter(_WIDENINGS)

    def add(self, time: datetime, action: str) -> None:
        index = (time - _EPOCH) // self.step
        if index in self._steps:
            self._steps[index][action] += 1
            return
        self._steps[index] = Counter([action])
        while max(self._steps) - min(self._steps) >= _MOST_STEPS:
            factor, narrow, self._steps = next(self._widenings, 2), self._steps, {}
            self.step *= factor
            for index, counts in narrow.items():
                self._steps.setdefault(index // factor, Counter()).update(counts)

    def rates(self, action: str) -> str:
        indices = range(min(self._steps), max(self._steps) + 1)
        rates = {index: counts[action] / counts.total() for index, counts in self._steps.items()}
        peak, bars = max(rates.values()), []
        for index, counts in self._steps.items():
            title = f"{self._start(index)}: {counts[action]:,} of {counts.total():,}"
            # A stub tells a step without this action from a step without requests.
            height = max(rates[index] / (peak or 1), 0.02)
            bars.append(_bar(index - indices.start, len(indices), height, title, hot=counts[action] > 0))
        label = f"Rate of {action} over time, at most {peak:.1%}"
        return _svg(label, bars, f"peak {peak:.1%}", self._start(indices.start), self._start(indices.stop))

    def _start(self, index: int) -> str:
        start = _EPOCH + index * self.step
        return f"{start:%Y-%m-%d %H:%M:%S}" if self.step < timedelta(minutes=1) else f"{start:%Y-%m-%d %H:%M}"


def histogram(peaks: Counter[tuple[float, bool]], policy: PolicyStats) -> str:
    """`peaks` counts requests by their peak score and by whether the policy fired."""
    if not peaks:
        return "<p class=quiet>It had nothing to read.</p>"
    thresholds = sorted({policy.lowest_threshold, policy.highest_threshold})
    values = [0.0, 1.0, *thresholds, *(score for score, _ in peaks)]
    low, high = min(values), max(values)
    bins: Counter[int] = Counter()
    fired: Counter[int] = Counter()
    for (score, did_fire), count in peaks.items():
        index = min(int((score - low) / (high - low) * _BINS), _BINS - 1)
        bins[index] += count
        fired[index] += count * did_fire
    most, marks = max(bins.values()), []
    for index, count in bins.items():
        title = f"From {low + index * (high - low) / _BINS:.3f}: {count:,}, of which {fired[index]:,} fired"
        # Firings are rare, and would vanish on a linear scale.
        marks.append(_bar(index, _BINS, log1p(count) / log1p(most), title, hot=False))
        marks.append(_bar(index, _BINS, log1p(fired[index]) / log1p(most), title, hot=True))
    for threshold in thresholds:
        x = (threshold - low) / (high - low) * _WIDTH
        marks.append(f'<line class="threshold" x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP}" y2="{_BASE + 4}"/>')
    named = "threshold " + " to ".join(f"{threshold:.3f}" for threshold in thresholds)
    marks.append(f'<text x="{_WIDTH}" y="9" text-anchor="end">┆ {named}</text>')
    return _svg(f"Peak scores against the {named}", marks, f"tallest {most:,}", f"{low:.2f}", f"{high:.2f}")


def _bar(index: int, count: int, height: float, title: str, hot: bool) -> str:
    width, height = _WIDTH / count, height * (_BASE - _TOP)
    return (
        f'<rect class="{"hot" * hot}" x="{index * width:.1f}" y="{_BASE - height:.1f}" width="{0.85 * width:.1f}" '
        f'height="{height:.1f}"><title>{title}</title></rect>'
    )


def _svg(label: str, marks: Iterable[str], top: str, left: str, right: str) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_BASE + 16}" role="img" aria-label="{label}">'
        f'<line x2="{_WIDTH}" y1="{_BASE}" y2="{_BASE}"/>{"".join(marks)}<text y="9">{top}</text>'
        f'<text y="{_BASE + 14}">{left}</text><text x="{_WIDTH}" y="{_BASE + 14}" text-anchor="end">{right}</text>'
        "</svg>"
    )
