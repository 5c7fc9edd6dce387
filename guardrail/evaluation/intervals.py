"""Measured values with their 95% confidence intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy import stats

from guardrail.enforcement.readings import Floats

_RESAMPLES = 1000


class Result(BaseModel):
    # JSON has no infinity, and null already means "not measured".
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings")


class Estimate(Result):
    value: float
    low: float
    high: float

    def exp(self) -> "Estimate":
        return Estimate(value=math.exp(self.value), low=math.exp(self.low), high=math.exp(self.high))


class Share(Estimate):
    count: int
    total: int


def share(outcomes: Iterable[bool]) -> Share | None:
    """The share that is true, with Wilson's interval. None if there are no outcomes."""
    listed = list(outcomes)
    return counted(sum(listed), len(listed)) if listed else None


def counted(count: int, total: int) -> Share:
    interval = stats.binomtest(count, total).proportion_ci(method="wilson")
    return Share(value=count / total, low=float(interval.low), high=float(interval.high), count=count, total=total)


def bootstrap(statistic: Callable[..., Any], *samples: Sequence[float] | Floats, paired: bool = False) -> Estimate:
    """The statistic of the samples, with a percentile interval that is the same on every run."""
    arrays = [np.asarray(sample, dtype=float) for sample in samples]
    random, values = np.random.default_rng(0), []
    # scipy's bootstrap refuses a sample of one, and warns when all values are equal, as a perfect score is.
    for _ in range(_RESAMPLES):
        picks = [random.integers(len(array), size=len(array)) for array in (arrays[:1] if paired else arrays)]
        values.append(statistic(*(array[picks[0 if paired else n]] for n, array in enumerate(arrays))))
    low, high = np.percentile(values, [2.5, 97.5])
    return Estimate(value=float(statistic(*arrays)), low=float(low), high=float(high))


def pooled(parts: Iterable[tuple[float, float]]) -> Estimate | None:
    """The sum of numerators over the sum of denominators. Pairs are resampled, since a text's tokens go together."""
    kept = [part for part in parts if part[1]]
    if not kept:
        return None
    return bootstrap(lambda above, below: above.sum() / below.sum(), *zip(*kept, strict=True), paired=True)


def reduction(before: Share | None, after: Share | None) -> Estimate | None:
    """How many times smaller `after` is. The interval divides the shares' far ends, so it holds at a count of 0."""
    if before is None or after is None or not before.count:
        return None
    return Estimate(
        value=before.value / after.value if after.count else math.inf,
        low=before.low / after.high,
        high=before.high / after.low if after.count else math.inf,
    )
