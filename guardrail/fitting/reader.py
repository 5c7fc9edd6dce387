"""Reads the model's states on the texts of one or more fits."""

from collections.abc import Collection, Sequence

from torch import Tensor

from guardrail.engines.local.engine import LocalEngine
from guardrail.fitting.corpus import Sample
from guardrail.fitting.progress import Advance


class Reader:
    """Policies that are fitted together share its states on the bundled texts, which it keeps at all their `layers`.

    Progress counts one token through one layer as one unit of work.
    """

    def __init__(self, engine: LocalEngine, layers: Collection[int]) -> None:
        self.engine, self._layers = engine, sorted(layers)
        self._known: dict[tuple[tuple[int, ...], str], Tensor] = {}  # by frame and text

    def work(self, samples: Sequence[Sample]) -> int:
        """How much work `read` has with these samples."""
        examples = sum(len(sample.passage.tokens) for sample in samples if sample.is_example)
        others = sum(len(sample.passage.tokens) for sample in self._unread(samples))
        return examples * self.engine.depth + others * self._layers[-1]

    def read(self, samples: Sequence[Sample], layers: Sequence[int], advance: Advance) -> None:
        """Fills in the states. Only examples, which also give the steering vectors, go through the whole model."""
        examples, depth = [sample for sample in samples if sample.is_example], self.engine.depth
        for index, states in self.engine.states([sample.passage for sample in examples], range(depth)):
            examples[index].states, examples[index].pooled = states[list(layers)], states.float().mean(dim=1)
            advance(states.shape[1] * depth)
        unread = self._unread(samples)
        for index, states in self.engine.states([sample.passage for sample in unread], self._layers):
            self._known[_key(unread[index])] = states
            advance(states.shape[1] * self._layers[-1])
        own = slice(None) if list(layers) == self._layers else [self._layers.index(layer) for layer in layers]
        for sample in samples:
            if not sample.is_example:
                sample.states = self._known[_key(sample)][own, : len(sample.passage.tokens)]

    def extract(self, examples: Sequence[Sample], token: str, advance: Advance) -> None:
        """Lets the state of `token`, added to each example, stand for that example."""
        passages = [self.engine.renderer.framed(sample.example.text + token, "plain") for sample in examples]
        for index, states in self.engine.states(passages, range(self.engine.depth)):
            examples[index].pooled = states[:, -1].float()
            advance(len(examples[index].passage.tokens) * self.engine.depth)

    def _unread(self, samples: Sequence[Sample]) -> list[Sample]:
        lengths = {key: states.shape[1] for key, states in self._known.items()}
        return [s for s in samples if not s.is_example and lengths.get(_key(s), 0) < len(s.passage.tokens)]


def _key(sample: Sample) -> tuple[tuple[int, ...], str]:
    return sample.passage.frame, sample.example.text
