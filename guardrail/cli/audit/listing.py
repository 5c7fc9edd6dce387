"""`latentguard audit list` and `tail`."""

import heapq
import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Annotated

from typer import Option

from guardrail.audit.events import AnyEvent, RequestEvent
from guardrail.audit.follow import Follower
from guardrail.audit.reader import read_events
from guardrail.cli.audit.flags import FilterFlags, note_skip
from guardrail.cli.audit.output import FormatFlags, clock, one_line, say_csv
from guardrail.cli.flags import with_flags
from guardrail.cli.terminal import note, say_json

_POLL_SECONDS = 0.2
# Fixed widths let each row be printed as it is read.
_ROW = "{:20}  {:32}  {:6}  {:14}  {:>7}  {}"
_CSV = (
    *("time", "request_id", "kind", "mode", "model", "action", "finish_reason", "error", "fired"),
    *("prompt_tokens", "completion_tokens", "latency_ms", "scores", "metadata"),
)


@with_flags
def list_requests(
    chosen: FilterFlags,
    output: FormatFlags,
    limit: Annotated[int | None, Option("--limit", "-n", min=1, help="Stop after this many.")] = None,
) -> None:
    """List requests, in the order of the files."""
    requests = islice(chosen.requests(), limit and min(limit, sys.maxsize))
    first = list(islice(requests, 1))  # so that a missing file shows before the header
    _header(output)
    _rows(chain(first, requests), output)
    if not first:
        note("No request matches.")


@with_flags
def tail(
    chosen: FilterFlags,
    output: FormatFlags,
    count: Annotated[int, Option("--lines", "-n", min=0, help="How many to show at first.")] = 10,
    follow: Annotated[bool, Option("--follow", "-f", help="Wait for more, through rotations.")] = False,
) -> None:
    """Show the latest requests."""
    wanted = chosen.filter()
    live = [path for path in chosen.paths if follow and path.suffix != ".gz"]
    for path in live:
        if not path.exists():
            note(f"Waiting for {path}")
    with ExitStack() as stack:
        followers = [stack.enter_context(closing(Follower(path, note_skip))) for path in live]

        def matching(earlier: Iterable[AnyEvent] = ()) -> Iterator[RequestEvent]:
            events = chain(earlier, *(follower.poll() for follower in followers))
            return (event for event in events if isinstance(event, RequestEvent) and wanted.matches(event))

        still = read_events([path for path in chosen.paths if path not in live], on_skip=note_skip)
        # At least one is asked for, or nothing would be read and the first poll would give the whole log.
        latest = heapq.nlargest(count or 1, enumerate(matching(still)), key=lambda item: (item[1].time, item[0]))
        _header(output)
        _rows((event for _, event in reversed(latest[:count])), output)
        while followers:
            time.sleep(_POLL_SECONDS)
            _rows(matching(), output)


def _header(output: FormatFlags) -> None:
    if output.csv:
        say_csv(_CSV)
    elif not output.json:
        print(_ROW.format("time", "request", "action", "finish", "ms", "fired"))


def _rows(events: Iterable[RequestEvent], output: FormatFlags) -> None:
    for event in events:
        if output.json:
            say_json(event.model_dump(mode="json"))
        elif output.csv:
            say_csv(_cells(event))
        else:
            print(one_line(_row(event)))
    sys.stdout.flush()


def _row(event: RequestEvent) -> str:
    fired = ", ".join(p.name if p.score is None else f"{p.name} {p.score:.3f}" for p in event.policies if p.fired)
    fired += " (monitor)" if fired and event.mode == "monitor" else ""
    latency = f"{event.latency_ms:.0f}"
    return _ROW.format(clock(event.time), event.request_id, event.action, event.finish_reason, latency, fired).rstrip()


def _cells(event: RequestEvent) -> Iterable[object]:
    cells = vars(event) | vars(event.usage)
    cells["time"] = event.time.isoformat()
    cells["fired"] = " ".join(policy.name for policy in event.policies if policy.fired)
    cells["scores"] = json.dumps({policy.name: policy.score for policy in event.policies})
    # A spreadsheet that parts cells at semicolons would run what follows one. The escape leaves the JSON equal.
    cells["metadata"] = json.dumps(event.metadata).replace(";", "\\u003b")
    return (cells[name] for name in _CSV)
