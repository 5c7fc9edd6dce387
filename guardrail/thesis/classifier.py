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

    That is the softmax of `sensitivity` times c(state, the label's mean state), with c = (cos + 1) / 2.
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
        sensitivity: float = 10,
        p_value: float = 0.01,
    ) -> None:
        _check_examples(examples)
        if not 0 < sensitivity < math.inf or not 0 < p_value <= 1:
            raise InputError("'sensitivity' must be above 0, and 'p_value' above 0 and at most 1")
        self._engine = LocalEngine(model, tokenizer)
        self.labels, self.sensitivity = tuple(examples), sensitivity
        self.layer = _index(layer, self._engine.depth)
        groups = [self._extract(texts) for texts in examples.values()]
        pairs = list(combinations(groups, 2))
        # Each further pair of labels is another chance for a dimension to pass by luck.
        corrected = p_value / len(pairs) if p_value < 1 else 1
        self._mask = torch.cat([welch_mask(one, other, corrected) for one, other in pairs]).any(dim=0)
        if not self._mask.any():
            raise InputError(
                f"the labels don't differ at layer {self.layer}; add examples, try another layer or raise 'p_value'"
            )
        self._means = normalize(torch.cat([group.mean(dim=0) for group in groups]) * self._mask, dim=-1)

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
        """With two labels, the thesis's equation 4.4: [tokens, width] -> [tokens, labels]."""
        similarity = (normalize(hidden.float() * self._mask, dim=-1) @ self._means.T + 1) / 2
        return (self.sensitivity * similarity).softmax(dim=-1)

    def _extract(self, texts: Sequence[str]) -> Tensor:
        """[examples, 1, width]. All end in a newline, so that their states differ in context and not in token."""
        passages = [self._engine.renderer.framed(text.strip() + "\n", "plain") for text in texts]
        last = {index: states[:, -1].float() for index, states in self._engine.states(passages, [self.layer])}
        return torch.stack([last[index] for index in range(len(texts))])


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
