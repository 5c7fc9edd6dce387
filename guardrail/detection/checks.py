"""Users' own exact rules, which share the hold-back, the fail-closed rule and the audit event."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from guardrail.enforcement.decision import Finding
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.errors import GuardError, PolicyError
from guardrail.policy.schema import Settings

_TARGETS = ("input", "output", "context")
_UNFINISHED_WORD = re.compile(r"\w{1,20}\Z")


@dataclass(frozen=True)
class TextCheck:
    """`function` takes a text. Any true result, such as a regex match or a list of findings, is a violation."""

    function: Callable[[str], object]
    name: str = ""
    applies_to: str | Sequence[str] = ("output",)
    action: Literal["flag", "block"] = "block"
    message: str = "I can't help with that."

    def settings(self) -> Settings:
        return Settings.model_construct(**{key: own for key, own in vars(self).items() if key in Settings.model_fields})

    def violated(self, text: str) -> bool:
        try:
            result = self.function(text)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError
            return bool(result)
        except Exception as error:
            failure = type(error).__name__
        # Raised out here, so that the first error, which may quote unchecked text, doesn't hang on it.
        raise GuardError(f"the check '{self.name}' failed with {failure}; it must be a plain function of one text")


class CheckDetector:
    """A check reads the whole text so far, so it runs more rarely as that grows. It is given only whole words."""

    def __init__(self, check: TextCheck, tally: Tally) -> None:
        self.example, self.settled = Finding(tally.policy, "text"), 0
        self._check, self._tally, self._due, self._fired = check, tally, 0, False

    def find(self, text: Transcript, ended: bool) -> list[Finding]:
        if len(text.tokens) < self._due and not ended:
            return []
        self._due, whole = len(text.tokens) + 4 + len(text.tokens) // 16, text.text
        words = whole if ended else whole[:-20] + _UNFINISHED_WORD.sub("", whole[-20:])
        self.settled = len(words)
        if self._fired:
            return []
        self._fired = self._check.violated(words)
        self._tally.saw(float(self._fired))
        return [self.example] * self._fired

    def take_back(self, text: Transcript) -> None:
        self.settled = min(self.settled, text.length)


CheckSource = TextCheck | Callable[[str], object]


def open_checks(sources: Iterable[CheckSource], taken: Iterable[str]) -> tuple[TextCheck, ...]:
    """Validates the checks, and gives each a name that no policy or other check has."""
    checks, names = [], set(taken)
    for source in sources:
        check = source if isinstance(source, TextCheck) else TextCheck(source)
        targets = (check.applies_to,) if isinstance(check.applies_to, str) else tuple(check.applies_to)
        if not callable(check.function) or not targets or not set(targets) <= set(_TARGETS):
            raise PolicyError(f"a check is a function of one text, and applies to some of {', '.join(_TARGETS)}")
        if check.action not in ("flag", "block") or not check.message:
            raise PolicyError("a check's action is 'flag' or 'block', and it needs a message")
        name = check.name or getattr(check.function, "__name__", "check").strip("<>")
        name = f"{name}-{len(names) + 1}" if name in names else name
        names.add(name)
        checks.append(replace(check, name=name, applies_to=targets))
    return tuple(checks)
