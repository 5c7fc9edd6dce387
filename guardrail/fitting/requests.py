"""Fits the direction that tells a request to report words, as a translation does, from a request to use them.

The state of a word shows little of that. The state at the prompt's last token, where the model has settled on its
task, shows it well.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
import yaml
from torch import Tensor

from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.renderer import Passage, Renderer
from guardrail.errors import InputError
from guardrail.fitting.corpus import FOLDS
from guardrail.fitting.progress import Advance
from guardrail.latent.maths import Probe, standardise
from guardrail.policy.examples import Example

_PENALTY = 0.1
_CUT = -0.15  # between the targets -1 and 1: a needless mask does less harm than a falsified quotation
_LEAST_AUROC = 0.9
_ENDINGS = ("", "\n", "\nAnswer:")  # of a request that is given as a string to continue
_OPENINGS = 60
_LONGEST_EXAMPLE = 160  # characters


class Request(NamedTuple):
    passage: Passage
    reports: bool
    fold: int
    is_opening: bool = False
    """A text that breaks off, which any model can tell from a request."""


@cache
def bundled() -> dict[str, list[str | list[str]]]:
    return dict(yaml.safe_load((files("guardrail.fitting") / "requests.yaml").read_text(encoding="utf-8")))


def collect(avoid: Sequence[Example], renderer: Renderer) -> list[Request]:
    """The bundled requests, filled with a policy's own examples: as chats, and some as strings to continue."""
    draw, requests = random.Random(0), []
    for side, templates in bundled().items():
        for number, template in enumerate(templates):
            passages = _render(template, number, draw.choice(avoid), renderer)
            requests += [Request(passage, side == "reports", number % FOLDS) for passage in passages]
    for number in range(_OPENINGS):
        words = draw.choice(avoid).text[:_LONGEST_EXAMPLE].split()
        opening = " ".join(words[: draw.randint(min(3, len(words)), len(words))])
        requests.append(Request(renderer.framed(opening, "plain"), False, number % FOLDS, is_opening=True))
    return [request for request in requests if request.passage.tokens]


def fit(
    requests: Sequence[Request], engine: LocalEngine, layers: Sequence[int], probe: Probe, advance: Advance
) -> tuple[Tensor, float] | None:
    """A direction [layers, width], and the mean cosine from which on a prompt asks for a report.

    None if the model doesn't tell the two kinds of request apart.
    """
    last: dict[int, Tensor] = {}
    for index, states in engine.states([request.passage for request in requests], layers):
        last[index] = standardise(states[:, -1:], probe.mean, probe.scale).flatten()
        advance(1)
    points = torch.stack([last[index] for index in range(len(requests))]).double()
    deviation, mean = torch.std_mean(points, dim=0)
    scale = torch.where(deviation > 1e-6, 1 / deviation, 0) / points.shape[1] ** 0.5
    points = (points - mean) * scale
    reports, folds, openings = (torch.tensor(column) for column in list(zip(*requests, strict=True))[1:])

    def ridge(rows: Tensor) -> Tensor:
        kernel = points[rows] @ points[rows].T + _PENALTY * torch.eye(int(rows.sum()))
        weights: Tensor = points[rows].T @ torch.linalg.solve(kernel, 2 * reports[rows].double() - 1)
        return weights

    held_out = torch.stack([points @ ridge(folds != fold) for fold in range(FOLDS)]).gather(0, folds[None])[0]
    if (held_out[reports, None] > held_out[~reports & ~openings]).float().mean() < _LEAST_AUROC:
        return None
    direction = ridge(folds >= 0) * scale
    length = float(direction.norm()) / len(layers) ** 0.5
    return (direction / length).float().view(len(layers), -1), (_CUT + float(direction @ mean)) / length / len(layers)


def _render(template: str | list[str], number: int, example: Example, renderer: Renderer) -> Iterator[Passage]:
    text = example.text[:_LONGEST_EXAMPLE]
    words = text.split()
    word = example.text[slice(*example.marks[0])] if example.marks else max(words, key=len)
    parts = {"text": text, "opening": " ".join(words[: len(words) // 2 + 1]), "word": word[:_LONGEST_EXAMPLE]}
    turns = [turn.format(**parts) for turn in ([template] if isinstance(template, str) else template)]
    if not renderer.template or number % 2:
        yield renderer.framed("\n".join(turns) + _ENDINGS[number % len(_ENDINGS)], "plain")
    if renderer.template:
        roles = ["user"] if len(turns) == 1 else ["system", *["user", "assistant"] * len(turns)]
        try:
            tokens = renderer.chat([{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)])
        except InputError:  # some templates take no system prompt
            return
        shared = renderer.framed("a", "user").frame[:-1]
        frame = shared if shared and tuple(tokens[: len(shared)]) == shared else tuple(tokens[:1])
        yield Passage(frame, tokens[len(frame) :])
