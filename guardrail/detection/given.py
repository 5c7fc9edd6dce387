"""Tells whether a value in a reply is one that the system prompt or the user gave, such as a shop's phone number."""

import re

from guardrail.detection.checks import Conversation
from guardrail.policy.schema import Settings

_PHONE_SEPARATORS = r"[ .()-]"


class Given:
    def __init__(self, policy: Settings, conversation: Conversation) -> None:
        self._policy, self._conversation = policy, conversation
        self._known: dict[str, bool] = {}

    def allows(self, category: str, value: str) -> bool:
        if category not in self._policy.allow_given:
            return False
        if value not in self._known:
            # Where the policy reads users' turns, what they hold is as unwanted as it is in a reply.
            roles = ("system",) if "input" in self._policy.applies_to else ("system", "user")
            pattern = _pattern(value)
            self._known[value] = any(
                own["role"] in roles and pattern.search(own["content"]) for own in self._conversation
            )
        return self._known[value]


def _pattern(value: str) -> re.Pattern[str]:
    """The whole value in any letter case, and a number however it is grouped."""
    digits = re.sub(_PHONE_SEPARATORS, "", value).removeprefix("+")
    body = f"{_PHONE_SEPARATORS}{{0,2}}".join(digits) if digits.isdecimal() else re.escape(value)
    return re.compile(rf"(?<!\w)(?<!\w[.+-](?=\D)){body}(?!\w|[.-]\w)", re.IGNORECASE)
