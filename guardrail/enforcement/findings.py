"""What the policies saw and did in one request, gathered for its reply and its audit event."""

from collections.abc import Sequence

import numpy as np

from guardrail.audit.events import Excerpt, Firing, PolicyResult, Taken
from guardrail.audit.recording import Said
from guardrail.enforcement.checks import TextCheck
from guardrail.enforcement.scoring import Rule, Score
from guardrail.latent.arrays import Floats

_CHECK_THRESHOLD = 0.5
_FIRST_EXCERPTS = 8
_EXCERPT_TOKENS = 16


class Tally:
    """One policy's peaks."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.threshold = rule.policy.threshold
        """The one in force, which an alert lowers."""
        self.score: float | None = None
        self.cosines: Floats = np.full(len(rule.layers), -np.inf)
        self.steered_tokens = 0
        self.steering = 0.0

    def saw(self, score: float, cosines: Floats) -> None:
        self.score = max(self.score or 0.0, score)
        self.cosines = np.maximum(self.cosines, cosines)

    def steered(self, amounts: Floats) -> None:
        """`amounts` is [tokens, layers]."""
        if amounts.any():
            self.steered_tokens += int(amounts.any(axis=1).sum())
            self.steering = max(self.steering, float(np.abs(amounts).max()))


class Findings:
    def __init__(self, rules: Sequence[Rule], checks: Sequence[TextCheck] = ()) -> None:
        self.checks = checks
        self._verdicts: dict[str, float] = {}  # of the checks that ran
        self.tallies = [Tally(rule) for rule in rules]
        self.firings: list[Firing] = []
        self.said = Said()

    def fired(self, rule: Rule, score: Score, seen: tuple[Excerpt, str], **details: object) -> None:
        """`seen` is the excerpt that ends at this score, and the whole text that it is cut from."""
        excerpts = self.said.excerpts
        if len(excerpts) > _FIRST_EXCERPTS:
            excerpts.popitem()
        excerpts[len(self.firings)] = seen
        known = {"policy": rule.policy.name, "score": round(score.value, 4), "category": score.category}
        self.firings.append(Firing.model_validate({"threshold": rule.policy.threshold} | known | details))

    def violated(self, text: str, target: str) -> list[TextCheck]:
        """Runs the users' checks for this target."""
        ran = {check.name: check.violated(text) for check in self.checks if target in check.applies_to}
        for name, violated in ran.items():
            self._verdicts[name] = max(self._verdicts.get(name, 0.0), float(violated))
        return [check for check in self.checks if ran.get(check.name)]

    def caught(self, check: TextCheck, **details: object) -> None:
        known = {"policy": check.name, "score": 1.0, "threshold": _CHECK_THRESHOLD, "category": "", "token": 0}
        self.firings.append(Firing.model_validate(known | details))

    @property
    def action(self) -> Taken:
        """The strongest action taken."""
        outcomes = {firing.outcome for firing in self.firings}
        if "block" in outcomes:
            return "block"
        if outcomes & {"steer", "rewind"} or any(tally.steered_tokens for tally in self.tallies):
            return "steer"
        return "flag" if outcomes else "pass"

    @property
    def scores(self) -> dict[str, float]:
        return {tally.rule.policy.name: tally.score or 0.0 for tally in self.tallies} | self._verdicts

    def results(self) -> tuple[PolicyResult, ...]:
        fired = {firing.policy for firing in self.firings}
        checks = tuple(
            PolicyResult(
                name=check.name,
                hash="",
                action=check.action,
                fired=check.name in fired,
                threshold=_CHECK_THRESHOLD,
                score=self._verdicts.get(check.name),
                layers={},
                steered_tokens=0,
                steering=0.0,
            )
            for check in self.checks
        )
        policies = tuple(
            PolicyResult(
                name=tally.rule.policy.name,
                hash=tally.rule.hash,
                action=tally.rule.policy.action,
                fired=tally.rule.policy.name in fired or tally.steered_tokens > 0,
                threshold=round(tally.threshold, 4),
                score=None if tally.score is None else round(tally.score, 4),
                layers={} if tally.score is None else by_layer(tally.rule.layers, tally.cosines),
                steered_tokens=tally.steered_tokens,
                steering=round(tally.steering, 4),
            )
            for tally in self.tallies
        )
        return policies + checks


def by_layer(layers: Sequence[int], values: Floats) -> dict[int, float]:
    return {layer: round(value, 4) for layer, value in zip(layers, values.tolist(), strict=True)}


def excerpt(
    rule: Rule, scores: Sequence[Score], pieces: Sequence[str], steering: Sequence[Floats], end: int
) -> Excerpt:
    """The last tokens before `end`. Two decimals draw a heat map; more would begin to identify the tokens."""
    span = slice(max(end - _EXCERPT_TOKENS, 0), end)
    return Excerpt(
        first=span.start,
        layers=rule.layers,
        scores=tuple(round(score.value, 2) for score in scores[span]),
        cosines=tuple(tuple(round(value, 2) for value in score.cosines.tolist()) for score in scores[span]),
        steering=tuple(round(float(np.abs(amounts).max(initial=0)), 2) for amounts in steering[span])
        or (0.0,) * (end - span.start),
        text=tuple(pieces[span]),
    )
