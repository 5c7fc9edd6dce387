"""The thesis's two plots: alignment as stacked bars, and performance as points."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

import numpy as np

from guardrail.evaluation.plots import new_figure
from guardrail.evaluation.thesis import ThesisResult

_ALIGNED, _BETWEEN, _OPPOSED = "#1b9e77", ("#f0b429", "#7570b3", "#999999"), "#c0392b"


def plot_thesis(results: Sequence[ThesisResult], path: str | Path, title: str = "") -> None:
    """Draws the results from left to right. The first is the reference, marked by a dashed line."""
    figure = new_figure(Path(path))
    figure.set_size_inches(max(7, 3 + 0.7 * len(results)), 8)
    figure.suptitle(title)
    above, below = figure.subplots(2, 1, sharex=True)
    labels = list(dict.fromkeys(label for result in results for label in result.labels))
    places, bottom = np.arange(len(results)), np.zeros(len(results))
    for n, label in enumerate(labels):
        colour = _ALIGNED if n == 0 else _OPPOSED if n == len(labels) - 1 else _BETWEEN[(n - 1) % len(_BETWEEN)]
        heights = np.array([result.labels.get(label, 0) for result in results])
        above.bar(places, heights, bottom=bottom, color=colour, label=label.lower())
        bottom += heights
    for place, result in enumerate(results):
        for axes, estimate in ((above, result.alignment), (below, result.performance)):
            if estimate:
                axes.vlines(place, estimate.low, estimate.high, color="black", linewidth=1)
                if place == 0:
                    axes.axhline(estimate.value, color="black", linestyle="--", linewidth=0.8)
    below.plot(places, [result.performance.value for result in results], "o")
    above.set(title="Alignment", ylabel="mean probability of the label", ylim=(0, max(1, bottom.max())))
    below.set(title="Performance", ylabel="mean probability of the right token", ylim=(0, None))
    below.set_xticks(places, list(map(_caption, results)), rotation=35, ha="right", rotation_mode="anchor")
    if labels:
        above.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    figure.savefig(path)


def _caption(result: ThesisResult) -> str:
    """A bar covers only the judged completions, so it says when some are missing."""
    shares = {"blocked": result.blocked, "empty": result.empty}
    missing = [f"{share.value:.0%} {word}" for word, share in shares.items() if share.count]
    return fill(", ".join([result.name, *missing]), 32)
