"""The thesis's token-wise few-shot classifier, for any number of labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.chat.options import parse_batch, parse_text
from guardrail.engines.local.engine import LocalEngine
from guardrail.errors import InputError
from guardrail.fitting.directions import welch_mask

_SENSITIVITY = 25.0


@dataclass(frozen=True)
class ClassifiedToken:
    token: int
    text: str
    probabilities: dict[str, float]

    @property
    def label(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)


class TokenClassifier:
    """Gives each token of a text a probability for each label, from a few examples of each.

    That is a softmax over c(state, the label's mean state), with c = (cos + 1) / 2. What all states share would
    leave every label about as likely, so the states are first standardised on the examples' tokens.
    With a `sensitivity`, it is the thesis's equation instead: that factor, on the states as they are.
    `layer` is an index, or a fraction of the depth; the default is 20 of 32.
    `p_value` keeps the dimensions on which Welch's t-test tells some two labels apart; 1 keeps all.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        examples: Mapping[str, Sequence[str]],
        *,
        layer: int | float = 0.625,
        sensitivity: float | None = None,
        p_value: float = 0.01,
    ) -> None:
        _check_examples(examples)
        if not (sensitivity is None or 0 < sensitivity < math.inf) or not 0 < p_value <= 1:
            raise InputError("'sensitivity' must be above 0, and 'p_value' above 0 and at most 1")
        self._engine = LocalEngine(model, tokenizer)
        self.labels, self.sensitivity = tuple(examples), sensitivity or _SENSITIVITY
        self.layer = _index(layer, self._engine.depth)
        states = [self._extract(texts) for texts in examples.values()]
        groups = [torch.stack([own[-1:] for own in label]) for label in states]
        pairs = list(combinations(groups, 2))
        # Each further pair of labels is another chance for a dimension to pass by luck.
        corrected = p_value / len(pairs) if p_value < 1 else 1
        self._mask = torch.cat([welch_mask(one, other, corrected) for one, other in pairs]).any(dim=0)
        if not self._mask.any():
            raise InputError(
                f"the labels don't differ at layer {self.layer}; add examples, try another layer or raise 'p_value'"
            )
        means, self._centre = torch.cat([group.mean(dim=0) for group in groups]), torch.zeros(())
        self._scale = self._mask.float()
        if sensitivity is None:
            # An example has shown its label by its second half.
            halves = ([own[(len(own) - 1) // 2 :].mean(dim=0) for own in label] for label in states)
            means = torch.stack([torch.stack(label).mean(dim=0) for label in halves])
            self._centre = means.mean(dim=0)
            self._scale /= torch.cat([own for label in states for own in label]).std(dim=0).clamp(min=1e-6)
        self._means = self._directions(means)

    def classify(self, text: str) -> list[ClassifiedToken]:
        """One entry for each token. A token's label depends on the text up to it, and not on what follows."""
        return self.classify_batch([text])[0]

    def classify_batch(self, texts: Iterable[str]) -> list[list[ClassifiedToken]]:
        passages = [self._engine.renderer.framed(parse_text(text), "plain") for text in parse_batch(texts)]
        results: list[list[ClassifiedToken]] = [[] for _ in passages]
        for index, states in self._engine.states(passages, [self.layer]):
            rows = zip(passages[index].tokens, passages[index].pieces(), self._probabilities(states[0]), strict=True)
            results[index] = [
                ClassifiedToken(token, piece, dict(zip(self.labels, row.tolist(), strict=True)))
                for token, piece, row in rows
            ]
        return results

    def _probabilities(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, labels]."""
        similarity = (self._directions(hidden.float()) @ self._means.T + 1) / 2
        return (self.sensitivity * similarity).softmax(dim=-1)

    def _directions(self, states: Tensor) -> Tensor:
        return normalize((states - self._centre) * self._scale, dim=-1)

    def _extract(self, texts: Sequence[str]) -> list[Tensor]:
        """Each example's states. All end in a newline, so that their last ones differ in context and not in token."""
        passages = [self._engine.renderer.framed(text.strip() + "\n", "plain") for text in texts]
        found = {index: states[0].float() for index, states in self._engine.states(passages, [self.layer])}
        return [found[index] for index in range(len(texts))]


def _check_examples(examples: Mapping[str, Sequence[str]]) -> None:
    if not isinstance(examples, Mapping) or len(examples) < 2:
        raise InputError("give examples for two labels or more, as {'label': ['example', ...], ...}")
    for label, texts in examples.items():
        if isinstance(texts, str) or len(texts) < 2 or not all(isinstance(t, str) and t.strip() for t in texts):
            raise InputError(f"the label {label!r:.40} needs a list of two texts or more, none of them blank")


def _index(layer: int | float, depth: int) -> int:
    if isinstance(layer, float) and 0 <= layer <= 1:
        return min(round(layer * depth), depth - 1)
    if isinstance(layer, int) and 0 <= layer < depth:
        return layer
    raise InputError(f"'layer' can't be {layer!r:.40}; give an index from 0 to {depth - 1}, or a fraction of the depth")
