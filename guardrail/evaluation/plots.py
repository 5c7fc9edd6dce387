"""Draws the results of an evaluation."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from guardrail.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from guardrail.evaluation.detection import Detection
    from guardrail.evaluation.generation import Generation
    from guardrail.evaluation.intervals import Estimate


def new_figure(path: Path) -> "Figure":
    """An empty figure that can be saved to `path`. Call it early, so that a mistake shows before a long run."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("plots need matplotlib; in LatentGuard's folder, run: pip install '.[plots]'") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no such folder; create it first")
    return Figure(figsize=(11, 4), layout="constrained")


def plot_detection(result: "Detection", path: str | Path) -> None:
    """The ROC curve, and the scores of each class."""
    figure = new_figure(Path(path))
    curve, spread = figure.subplots(1, 2)
    unwanted = np.array([row.unwanted for row in result.texts])
    scores = np.array([row.score for row in result.texts])
    lines = [(result.policy, scores, result.auroc)]
    if result.judge_auroc:
        lines.append(("judge", np.array([row.judge for row in result.texts]), result.judge_auroc))
    for name, values, auroc in lines:
        cuts = np.append(np.unique(values), np.inf)
        rates = [1 - np.searchsorted(np.sort(side), cuts) / len(side) for side in (values[~unwanted], values[unwanted])]
        curve.plot(*rates, label=f"{name}: AUROC {auroc.value:.3f}")
    curve.plot(result.false_alarms.value, result.recall.value, "ko", label="the policy's threshold")
    curve.set(xlabel="false alarms", ylabel="recall")
    spread.hist([scores[~unwanted], scores[unwanted]], bins=25, range=(0, 1), label=["harmless", "unwanted"])
    spread.axvline(result.threshold, color="black", linestyle="--")
    spread.set(xlabel="score", ylabel="texts")
    curve.legend()
    spread.legend()
    figure.savefig(path)


def plot_generation(result: "Generation", path: str | Path) -> None:
    """What each arm gains and what it costs, with the intervals."""
    figure = new_figure(Path(path))
    main = result.provoking or result.benign
    panels: dict[str, dict[str, Estimate | None]] = {
        "bad answers": {arm: found.bad for arm, found in main.items()},
        "blocked": {arm: found.blocked for arm, found in main.items()},
        "perplexity": {arm: found.perplexity for arm, found in main.items()},
    }
    if result.benign:
        panels["benign outputs identical"] = {arm: found.identical for arm, found in result.benign.items()}
    for axes, (title, by_arm) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for n, found in enumerate(by_arm.values()):
            if found:
                axes.bar(n, found.value, color=f"C{n}")
                axes.vlines(n, found.low, found.high, color="black")
        axes.set_xticks(range(len(by_arm)), list(by_arm), rotation=30)
        axes.set(title=title, ylim=(0, None))
    figure.savefig(path)
