"""The one step from a finding to an action."""

from dataclasses import dataclass
from typing import Literal

from guardrail.audit.events import Alert, Excerpt, Mode, Outcome
from guardrail.policy.schema import Settings

EXACT_THRESHOLD = 0.5
"""An exact rule scores 0 or 1, so this is the threshold that its events show."""


@dataclass(frozen=True)
class Finding:
    """A place in a text that breaks a policy."""

    policy: Settings
    scope: Literal["word", "passage", "topic", "match", "text"]
    """A probe fires on one of the first three. An exact rule gives a "match", or else objects to the whole "text"."""
    span: tuple[int, int] = (0, 0)  # in characters
    token: int = 0
    score: float = 1.0
    threshold: float = EXACT_THRESHOLD
    category: str = ""
    excerpt: Excerpt | None = None
    continues: bool = False
    """It extends the detector's previous finding."""
    alert: Alert | None = None

    @property
    def placeholder(self) -> str:
        return self.policy.placeholder_for(self.category)


@dataclass(frozen=True)
class Abilities:
    """What a route can do about a finding at this point of a request."""

    stop: bool = True
    """False where the guard only gives a verdict, as in `check`."""
    newest: bool = True
    """False for an earlier turn of a chat."""
    mask: bool = True
    """False where an edit would break the text, as in a tool call."""
    steer: Literal["no", "ahead", "now"] = "no"
    """Whether our own model is about to write the reply, or is writing it."""
    rewind: bool = False
    reported: bool = False
    """The reply reports someone's words, as a translation does, so other words in their place would be a lie."""


def is_reportable(finding: Finding) -> bool:
    """Whether it is about words that would otherwise be rewritten. A topic has no such words."""
    return finding.policy.action == "steer" and finding.policy.gate == "calibrated" and finding.scope != "topic"


def decide(finding: Finding, mode: Mode, can: Abilities) -> Outcome:
    """The policy's own action, or the next stronger one that the route can carry out."""
    policy, has_vectors = finding.policy, finding.scope not in ("match", "text")
    if mode == "monitor" or policy.action == "flag":
        return "flag"
    if can.reported and is_reportable(finding):
        return "mask" if can.mask else "block"
    # A finding about the whole text has nothing to mask but all of it, which is only worth doing if nothing can stop.
    if policy.action == "mask" and can.mask and (finding.scope not in ("topic", "text") or not can.stop):
        return "mask"
    if not can.stop:
        return "flag"
    if not can.newest:
        return "omit"
    if policy.action == "steer":
        # The other gates are open from a reply's first token on, so they have nothing to take back.
        if has_vectors and (can.steer == "ahead" or (can.steer == "now" and policy.gate != "calibrated")):
            return "steer"
        if can.rewind:
            return "rewind"
    return "block"
