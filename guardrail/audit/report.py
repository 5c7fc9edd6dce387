"""One self-contained HTML page about any number of requests, made in one pass and bounded memory."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from hashlib import sha256
from heapq import heappop, heappush
from importlib.resources import files

from guardrail.audit.events import RequestEvent
from guardrail.audit.explain import TAKEN
from guardrail.audit.report_charts import Timeline, histogram
from guardrail.audit.report_entry import entry, escape
from guardrail.audit.stats import Stats, summarise

_PAGE_BYTES = 5_000_000
_HELD_BYTES = 40_000_000
_MOST_ENTRIES = 1_000
_MOST_POLICIES = 100


class _Newest:
    """The newest interventions, whatever their order in the logs. JSON is far cheaper to make than their HTML."""

    def __init__(self) -> None:
        self.seen = 0
        self._heap: list[tuple[datetime, int, bytes]] = []
        self._bytes = 0
        self._dropped: datetime | None = None

    def add(self, event: RequestEvent) -> None:
        self.seen += 1
        if self._dropped and event.time < self._dropped:
            return
        held = event.model_dump_json().encode()
        heappush(self._heap, (event.time, self.seen, held))
        self._bytes += len(held)
        while len(self._heap) > (_MOST_ENTRIES if self._bytes <= _HELD_BYTES else 1):
            self._dropped, _, held = heappop(self._heap)
            self._bytes -= len(held)

    def entries(self) -> Iterator[str]:
        room = _PAGE_BYTES
        for index, (_, _, held) in enumerate(sorted(self._heap, reverse=True)):
            html = entry(RequestEvent.model_validate_json(held), opened=index == 0)
            room -= len(html.encode())
            if room < 0:
                return
            yield html


def render(requests: Iterable[RequestEvent], scope: str = "") -> str:
    """The page. `scope` says under the title what was read."""
    timeline, newest = Timeline(), _Newest()
    peaks: defaultdict[str, Counter[tuple[float, bool]]] = defaultdict(Counter)

    def noted() -> Iterator[RequestEvent]:
        for event in requests:
            timeline.add(event.time, event.action)
            for policy in event.policies:
                if policy.score is not None:
                    peaks[policy.name][round(policy.score, 3), policy.fired] += 1
            if event.action != "pass" or event.firings:
                newest.add(event)
            yield event

    stats = summarise(noted())
    if not (stats.first and stats.last):
        return _page(f"<p class=quiet>{escape(scope)}</p><p>No requests were found.</p>{_interventions(newest)}")
    span = " to ".join(f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}" for time in (stats.first, stats.last))
    rates = "".join(_figure(TAKEN[action], "", timeline.rates(action)) for action in list(TAKEN)[1:])
    return _page(
        f"<p class=quiet>{span} UTC{' · ' * bool(scope)}{escape(scope)}</p>{_counts(stats)}"
        f"<h2>Rates over time</h2><p class=quiet>Each bar is a share of the requests in {_step(timeline)}.</p>"
        f"<div class=charts>{rates}</div>{_scores(stats, peaks)}{_interventions(newest)}"
    )


def _step(timeline: Timeline) -> str:
    seconds = int(timeline.step.total_seconds())
    units = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
    count, unit = next((seconds // size, unit) for unit, size in units.items() if seconds >= size)
    return f"{count} {unit}{'s' * (count != 1)}"


def _counts(stats: Stats) -> str:
    shares = {TAKEN[action]: share for action, share in stats.actions.items()}
    if failed := stats.finish_reasons.get("error"):
        shares["failed"] = failed
    tiles = "".join(f"<div><b>{s.count:,}</b>{name} <small>{s.rate:.1%}</small></div>" for name, s in shares.items())
    html = f"<div class=counts><div><b>{stats.requests:,}</b>requests</div>{tiles}</div>"
    if monitored := stats.modes.get("monitor"):
        html += f"<p>In monitor mode, where the guard changes nothing: {monitored.count:,} of these.</p>"
    return html


def _scores(stats: Stats, peaks: defaultdict[str, Counter[tuple[float, bool]]]) -> str:
    policies = sorted(stats.policies.items(), key=lambda item: -item[1].fired.count)
    figures = "".join(
        _figure(name, f"fired on {p.fired.count:,} of {p.requests:,} ({p.fired.rate:.1%})", histogram(peaks[name], p))
        for name, p in policies[:_MOST_POLICIES]
    )
    cut = f" Only the {_MOST_POLICIES} policies that fired most are shown." * (len(policies) > _MOST_POLICIES)
    return (
        "<h2>Scores against thresholds</h2><p class=quiet>Requests by peak score; heights are logarithmic. "
        f"The stronger bars are those that fired.{cut}</p><div class=charts>{figures}</div>"
    )


def _figure(name: str, remark: str, chart: str) -> str:
    return f"<figure><figcaption><b>{escape(name)}</b> <small>{remark}</small></figcaption>{chart}</figure>"


def _interventions(newest: _Newest) -> str:
    entries = list(newest.entries())
    shown = f"All {newest.seen:,} shown, newest first." if entries else "None."
    if len(entries) < newest.seen:
        shown = f"The newest {len(entries):,} of {newest.seen:,} are shown and searched; use --until for older ones."
    return (
        f"<h2>Interventions</h2><p class=quiet>{shown} <span id=found role=status></span></p>"
        '<input id=search type=search autocomplete=off spellcheck=false aria-label="Search the interventions" '
        f'placeholder="Search by request id, policy, action, metadata or text">{"".join(entries)}'
    )


def _page(body: str) -> str:
    style, script = (files("guardrail.audit").joinpath(f"report.{kind}").read_text("utf-8") for kind in ("css", "js"))
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; form-action \'none\'">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>LatentGuard audit report</title><style>{style}</style>"
        f"<body><h1>LatentGuard audit report</h1>{body}<script>{script}</script></body></html>\n"
    )


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
