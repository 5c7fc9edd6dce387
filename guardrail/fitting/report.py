"""How well a fit went, from the scores of texts that each fold's fit had not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from guardrail.detection.scoring import Rule
from guardrail.enforcement.readings import Floats
from guardrail.errors import PolicyError
from guardrail.fitting.corpus import Sample
from guardrail.fitting.fitted import Report
from guardrail.policy.schema import Settings


def assess(rule: Rule, examples: Sequence[Sample], held_out: Mapping[str, Sequence[Floats]]) -> tuple[Report, Tensor]:
    """The report, and the margins that `Fitted` keeps. The report's rates are left to `Fitted.under`."""
    from scipy.stats import mannwhitneyu

    # The threshold and the severities can change without a fit, so nothing here may depend on them.
    plain = replace(rule, policy=Settings(name=rule.policy.name))
    scores = {source: [plain.scores(text) for text in texts] for source, texts in held_out.items()}
    avoid, prefer = (np.array([max(s.value for s in text) for text in scores[side]]) for side in ("avoid", "prefer"))
    test = mannwhitneyu(avoid, prefer, alternative="greater")
    separation = float(test.statistic) / len(avoid) / len(prefer)
    if separation < 0.75 and not test.pvalue < 0.01 and rule.policy.gate != "always":
        raise PolicyError(
            f"policy '{rule.policy.name}' can't be fitted: on this model its examples separate no better than chance "
            f"(AUROC {separation:.2f}); add examples, and let 'avoid' and 'prefer' differ in one clear way"
        )
    # An example looks mislabelled when it scores among the bulk of the other side.
    unwanted, doubt = np.array([sample.source == "avoid" for sample in examples]), np.zeros(len(examples))
    doubt[unwanted], doubt[~unwanted] = np.quantile(prefer, 0.75) - avoid, prefer - np.quantile(avoid, 0.25)
    suspects = tuple(int(n) for n in np.argsort(-doubt)[:10] if doubt[n] > 0)
    texts = [*scores.pop("avoid"), *(text for harmless in scores.values() for text in harmless)]
    margins = np.array([np.max([score.margins for score in text], axis=(0, 1)) for text in texts], np.float32)
    counts = {"avoid": len(avoid), "prefer": len(prefer)}
    return Report(**counts, separation=separation, caught=0, false_alarms=0, suspects=suspects), torch.tensor(margins)
