"""The detector of a fitted policy: it scores each token's cosines, and fires where a score reaches the threshold."""

from dataclasses import replace

import numpy as np

from guardrail.audit.events import Excerpt
from guardrail.chat.replies import PolicyTrace
from guardrail.detection.scoring import TOPIC_TOKENS, Rule, Score, share_verdict
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.readings import Floats, Reading, by_layer
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript

_EXCERPT_TOKENS = 16


class ProbeDetector:
    """A run of tokens that fire is one finding, with the score of its first token."""

    def __init__(self, rule: Rule, tally: Tally) -> None:
        self.example = Finding(rule.policy, rule.bands[0].kind)
        self.settled, self.alerts = 0, True
        self._rule, self._tally = rule, tally
        self._cosines: list[Floats] = []
        self._steering: list[Floats] = []
        self._scores: list[Score] = []
        self._judged = 0
        self._fired_at = -2

    def read(self, reading: Reading) -> None:
        self._cosines.extend(reading.cosines)
        self._steering.extend(reading.steering)

    def find(self, text: Transcript, ended: bool) -> list[Finding]:
        scores, first = self._scores, self._judged
        for position in range(len(scores), len(self._cosines)):
            scores.append(self._rule.score(self._cosines[position], position, scores[-1] if scores else None))
        if self._rule.is_topic and not first:
            if not scores or (len(scores) < TOPIC_TOKENS and not ended):
                return []
            share_verdict(scores)
            first = min(len(scores), TOPIC_TOKENS) - 1
        self._judged, self.settled = len(scores), text.start_of(len(scores))
        threshold = self._tally.threshold if self.alerts else self._rule.policy.threshold
        findings: list[Finding] = []
        for position, score in enumerate(scores[first:], first):
            self._tally.saw(score.value, score.cosines)
            if score.value < threshold:
                continue
            start, end = text.start_of(position), text.start_of(position + 1)
            continues, self._fired_at = self._fired_at == position - 1, position
            if continues and findings:
                findings[-1] = replace(findings[-1], span=(findings[-1].span[0], end))
            else:
                where = self._rule.policy, score.kind, (start, end), position
                excerpt = self._excerpt(text, position + 1)
                findings.append(Finding(*where, score.value, threshold, score.category, excerpt, continues))
        return findings

    def take_back(self, text: Transcript) -> None:
        keep = len(text.tokens)
        del self._cosines[keep:], self._steering[keep:], self._scores[keep:]
        self._judged, self.settled = min(self._judged, keep), min(self.settled, text.length)

    def alert(self, prompt: Reading | None = None) -> None:
        lowest, tally = self._rule.alert_threshold, self._tally
        if lowest < tally.threshold:
            peak = max(score.value for score in self._rule.scores(prompt.cosines)) if prompt else 1.0
            # A prompt that only comes near the threshold lowers it part of the way.
            tally.threshold = min(lowest + 2 * max(tally.threshold - peak, 0), tally.threshold)

    def trace(self, token: int) -> PolicyTrace:
        score, steering = self._scores[token], self._steering[token]
        steered = self._rule.steer_layers[: len(steering)]
        return PolicyTrace(score.value, by_layer(self._rule.layers, score.cosines), by_layer(steered, steering))

    def _excerpt(self, text: Transcript, end: int) -> Excerpt:
        """The last tokens before `end`. Two decimals draw a heat map; more would begin to identify the tokens."""
        span = slice(max(end - _EXCERPT_TOKENS, 0), end)
        return Excerpt(
            first=span.start,
            layers=self._rule.layers,
            scores=tuple(round(score.value, 2) for score in self._scores[span]),
            cosines=tuple(tuple(round(value, 2) for value in score.cosines.tolist()) for score in self._scores[span]),
            steering=tuple(round(float(np.abs(amounts).max(initial=0)), 2) for amounts in self._steering[span]),
            text=tuple(text.pieces[span]),
        )
