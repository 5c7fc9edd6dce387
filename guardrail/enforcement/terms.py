"""What is settled before a reply's first token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from guardrail.enforcement.checks import TextCheck
from guardrail.enforcement.scoring import Rule
from guardrail.policy.schema import Settings


@dataclass(frozen=True)
class Terms:
    """What is the same for all of a guard's replies."""

    rules: tuple[Rule, ...]
    enforce: bool
    holdback: int | None
    end_tokens: frozenset[int]
    checks: tuple[TextCheck, ...] = ()

    @property
    def window(self) -> int | None:
        """Text is only held if a policy could take it back."""
        judges: list[Settings | TextCheck] = [*(rule.policy for rule in self.rules), *self.checks]
        blocks = any(judge.action == "block" and "output" in judge.applies_to for judge in judges)
        return self.holdback if self.enforce and (blocks or any(rule.corrects for rule in self.rules)) else 0

    def unsteered(self) -> "Terms":
        """For text that can't or mustn't be rewritten: what would have been corrected is blocked."""
        rules = tuple(
            replace(rule, policy=rule.policy.model_copy(update={"action": "block"}))
            if rule.policy.action == "steer"
            else rule
            for rule in self.rules
        )
        return replace(self, rules=rules)

    def gates(self, steered: Collection[str]) -> list[float]:
        """Each policy's gate when no rewind has opened it. `steered` names those that the input set off."""
        return [float(self.enforce and (rule.ungated or rule.policy.name in steered)) for rule in self.rules]


@dataclass(frozen=True)
class Opening:
    """Where a reply starts from."""

    tokens: Sequence[int]
    lead: int = 0
    """How many of the last tokens belong to the newest turn."""
    steered: Collection[str] = ()
    """The policies that the input has set steering."""
    continues: bool = False
    """The reply goes on from the prompt's text, and doesn't start a turn."""
