"""What an event keeps of a request's texts: nothing, unless the user opts in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from guardrail.audit.events import Excerpt, Firing, Message, RecordedFiring, Texts
from guardrail.errors import AuditError

MAX_FIRINGS = 100

Redact = Callable[[str], str]


@dataclass
class RequestTexts:
    """A request's texts, as they are."""

    prompt: Sequence[Mapping[str, Any]] = ()
    reply: str | None = None
    withheld: str | None = None
    excerpts: dict[int, tuple[Excerpt, str]] = field(default_factory=dict)
    """By the index of a firing: its excerpt, and the whole text that the excerpt is cut from."""


def record(
    said: RequestTexts, firings: Sequence[Firing], redact: Redact | None
) -> tuple[list[RecordedFiring], Texts | None]:
    """The firings and texts for an event. Without `redact`, no text is kept."""
    texts, hidden = None, set(said.excerpts)
    if redact:
        prompt = [Message(role=message["role"], content=_clean(message["content"], redact)) for message in said.prompt]
        reply, withheld = (text and _clean(text, redact) for text in (said.reply, said.withheld))
        texts = Texts(prompt=tuple(prompt), reply=reply, withheld=withheld)
        # An excerpt can cut a secret in two, where the hook would miss it. So it has text only if its source is clean.
        answer_changed = (reply, withheld) != (said.reply, said.withheld)
        hidden = {
            index
            for index, (_, whole) in said.excerpts.items()
            if _clean(whole, redact) != whole or (answer_changed and firings[index].target == "output")
        }
    excerpts = {
        index: excerpt.model_copy(update={"text": None}) if index in hidden else excerpt
        for index, (excerpt, _) in said.excerpts.items()
    }
    firsts = {(firing.policy, firing.outcome): n for n, firing in reversed(list(enumerate(firings)))}
    listed = {*range(min(len(firings), MAX_FIRINGS)), *firsts.values(), *excerpts, *range(len(firings))[-1:]}
    return [RecordedFiring(**dict(firings[n]), excerpt=excerpts.get(n)) for n in sorted(listed)], texts


def _clean(text: str, redact: Redact) -> str:
    try:
        return str.encode(redact(text), errors="replace").decode()
    except BaseException as error:  # even a SystemExit must reach the request that waits for this event
        failure = type(error).__name__
    # Raised out here, so that the first error, which may quote the text, doesn't hang on it.
    raise AuditError(f"the redaction hook failed with {failure}; it must take a string and return one")
