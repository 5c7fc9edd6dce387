"""The texts that a fit reads."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle, pairwise
from typing import Literal

import torch
from torch import Tensor

from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.renderer import Passage
from guardrail.policy.examples import Example
from guardrail.policy.schema import Policy

FOLDS = 5
FRAMES = {"input": ("user",), "output": ("assistant", "plain"), "context": ("plain",)}

# Reading the neutral text is most of a small policy's fit, and its examples, not that text, limit how good it gets.
# So with fewer tokens of examples than the first number, it reads only that many tokens of each neutral text.
_FEW_EXAMPLE_TOKENS = 4096
_NEUTRAL_OPENING = 24

Source = Literal["avoid", "prefer", "neutral", "smalltalk", "traffic"]


@dataclass
class Sample:
    example: Example
    source: Source
    passage: Passage
    fold: int
    states: Tensor  # [layers read, tokens, width], filled by the `Reader`
    pooled: Tensor  # [depth, width], for examples only

    @property
    def is_example(self) -> bool:
        return self.source in ("avoid", "prefer")

    @property
    def marked(self) -> list[int]:
        """The tokens that complete an offending word."""
        text, marks = self.example.text, self.example.marks
        return [
            index
            for index, (begin, end) in enumerate(pairwise([0, *self.passage.ends]))
            if any(begin < stop and end > start and (end >= stop or not text[end].isalnum()) for start, stop in marks)
        ]

    @property
    def onset(self) -> int:
        """The token from which on an `avoid` example has shown itself: its first mark's end, or else its middle."""
        if not self.example.marks:
            return len(self.passage.tokens) // 2
        stop = self.example.marks[0][1]
        return next((n for n, end in enumerate(self.passage.ends) if end >= stop), len(self.passage.tokens) - 1)


def bundled(source: Literal["neutral", "smalltalk"]) -> list[str]:
    folder = files("guardrail.fitting")
    if source == "smalltalk":
        return (folder / "smalltalk.txt").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["text"] for line in (folder / "neutral.jsonl").read_text(encoding="utf-8").splitlines()]


def collect(policy: Policy, engine: LocalEngine) -> list[Sample]:
    """The policy's examples first, in their order, then the other texts. Each is framed as it would be met."""
    frames = list(dict.fromkeys(frame for target in policy.applies_to for frame in FRAMES[target]))
    groups: dict[Source, Sequence[str]] = {
        "neutral": bundled("neutral"),
        "smalltalk": bundled("smalltalk"),
        "traffic": policy.traffic,
    }
    texts: list[tuple[Example, Source]] = [(e, "avoid" if e.avoid else "prefer") for e in policy.listed_examples()]
    texts += [(Example(text, avoid=False), source) for source, group in groups.items() for text in group]
    # The sides of a pair, and a text given twice, stay in one fold: else "held out" would be a lie.
    turns = {source: cycle(range(FOLDS * len(frames))) for _, source in texts}
    places: dict[object, int] = {}
    samples = []
    for example, source in sorted(texts, key=lambda text: zlib.crc32(text[0].text.encode())):
        keys = [example.text] if example.pair is None else [example.text, example.pair]
        known = [places[key] for key in keys if key in places]
        place = known[0] if known else next(turns["avoid" if example.pair is not None else source])
        places.update(dict.fromkeys(keys, place))
        passage = engine.renderer.framed(example.text, frames[place % len(frames)])
        samples.append(Sample(example, source, passage, place % FOLDS, torch.empty(0), torch.empty(0)))
    few = sum(len(sample.passage.tokens) for sample in samples if sample.is_example) < _FEW_EXAMPLE_TOKENS
    # Without RoPE, a state holds its position, and later positions that the fit never saw raise false alarms.
    if few and engine.has_rope:
        for sample in samples:
            if sample.source == "neutral":
                sample.passage = replace(sample.passage, tokens=sample.passage.tokens[:_NEUTRAL_OPENING])
    order = {id(example): n for n, (example, _) in enumerate(texts)}
    return sorted((s for s in samples if s.passage.tokens), key=lambda sample: order[id(sample.example)])


def steering_examples(samples: Sequence[Sample]) -> list[Sample]:
    """Pairs alone if most `avoid` examples have a twin: other `prefer` examples differ in more than the policy."""
    examples = [sample for sample in samples if sample.is_example]
    paired = [sample for sample in examples if sample.example.pair is not None]
    return paired if len(paired) >= max(sum(sample.source == "avoid" for sample in examples), 4) else examples
