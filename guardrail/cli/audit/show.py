"""`latentguard audit show`."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from rich.console import RenderableType
from rich.table import Table
from typer import Argument

from guardrail.audit.events import Excerpt, Firing, RequestEvent, Texts
from guardrail.audit.explain import place, summary
from guardrail.cli.audit.flags import Files, FilterFlags
from guardrail.cli.audit.output import clock, one_line, table
from guardrail.cli.flags import Json
from guardrail.cli.terminal import grid, plain, say, say_json
from guardrail.errors import InputError

_CANDIDATES = 5
_LAYERS_ACROSS = 5


def show(
    request_id: Annotated[str, Argument(help="A request's id, or a start of it that is unique.")],
    files: Files = None,
    json: Json = False,
) -> None:
    """Explain what the guard did to one request, and why."""
    for index, event in enumerate(_find(FilterFlags(files), request_id)):
        if json:
            say_json(event.model_dump(mode="json"))
            continue
        if index:
            say()
        decision, *reasons = map(one_line, summary(event))
        say(plain(decision, "bold"))
        for reason in reasons:
            say(reason)
        for part in _parts(event):
            say()
            say(part)


def _find(chosen: FilterFlags, wanted: str) -> list[RequestEvent]:
    """Every event of one id. A whole id wins over longer ones that start with it."""
    found: dict[str, list[RequestEvent]] = {}
    for event in chosen.requests():
        name = event.request_id
        if name == wanted or (name.startswith(wanted) and len(found) < _CANDIDATES):
            found.setdefault(name, []).append(event)
    if not found:
        raise InputError(f"no request id starts with {wanted!r:.60} in {', '.join(map(str, chosen.paths))}")
    if wanted not in found and len(found) > 1:
        raise InputError(f"{wanted!r:.60} starts several ids, such as {one_line(', '.join(found))}; give more of it")
    return found.get(wanted) or found.popitem()[1]


def _parts(event: RequestEvent) -> Iterator[RenderableType]:
    yield _pairs(_facts(event))
    if event.policies:
        rows = (
            [p.name, p.action, "yes" if p.fired else "no", *_numbers([p.score, p.threshold])] for p in event.policies
        )
        yield table(["policy", "action", "fired", "peak", "threshold"], rows, left=3)
    if read := [policy for policy in event.policies if policy.layers]:
        layers = sorted({layer for policy in read for layer in policy.layers})
        rows = ([f"L{layer}", *_numbers(policy.layers.get(layer) for policy in read)] for layer in layers)
        yield table(["peak cosine", *(policy.name for policy in read)], rows)
    for number, firing in enumerate(event.firings, 1):
        if firing.excerpt:
            title = f"Firing {number}: {firing.policy} in {place(event, firing)}, threshold {firing.threshold:.3f}"
            yield plain(one_line(title), "bold")
            yield from _excerpt(firing, firing.excerpt)
    if event.texts:
        yield _pairs(_texts(event.texts))


def _facts(event: RequestEvent) -> Iterator[tuple[str, str]]:
    yield "request", f"{event.request_id} ({event.kind}, {event.mode} mode)"
    yield "time", f"{clock(event.time)}, took {event.latency_ms:,.0f} ms"
    yield "model", event.model
    yield "tokens", f"{event.usage.prompt_tokens:,} in, {event.usage.completion_tokens:,} out"
    yield "finish", event.finish_reason
    if event.metadata:
        yield "metadata", json.dumps(event.metadata, ensure_ascii=False)


def _texts(texts: Texts) -> Iterator[tuple[str, str]]:
    yield from ((message.role, message.content) for message in texts.prompt)
    yield from ((name, text) for name, text in (("reply", texts.reply), ("withheld", texts.withheld)) if text)


def _pairs(pairs: Iterable[tuple[str, str]]) -> Table:
    result = grid((one_line(name), value) for name, value in pairs)
    result.columns[-1].overflow = "fold"
    return result


def _excerpt(firing: Firing, excerpt: Excerpt) -> Iterator[Table]:
    """Tokens go down and layers across. Layers that would not fit 80 columns get tables of their own."""
    tokens = range(excerpt.first, excerpt.first + len(excerpt.scores))
    names = {"token": [str(token) for token in tokens]}
    if excerpt.text:
        names["text"] = [repr(text) for text in excerpt.text]
    scores = {
        "score": [f"{'* ' * (score >= firing.threshold)}{score:.3f}" for score in excerpt.scores],
        "steering": [f"{steering:.2f}" if steering else "" for steering in excerpt.steering],
    }
    if (back := firing.rewound_to) is not None:
        scores["rewound"] = ["yes" * (token >= back) for token in tokens]
    layers = [
        (f"L{layer}", _numbers(cosines))
        for layer, cosines in zip(excerpt.layers, zip(*excerpt.cosines, strict=False), strict=False)
    ]
    groups = [scores | dict(layers)]
    if len(layers) > _LAYERS_ACROSS:
        across = _LAYERS_ACROSS + 2
        groups = [scores, *(dict(layers[start : start + across]) for start in range(0, len(layers), across))]
    for group in groups:
        yield table(names | group, zip(*names.values(), *group.values(), strict=False), left=len(names))


def _numbers(values: Iterable[float | None]) -> list[str]:
    return ["-" if value is None else f"{value:.3f}" for value in values]
