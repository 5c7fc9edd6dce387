"""Counts, rates and quantiles over requests, in memory that does not grow with their number."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import get_args

from guardrail.audit.events import Record, RequestEvent, Taken
from guardrail.errors import InputError


class Share(Record):
    count: int
    rate: float


class Quantiles(Record):
    p50: float
    p90: float
    p99: float
    max: float


class PolicyStats(Record):
    requests: int
    """Those that the policy was in force for."""
    fired: Share
    lowest_threshold: float
    highest_threshold: float
    scores: Quantiles | None
    """Of each request's peak."""


class Trial(Record):
    """What another threshold would have done, judged by each request's peak."""

    policy: str
    threshold: float
    would_fire: Share
    more: int
    """Requests that would fire, and did not."""
    fewer: int
    """Requests that fired, and would not."""


class Stats(Record):
    requests: int
    first: datetime | None
    last: datetime | None
    modes: dict[str, Share]
    actions: dict[str, Share]
    finish_reasons: dict[str, Share]
    latency_ms: Quantiles | None
    """To three significant figures."""
    policies: dict[str, PolicyStats]
    trials: tuple[Trial, ...]


@dataclass
class _Peaks:
    """One policy's requests by peak. Events round peaks to four places, so there are few distinct ones."""

    fired: Counter[float | None] = field(default_factory=Counter)
    quiet: Counter[float | None] = field(default_factory=Counter)
    thresholds: set[float] = field(default_factory=set)

    @property
    def requests(self) -> int:
        return self.fired.total() + self.quiet.total()

    def stats(self) -> PolicyStats:
        return PolicyStats(
            requests=self.requests,
            fired=_share(self.fired.total(), self.requests),
            lowest_threshold=min(self.thresholds),
            highest_threshold=max(self.thresholds),
            scores=_quantiles({peak: n for peak, n in (self.fired + self.quiet).items() if peak is not None}),
        )

    def trial(self, policy: str, threshold: float) -> Trial:
        still, more = (
            sum(n for peak, n in peaks.items() if peak is not None and peak >= threshold)
            for peaks in (self.fired, self.quiet)
        )
        would_fire, fewer = _share(still + more, self.requests), self.fired.total() - still
        return Trial(policy=policy, threshold=threshold, would_fire=would_fire, more=more, fewer=fewer)


def summarise(requests: Iterable[RequestEvent], thresholds: Sequence[tuple[str, float]] = ()) -> Stats:
    """`thresholds` are pairs of a policy's name and a threshold to try for it."""
    modes: Counter[str] = Counter()
    actions: Counter[str] = Counter(dict.fromkeys(get_args(Taken), 0))
    reasons: Counter[str] = Counter()
    latencies: Counter[float] = Counter()
    policies: defaultdict[str, _Peaks] = defaultdict(_Peaks)
    first = last = None
    for event in requests:
        first, last = min(first or event.time, event.time), max(last or event.time, event.time)
        modes[event.mode] += 1
        actions[event.action] += 1
        reasons[event.finish_reason] += 1
        latencies[float(f"{event.latency_ms:.3g}")] += 1
        for policy in event.policies:
            peaks = policies[policy.name]
            peak = None if policy.score is None else round(policy.score, 4)
            (peaks.fired if policy.fired else peaks.quiet)[peak] += 1
            peaks.thresholds.add(policy.threshold)
    total = modes.total()
    for name, _ in thresholds:
        if total and name not in policies:
            raise InputError(
                f"no request has a policy {name!r:.40}; these have {', '.join(sorted(policies)) or 'none'}"
            )
    return Stats(
        requests=total,
        first=first,
        last=last,
        modes={name: _share(n, total) for name, n in modes.most_common()},
        actions={name: _share(n, total) for name, n in actions.items()},
        finish_reasons={name: _share(n, total) for name, n in reasons.most_common()},
        latency_ms=_quantiles(latencies),
        policies={name: policies[name].stats() for name in sorted(policies)},
        trials=tuple(policies[name].trial(name, threshold) for name, threshold in thresholds if total),
    )


def _share(count: int, total: int) -> Share:
    return Share(count=count, rate=count / total if total else 0.0)


def _quantiles(counts: dict[float, int]) -> Quantiles | None:
    """By nearest rank, so each is a value that occurred."""
    if not counts:
        return None
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    p50, p90, p99 = (values[bisect_left(ranks, percent * ranks[-1] / 100)] for percent in (50, 90, 99))
    return Quantiles(p50=p50, p90=p90, p99=p99, max=values[-1])
