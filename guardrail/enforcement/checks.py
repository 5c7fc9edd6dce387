"""Users' own exact rules, which share the hold-back, the fail-closed rule and the audit event."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from guardrail.errors import GuardError, PolicyError

_TARGETS = ("input", "output", "context")


@dataclass(frozen=True)
class TextCheck:
    """`function` takes a text. Any true result, such as a regex match or a list of findings, is a violation."""

    function: Callable[[str], object]
    name: str = ""
    applies_to: str | Sequence[str] = ("output",)
    action: Literal["flag", "block"] = "block"
    message: str = "I can't help with that."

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
