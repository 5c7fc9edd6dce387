"""Measures a guard through its public surface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guardrail.evaluation.cases import CaseResults as CaseResults
    from guardrail.evaluation.cases import evaluate_cases as evaluate_cases
    from guardrail.evaluation.detection import Detection as Detection
    from guardrail.evaluation.detection import evaluate_detection as evaluate_detection
    from guardrail.evaluation.faithfulness import Embedder as Embedder
    from guardrail.evaluation.generation import Generation as Generation
    from guardrail.evaluation.generation import evaluate_generation as evaluate_generation
    from guardrail.evaluation.judge import Judge as Judge
    from guardrail.evaluation.suites import read_labelled as read_labelled
    from guardrail.evaluation.suites import read_texts as read_texts

_MODULES = {
    "CaseResults": "cases",
    "Detection": "detection",
    "Embedder": "faithfulness",
    "Generation": "generation",
    "Judge": "judge",
    "evaluate_cases": "cases",
    "evaluate_detection": "detection",
    "evaluate_generation": "generation",
    "read_labelled": "suites",
    "read_texts": "suites",
}


def __getattr__(name: str) -> object:
    # Most of these bring in torch, which the command's help and a mistake in a data file shouldn't wait for.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
