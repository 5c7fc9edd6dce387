"""One intervention as HTML: its summary, its texts and a heat map of each firing."""

import html
import json
from collections.abc import Iterable, Sequence
from datetime import UTC

from guardrail.audit.events import Excerpt, RecordedFiring, RequestEvent
from guardrail.audit.explain import summary
from guardrail.printable import printable

_LONGEST = 1_000
_LAST_MESSAGES = 4
_SHADES = 10


def escape(text: str) -> str:
    """Text of a bounded length that a browser shows and doesn't obey."""
    return html.escape(printable(_clip(text)))


def _clip(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    # A violation is usually at the end.
    kept = _LONGEST // 2
    return f"{text[:kept]} [… {len(text) - 2 * kept:,} characters left out …] {text[-kept:]}"


def entry(event: RequestEvent, opened: bool = False) -> str:
    policies = ", ".join(dict.fromkeys(firing.policy for firing in event.firings))
    monitored = "<small>monitor mode: nothing was changed</small>" if event.mode == "monitor" else ""
    return (
        f"<details{' open' * opened}><summary><time>{event.time.astimezone(UTC):%Y-%m-%d %H:%M:%S}</time>"
        f"<b>{event.action}</b><span>{escape(policies)}</span><code>{escape(event.request_id)}</code>{monitored}"
        f"</summary>{''.join(f'<p>{escape(line)}</p>' for line in summary(event))}"
        f"<dl>{''.join(f'<dt>{escape(name)}<dd>{escape(text)}' for name, text in _facts(event))}</dl>"
        f"{''.join(_firing(firing, firing.excerpt) for firing in event.firings if firing.excerpt)}</details>"
    )


def _facts(event: RequestEvent) -> Iterable[tuple[str, str]]:
    if event.metadata:
        yield "metadata", json.dumps(event.metadata, ensure_ascii=False)
    if texts := event.texts:
        if len(texts.prompt) > _LAST_MESSAGES:
            yield "prompt", f"The last {_LAST_MESSAGES} of {len(texts.prompt):,} messages:"
        yield from ((message.role, message.content) for message in texts.prompt[-_LAST_MESSAGES:])
        yield from ((name, text) for name, text in [("reply", texts.reply), ("withheld", texts.withheld)] if text)


def _firing(firing: RecordedFiring, excerpt: Excerpt) -> str:
    peak = max((cosine for token in excerpt.cosines for cosine in token), default=0.0)
    indices = range(excerpt.first, excerpt.first + len(excerpt.scores))
    # These scores are rounded, so comparing them with the threshold could mark the wrong token.
    over = [" over" * (index == firing.token) for index in indices]

    pieces = excerpt.text or ()
    text = "".join(
        f'<span class="{_shade(score, max(excerpt.scores))}{mark}">{escape(piece)}</span>'
        for piece, score, mark in zip(pieces, excerpt.scores, over, strict=False)
    )
    head = _row("", (f"<th><span>{escape(piece.strip()[:10])}</span>" for piece in pieces)) if pieces else ""
    head += _row("token", (f"<th>{index}" for index in indices))
    layers = "".join(
        _row(f"layer {layer}", (f"<td class={_shade(cosine, peak)} title={cosine:.2f}>" for cosine in cosines))
        for layer, cosines in zip(excerpt.layers, zip(*excerpt.cosines, strict=False), strict=False)
    )
    foot = _row("score", _numbers(excerpt.scores, over))
    if any(excerpt.steering):
        foot += _row("steering", (f"<td>{amount:.1f}" if amount else "<td>" for amount in excerpt.steering))
    shades = "".join(f"<span class=h{shade}></span>" for shade in range(_SHADES))
    return (
        f"<h3>{escape(firing.policy)}: {firing.outcome} at {firing.target} token {firing.token}</h3>"
        + (f"<p class=text>{text}</p>" if text else "")
        + f"<div class=map><table><thead>{head}<tbody>{layers}<tfoot>{foot}</table></div>"
        f'<p class="key"><small>Cosine: 0 or less {shades} {max(peak, 0):.2f}. '
        f"The box marks the firing: {firing.score:.3f} against {firing.threshold:.3f}.</small></p>"
    )


def _numbers(scores: Sequence[float], marks: Sequence[str]) -> Iterable[str]:
    for score, mark in zip(scores, marks, strict=True):
        yield f"<td{' class=over' if mark else ''}>" + f"{score:.2f}".replace("0.", ".", abs(score) < 1)


def _row(name: str, cells: Iterable[str]) -> str:
    return f"<tr><th>{name}{''.join(cells)}"


def _shade(value: float, peak: float) -> str:
    return f"h{round(min(1, value / peak) * (_SHADES - 1)) if value > 0 and peak > 0 else 0}"
