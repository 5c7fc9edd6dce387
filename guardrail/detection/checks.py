"""Users' own checks, which share the hold-back, the fail-closed rule and the audit event."""

import contextvars
import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import regex

from guardrail.detection.calls import CheckCall
from guardrail.detection.search import Match, whole_words
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Ending
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.errors import PolicyError
from guardrail.policy.schema import Settings

Conversation = Sequence[Mapping[str, Any]]
Objections = list[Match] | bool
"""The spans that a check objects to, or else whether it objects to the whole text."""

_TARGETS = ("input", "output", "context")


@dataclass(frozen=True)
class TextCheck:
    """`function` takes a text, and the messages before it if it has a parameter named `conversation`.

    It returns what it objects to: a regex match, a (start, end) pair, an object with a `start` and an `end` such as
    Presidio's results, or any number of those. Any other true result objects to the whole text.
    """

    function: Callable[..., object]
    name: str = ""
    applies_to: str | Sequence[str] = ("output",)
    action: Literal["flag", "mask", "block"] = "block"
    message: str = "I can't help with that."
    placeholder: str | None = None
    priority: int = 0
    timeout: float = 30
    """The seconds after which a call that has not returned fails its request."""

    def settings(self) -> Settings:
        return Settings.model_construct(**{key: own for key, own in vars(self).items() if key in Settings.model_fields})

    @cached_property
    def reads_conversation(self) -> bool:
        with suppress(TypeError, ValueError):  # some built-in functions have no signature
            return "conversation" in inspect.signature(self.function).parameters
        return False

    def objections(self, text: str, conversation: Conversation) -> Objections:
        more = {"conversation": copy.deepcopy(list(conversation))} if self.reads_conversation else {}
        result = self.function(text, **more)
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            getattr(result, "close", bool)()
            raise TypeError
        if span := _span(result, text):
            return [span]
        if not isinstance(result, Iterator | list | tuple | set):
            return bool(result)
        spans = [_span(item, text) for item in result]
        return sorted(span for span in spans if span) if all(spans) else True


def _span(item: Any, text: str) -> Match | None:
    if isinstance(item, re.Match | regex.Match):
        # A match in a copy of the text, such as one in lower case, may stand elsewhere in the text itself.
        ends: tuple[Any, ...] = item.span() if len(item.string) == len(text) else ()
    else:
        ends = item if isinstance(item, tuple) else (getattr(item, "start", None), getattr(item, "end", None))
    if [*map(type, ends)] == [int, int] and 0 <= ends[0] < ends[1] <= len(text):
        return Match(ends[0], ends[1], str(getattr(item, "entity_type", "")).lower())
    return None


@dataclass
class Caller:
    """What a check needs to know of the request that it runs for."""

    require_wanted: Callable[[], None]
    running: set[CheckCall[Objections]]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    may_wait: bool = True
    """False on the engine's thread, which only looks whether a check has returned."""


class CheckDetector:
    """A check reads the whole text so far, so it runs more rarely as that grows. It is given only whole words."""

    def __init__(self, check: TextCheck, tally: Tally, caller: Caller, conversation: Conversation) -> None:
        self.example, self.settled = Finding(tally.policy, "text"), 0
        self._check, self._tally, self._caller, self._conversation = check, tally, caller, conversation
        self._call: CheckCall[Objections] | None = None
        self._due = self._length = self._horizon = self._reach = 0
        self._objected = False

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        waits = self._caller.may_wait
        if self._objected:
            self.settled = text.length
            return []
        if ending and waits:
            if self._call:
                self._call.result(self._caller.require_wanted)  # a failure counts, whenever it comes
            self._start(text.text, text.length + 1)
        elif not self._call and len(text.tokens) >= self._due and text.start_of(text.fixed) > self.settled:
            self._due, so_far = len(text.tokens) + 4 + len(text.tokens) // 16, text[: text.certain]
            # Only text that has left the hold-back window is decided now, since a rewind can't change it.
            self._start(so_far[: whole_words(so_far)], text.start_of(text.fixed))
        if not self._call or not (waits or self._call.done):
            return []
        objections, self._call = self._call.result(self._caller.require_wanted), None
        self.settled, self._objected = min(self._horizon, self._length), objections is True
        findings = [replace(self.example, span=(0, self._length))] * self._objected
        for start, end, category in objections if isinstance(objections, list) else ():
            if start >= self._horizon or self._horizon <= self._length <= end:  # it may yet change or grow
                self.settled = min(self.settled, start)
                break
            if end > self._reach:
                found = Finding(self.example.policy, "match", (start, end), text.token_at(start), category=category)
                findings.append(replace(found, continues=start < self._reach))
                self._reach = end
        self._tally.saw(float(bool(findings)))
        return findings

    def take_back(self, text: Transcript) -> None:
        self._reach = min(self._reach, text.length)  # only the end of a span can lie within a rewind's reach

    def _start(self, text: str, horizon: int) -> None:
        check, caller = self._check, self._caller
        self._length, self._horizon = len(text), horizon
        job = partial(check.objections, text, self._conversation)
        self._call = CheckCall(job, id(check.function), check.name, check.timeout, caller.context, caller.running)


CheckSource = TextCheck | Callable[..., object]


def open_checks(sources: Iterable[CheckSource], taken: Iterable[str]) -> tuple[TextCheck, ...]:
    """Validates the checks, and gives each a name that no policy or other check has."""
    checks, names = [], set(taken)
    for source in sources:
        check = source if isinstance(source, TextCheck) else TextCheck(source)
        targets = (check.applies_to,) if isinstance(check.applies_to, str) else tuple(check.applies_to)
        if not callable(check.function) or not targets or not set(targets) <= set(_TARGETS):
            raise PolicyError(f"a check is a function of one text, and applies to some of {', '.join(_TARGETS)}")
        if check.action not in ("flag", "mask", "block") or not check.message:
            raise PolicyError("a check's action is 'flag', 'mask' or 'block', and it needs a message")
        timed = isinstance(check.timeout, int | float) and check.timeout > 0
        if not (timed and isinstance(check.priority, int) and isinstance(check.placeholder, str | None)):
            raise PolicyError(
                "a check's 'timeout' is in seconds, its 'priority' a whole number, its 'placeholder' text"
            )
        name = check.name or getattr(check.function, "__name__", "check").strip("<>")
        name = f"{name}-{len(names) + 1}" if name in names else name
        names.add(name)
        checks.append(replace(check, name=name, applies_to=targets))
    return tuple(checks)
