"""Replies and scores, as a person reads them."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from rich.text import Text

from guardrail.audit.events import Firing
from guardrail.audit.explain import TAKEN
from guardrail.chat.replies import Chunk, Reply, TokenTrace
from guardrail.cli.terminal import note, write
from guardrail.printable import printable

if TYPE_CHECKING:
    from guardrail.guard import LatentGuard

_NEAR = 0.6
_REWIND = "\u21ba"
LEGEND = Text.assemble(
    "Scores: ",
    ("low", "green"),
    ", ",
    ("near the threshold", "yellow"),
    ", ",
    ("\u00abover it\u00bb", "bold red"),
    ". ",
    (_REWIND, "bold cyan"),
    " marks a rewind.",
)


def output_thresholds(guard: "LatentGuard") -> dict[str, float]:
    return {policy.name: policy.threshold for policy in guard.settings.policies if "output" in policy.applies_to}


def coloured(tokens: Iterable[TokenTrace], thresholds: Mapping[str, float], firings: Sequence[Firing] = ()) -> Text:
    """Tokens coloured by their worst score. Marks repeat the colours, for a screen or a reader without them."""
    text, inside = Text(), False
    # A policy that is on alert fires below its own threshold. A rewind's token is no longer in the text.
    standing = [firing for firing in firings if firing.target == "output" and firing.outcome != "rewind"]
    for position, token in enumerate(tokens):
        thresholds = {**thresholds, **{f.policy: f.threshold for f in standing if f.token == position}}
        scores = [
            (token.policies[name].score, threshold) for name, threshold in thresholds.items() if name in token.policies
        ]
        over = any(score >= threshold for score, threshold in scores)
        near = any(score >= _NEAR * threshold for score, threshold in scores)
        piece = printable(token.text)
        word = piece.lstrip()
        if inside and not over:
            text.append("\u00bb", "bold red")
        text.append(piece.removesuffix(word))
        if token.rewinds:
            text.append(_REWIND, "bold cyan")
        text.append("\u00ab" * (over and not inside) + word, "bold red" if over else "yellow" if near else "green")
        inside = over
    return text.append("\u00bb" * inside, "bold red")


def findings(firings: Iterable[Firing]) -> str:
    """Each policy that fired, with the category, score and threshold of its highest firing."""
    peaks = {firing.policy: firing for firing in sorted(firings, key=lambda firing: firing.score)}
    return ", ".join(
        f"{f.policy}{f' ({f.category})' if f.category else ''} {f.score:.2f} >= {f.threshold:.2f}"
        for f in peaks.values()
    )


def verdict(reply: Reply) -> str:
    done = TAKEN[reply.action]
    if rewinds := sum(firing.outcome == "rewind" for firing in reply.firings):
        done += f" after {rewinds} rewind{'s' * (rewinds > 1)}"
    return f"{done}: {findings(reply.firings)}" if reply.firings else done


def show_stream(chunks: Generator[Chunk]) -> Reply:
    """Prints a reply as it comes, and on stderr what the guard did to it."""
    begun = False
    with closing(chunks):
        try:
            for chunk in chunks:
                write(chunk.appended)
                begun = begun or bool(chunk.text)
        except BaseException:
            write("\n" * begun)
            raise
    write("\n")
    assert chunk.reply
    if chunk.reply.action != "pass":
        note(f"[{verdict(chunk.reply)}]")
    return chunk.reply
