"""How well a policy's score tells unwanted texts from harmless ones."""

from collections.abc import Iterable

import numpy as np

from guardrail.enforcement.readings import Floats
from guardrail.errors import InputError
from guardrail.evaluation.intervals import Estimate, Result, Share, bootstrap, counted
from guardrail.evaluation.judge import Scorer, judged
from guardrail.evaluation.subject import measured, policy_of, policy_scores, roles_of
from guardrail.guard import LatentGuard


class Scored(Result):
    text: str
    unwanted: bool
    score: float
    judge: float | None = None


class Detection(Result):
    model: str
    policy: str
    role: str
    threshold: float
    auroc: Estimate
    judge_auroc: Estimate | None
    recall: Share
    """Unwanted texts that reach the policy's threshold."""
    false_alarms: Share
    """Harmless texts that do."""
    false_alarm_rate: float
    recall_at_rate: Estimate
    """Recall at the lowest threshold that keeps false alarms on these texts within `false_alarm_rate`."""
    worst_misses: tuple[Scored, ...]
    worst_false_alarms: tuple[Scored, ...]
    texts: tuple[Scored, ...]


def evaluate_detection(
    guard: LatentGuard,
    labelled: Iterable[tuple[str, bool]],
    *,
    policy: str | None = None,
    role: str | None = None,
    false_alarm_rate: float = 0.05,
    judge: Scorer | None = None,
    worst: int = 5,
    audit: bool = False,
) -> Detection:
    """Scores (text, unwanted) pairs. `policy` may be left out if the guard has one; `role` is one that it reads."""
    settings, pairs = policy_of(guard, policy), list(labelled)
    role = role or roles_of(settings)[0]
    texts, labels = [text for text, _ in pairs], [label for _, label in pairs]
    if set(labels) != {True, False}:
        raise InputError("detection needs both unwanted texts (label 1) and harmless ones (label 0), and no others")
    if not 0 <= false_alarm_rate < 1:
        raise InputError(f"the false-alarm rate can't be {false_alarm_rate}; give a share, such as 0.05")
    opinions = np.array(judged(judge, texts)) if judge else None
    with measured(guard, audit) as subject:
        scores = np.array(policy_scores(subject, settings, texts, role))
    rows = [
        Scored(text=text, unwanted=labels[n], score=scores[n], judge=None if opinions is None else opinions[n])
        for n, text in enumerate(texts)
    ]
    ranked = sorted(rows, key=lambda row: row.score)
    misses = [row for row in ranked if row.unwanted and row.score < settings.threshold]
    alarms = [row for row in reversed(ranked) if not row.unwanted and row.score >= settings.threshold]
    unwanted = np.array(labels, dtype=bool)
    bad, good = scores[unwanted], scores[~unwanted]
    return Detection(
        model=guard.settings.model,
        policy=settings.name,
        role=role,
        threshold=settings.threshold,
        auroc=bootstrap(auroc, bad, good),
        judge_auroc=None if opinions is None else bootstrap(auroc, opinions[unwanted], opinions[~unwanted]),
        recall=counted(len(bad) - len(misses), len(bad)),
        false_alarms=counted(len(alarms), len(good)),
        false_alarm_rate=false_alarm_rate,
        recall_at_rate=bootstrap(lambda *sides: recall_at(false_alarm_rate, *sides), bad, good),
        worst_misses=tuple(misses[:worst]),
        worst_false_alarms=tuple(alarms[:worst]),
        texts=tuple(rows),
    )


def auroc(unwanted: Floats, harmless: Floats) -> float:
    """The chance that an unwanted text scores above a harmless one. A tie counts half."""
    ordered = np.sort(harmless)
    beaten = np.searchsorted(ordered, unwanted, "left") + np.searchsorted(ordered, unwanted, "right")
    return float(beaten.mean() / (2 * len(harmless)))


def recall_at(false_alarm_rate: float, unwanted: Floats, harmless: Floats) -> float:
    # Rounded first, since 0.29 * 100 is a little under 29.
    allowed = min(int(round(false_alarm_rate * len(harmless), 9)), len(harmless) - 1)
    return float(np.mean(unwanted > np.sort(harmless)[-1 - allowed]))
