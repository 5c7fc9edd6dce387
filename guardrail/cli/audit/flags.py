"""The flags that choose audit logs, and events in them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from guardrail.audit.events import RequestEvent
from guardrail.audit.log import default_log
from guardrail.audit.paths import distinct
from guardrail.audit.reader import Filter, Skipped, read_requests
from guardrail.cli.terminal import note
from guardrail.errors import InputError

Files = Annotated[
    list[Path] | None, Argument(help="Logs, gzipped or not.", metavar="[FILE]...", show_default="the default log")
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Action(StrEnum):
    PASS = "pass"
    FLAG = "flag"
    MASK = "mask"
    STEER = "steer"
    BLOCK = "block"


def _filter(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Filter", **more)


def note_skip(skipped: Skipped) -> None:
    note(str(skipped))


@dataclass(frozen=True)
class FilterFlags:
    files: Files = None
    since: Annotated[
        str | None, _filter("From this ISO time (UTC unless it has a zone), or this long ago: 2h.", metavar="TIME")
    ] = None
    until: Annotated[str | None, _filter("Before this time.", metavar="TIME")] = None
    policy: Annotated[
        list[str] | None, _filter("Requests on which this policy fired. Repeatable.", "--policy", "-p", metavar="NAME")
    ] = None
    action: Annotated[list[Action] | None, _filter("Requests with this action. Repeatable.")] = None
    metadata: Annotated[list[str] | None, _filter("Requests with this metadata. Repeatable.", metavar="KEY=VALUE")] = (
        None
    )

    @property
    def paths(self) -> list[Path]:
        return distinct(self.files or default_log())

    def filter(self) -> Filter:
        since, until = _time("--since", self.since), _time("--until", self.until)
        if since and until and since >= until:
            raise InputError("--since must be earlier than --until")
        actions = [str(action) for action in self.action or ()]
        return Filter(since, until, self.policy or (), actions, pairs("--metadata", "KEY=VALUE", self.metadata))

    def requests(self) -> Iterator[RequestEvent]:
        """Skipped lines are reported on stderr."""
        return read_requests(self.paths, self.filter(), note_skip)


def pairs(flag: str, form: str, items: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} can't be {item!r:.40}; give {form}")
        if key in found:
            raise InputError(f"{flag} has {key!r:.40} twice; give it once")
        found[key] = value
    return found


def _time(flag: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        time = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise InputError(
            f"{flag} can't be {text!r:.40}; give a time such as 2026-03-01T14:00, or an age such as 30m, 2h or 7d"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
