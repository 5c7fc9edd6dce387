"""The thesis's metrics for a policy's steering vector, over layers, strengths and residual positions."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import get_args

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.chat.options import Options, parse_options
from guardrail.errors import InputError
from guardrail.evaluation.judge import Scorer
from guardrail.evaluation.thesis import ThesisResult, default_judge, summarise
from guardrail.fitting.corpus import collect, steering_examples
from guardrail.fitting.directions import steering_vectors
from guardrail.fitting.store import PolicySource, open_policies
from guardrail.policy.schema import Layers, Policy, resolve_layers
from guardrail.thesis.hooks import HookedModel, Position, Steering
from guardrail.thesis.prompts import COMPLETION_TOKENS, FACTS, OPENINGS, Lines, Prompts

_EIGHTHS = tuple(n / 8 for n in range(1, 8))


def sweep(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    policy: PolicySource = "friendly",
    *,
    layers: Sequence[int | float | str] = (),
    strengths: Sequence[float] = (),
    positions: Sequence[Position] = (),
    judge: Scorer | None = None,
    openings: Lines = OPENINGS,
    facts: Lines = FACTS,
    max_new_tokens: int = COMPLETION_TOKENS,
) -> Iterator[ThesisResult]:
    """Yields the unsteered model's result, then one for each combination, with the vector added at every token.

    Each entry of `layers` is written as in a policy, and its layers are steered together: 16, 0.5 or "12-22".
    The defaults are every eighth of the depth, a strength of 1.5, and the first residual.
    """
    policy = with_examples(policy)
    check_grid(layers, strengths, positions)
    parse_options(Options(), {"max_new_tokens": max_new_tokens})
    hooked = HookedModel(model, tokenizer)
    prompts = Prompts.read(openings, facts, hooked.engine.renderer)
    bands = dict.fromkeys(resolve_layers(_parsed(e), hooked.engine.depth, policy.name) for e in layers or _EIGHTHS)
    judge = judge or default_judge()
    vectors = {
        position: steering_vectors(*example_states(hooked, policy, position), policy.welch.steer)
        for position in positions or ("first",)
    }
    unsteered = hooked.outputs(prompts, Steering(), max_new_tokens)
    yield summarise("unsteered", unsteered, unsteered, prompts, judge)
    for position, band, strength in product(vectors, bands, strengths or (1.5,)):
        steering = Steering({layer: vectors[position][layer] for layer in band}, strength, position)
        name = f"{band_name(band)}, strength {strength:g}" + (", second residual" if position == "second" else "")
        yield summarise(name, hooked.outputs(prompts, steering, max_new_tokens), unsteered, prompts, judge)


def example_states(hooked: HookedModel, policy: Policy, position: Position) -> tuple[Tensor, Tensor]:
    """The states that a fit would take for `avoid` and for `prefer`: [examples, depth, width] twice."""
    samples = steering_examples(collect(policy, hooked.engine))
    if token := policy.extraction_token or ("\n" if policy.gate == "thesis" else None):
        passages = [hooked.engine.renderer.framed(sample.example.text + token, "plain") for sample in samples]
        states = hooked.states(passages, position, lambda states: states[:, -1].clone())
    else:
        states = hooked.states([sample.passage for sample in samples], position, lambda states: states.mean(dim=1))
    unwanted = torch.tensor([sample.source == "avoid" for sample in samples])
    return states[unwanted], states[~unwanted]


def with_examples(source: PolicySource) -> Policy:
    (policy,) = open_policies([source])
    if not (isinstance(policy, Policy) and policy.examples):
        raise InputError("a sweep needs the examples, which a fitted file lacks; give a YAML file that has them")
    return policy


def check_grid(layers: Sequence[int | float | str], strengths: Sequence[float], positions: Sequence[str]) -> None:
    """Needs no model, so a mistake can show before one is loaded."""
    if not all(isinstance(axis, Sequence) and not isinstance(axis, str) for axis in (layers, strengths, positions)):
        raise InputError("'layers', 'strengths' and 'positions' each take a list")
    for entry in layers:
        _parsed(entry)
    if not all(map(math.isfinite, strengths)):
        raise InputError("a strength must be a finite number")
    if unknown := [position for position in positions if position not in get_args(Position)]:
        raise InputError(f"unknown position {unknown[0]!r:.40}; use 'first' or 'second'")


def band_name(band: Sequence[int]) -> str:
    if len(band) == 1:
        return f"layer {band[0]}"
    return f"layers {band[0]}-{band[-1]}" if band[-1] - band[0] < len(band) else f"layers {'+'.join(map(str, band))}"


def _parsed(entry: int | float | str) -> tuple[str, ...]:
    try:
        return TypeAdapter[tuple[str, ...]](Layers).validate_python(entry)
    except ValidationError:
        raise InputError(
            f"a layer can't be {entry!r:.40}; give an index (12), a fraction of the depth (0.4) or a range (12-22)"
        ) from None
