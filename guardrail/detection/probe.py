"""The detector of a fitted policy: it scores each token's cosines, and fires where a score reaches the threshold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from guardrail.audit.events import Alert, Excerpt
from guardrail.chat.replies import PolicyTrace
from guardrail.detection.matches import Excuses
from guardrail.detection.scoring import LOOKAHEAD, TOPIC_TOKENS, Rule, Score, around, share_verdict
from guardrail.detection.search import Finder, rest_of_word, whole_words
from guardrail.enforcement.decision import Finding, is_reportable
from guardrail.enforcement.detector import Ending
from guardrail.enforcement.readings import Floats, Reading, by_layer
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript

_EXCERPT_TOKENS = 16
_WORD_CHARACTERS = 64
_LINGERING_TOKENS = 8
_NEVER = -_LINGERING_TOKENS - 1
_STOPS = frozenset(".,;:!?")


class ProbeDetector:
    """A run of tokens that fire is one finding, with the score of its first token."""

    def __init__(self, rule: Rule, tally: Tally, exceptions: Sequence[Finder]) -> None:
        self.example = Finding(rule.policy, rule.bands[0].kind)
        self.settled, self.alerts = 0, True
        self._rule, self._tally, self._exceptions = rule, tally, exceptions
        self._excuses, self._searched = Excuses(exceptions), 0
        self._cosines: list[Floats] = []
        self._steering: list[Floats] = []
        self._scores: list[Score] = []
        self._masks = rule.policy.action == "mask" or is_reportable(self.example)
        self._judged = 0
        self._fired_at = self._word_at = _NEVER  # the last token that fired, and the last that did so as a word
        self._alert: Alert | None = None

    def read(self, reading: Reading) -> None:
        self._cosines.extend(reading.cosines)
        self._steering.extend(reading.steering)

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        scores, first = self._scores, self._judged
        for position in range(len(scores), self._ready(text, ending)):
            if not (score := self._score(text, position, ending)):
                break
            scores.append(score)
        if self._rule.is_topic and not first:
            if not scores or (len(scores) < TOPIC_TOKENS and not ending):
                return []
            share_verdict(scores)
            first = min(len(scores), TOPIC_TOKENS) - 1
        self._judged, self.settled = len(scores), text.start_of(len(scores))
        threshold = self._tally.threshold if self.alerts else self._rule.policy.threshold
        findings: list[Finding] = []
        for position, score in enumerate(scores[first:], first):
            self._tally.saw(score.value, score.cosines)
            if score.value < threshold or self._lingers(text, position):
                continue
            self._word_at = position if self._rule.is_suspect(score) else self._word_at
            continues, self._fired_at = self._fired_at == position - 1, position
            start, end = self._span(text, position, continues)
            if continues and findings:
                findings[-1] = replace(findings[-1], span=(findings[-1].span[0], end))
            else:
                where = self._rule.policy, score.kind, (start, end), position
                excerpt = self._excerpt(text, position + 1)
                alert = self._alert if threshold < self._rule.policy.threshold else None
                findings.append(Finding(*where, score.value, threshold, score.category, excerpt, continues, alert))
        return findings

    def take_back(self, text: Transcript) -> None:
        keep = len(text.tokens)
        del self._cosines[keep:], self._steering[keep:], self._scores[keep:]
        self._judged, self.settled = min(self._judged, keep), min(self.settled, text.length)
        self._excuses, self._searched = Excuses(self._exceptions), 0
        if self._fired_at >= keep:
            self._fired_at = self._word_at = _NEVER

    def alert(self, prompt: Reading | None = None, continued: bool = False) -> None:
        rule, tally = self._rule, self._tally
        lowered = rule.alert_threshold(in_same_text=continued or not prompt)
        if not prompt:
            self._alert, tally.threshold = "reply", lowered
        elif lowered < tally.threshold <= max(score.value for score in rule.scores(prompt.cosines)):
            self._alert, tally.threshold = "prompt", lowered

    def asks_for_report(self, prompt: Reading) -> bool | None:
        return self._rule.asks_for_report(prompt.cosines[-1])

    def trace(self, token: int) -> PolicyTrace:
        score, steering = self._scores[token], self._steering[token]
        steered = self._rule.steer_layers[: len(steering)]
        return PolicyTrace(score.value, by_layer(self._rule.layers, score.cosines), by_layer(steered, steering))

    def _ready(self, text: Transcript, ending: Ending) -> int:
        """How many tokens can be scored. One waits while an exception may cover it, or a mask needs its whole word."""
        known = text.length if ending else text.certain
        if self._exceptions:
            self._excuses.advance(text[self._searched : known], bool(ending))
            self._searched = max(known, self._searched)
        if ending or not (self._exceptions or self._masks):
            return len(self._cosines)
        end = min(self._excuses.search.settled if self._exceptions else known, text.start_of(len(self._cosines)))
        if self._masks:
            start = max(end - _WORD_CHARACTERS, 0)
            end = start + whole_words(text[start:end])
        return text.token_at(end)

    def _lingers(self, text: Transcript, position: int) -> bool:
        """The moving average stays high after a word, but what follows that word is no part of the violation."""
        score, since = self._scores[position], position - self._fired_at
        if self._rule.is_topic or since > _LINGERING_TOKENS:
            return False
        if since == 1 and text.pieces[position].strip() in _STOPS:
            return True
        if position - self._word_at <= _LINGERING_TOKENS:
            return not self._rule.is_suspect(score)
        return self._masks and score.value < self._scores[position - 1].value and self._rule.is_carried(score)

    def _score(self, text: Transcript, position: int, ending: Ending) -> Score | None:
        """None while the tokens that could excuse this one have yet to come."""
        previous, rule = self._scores[-1] if position else None, self._rule
        score = rule.score(self._cosines[position], position, previous)
        if rule.excuse and self._alert != "reply" and rule.is_suspect(score):
            if len(self._cosines) <= position + LOOKAHEAD and not ending:
                return None
            relief = rule.relief(self._cosines[around(position)])
            score = rule.score(self._cosines[position], position, previous, relief)
        if not (self._exceptions and self._excuses.covers(*_trimmed(text, position))):
            return score
        # An excused token is skipped, so that it raises the moving average of none that follow.
        if previous and self._rule.is_topic:
            return previous._replace(cosines=score.cosines)
        return score._replace(value=0.0, levels=previous.levels if previous else np.zeros_like(score.levels))

    def _span(self, text: Transcript, position: int, continues: bool) -> tuple[int, int]:
        """The whole words that a token is part of. A topic is a matter of the whole text."""
        if self._rule.is_topic:
            return 0, text.length
        first, last = text.word_as_read(position)
        start, end = _trimmed(text, first)[0], _trimmed(text, last)[1]
        before = text[max(start - _WORD_CHARACTERS, 0) : start + 1]
        start = text.start_of(position) if continues else start - max(len(before) - whole_words(before) - 1, 0)
        return start, end + max(rest_of_word(text[end - 1 : end + _WORD_CHARACTERS]) - 1, 0)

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


def _trimmed(text: Transcript, token: int) -> tuple[int, int]:
    """A token's characters without the space around them. One without text is part of the next character."""
    piece, start = text.pieces[token], text.start_of(token)
    start += len(piece) - len(piece.lstrip()) if piece.strip() else 0
    return start, start + max(len(piece.strip()), 1)
