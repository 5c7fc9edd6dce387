"""`latentguard audit verify`."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.audit import verification
from guardrail.audit.log import default_log
from guardrail.cli.terminal import FLAGGED, say, say_json


def verify(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Logs in any order, gzipped or not. The default log if none.")
    ] = None,
    key_file: Annotated[
        Path | None, typer.Option(help="A file that holds the key, in place of $LATENTGUARD_AUDIT_KEY.")
    ] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Accept that older rotated files are gone.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Name the first line that was edited, removed, reordered, duplicated or inserted. Exits with 1 if there is one."""
    key = key_file.read_bytes().rstrip(b"\r\n") if key_file else None
    verdict = verification.verify(files or [default_log()], key, partial)
    if as_json:
        say_json(verdict.model_dump(mode="json"))
    else:
        _explain(verdict, partial)
    if not verdict.ok:
        raise typer.Exit(FLAGGED)


def _explain(verdict: verification.Verdict, partial: bool) -> None:
    if damage := verdict.damage:
        say(f"{damage.file}:{damage.line}: {damage.kind}: {damage.detail}")
        if damage.kind == "removed" and verdict.headless and not partial:
            say("If older rotated files exist, give them too; if they are gone, add --partial.")
    elif verdict.ok:
        say(f"Intact: {_count(verdict.events, 'event')} from {_count(verdict.writers, 'writer')}.")
        if not verdict.keyed:
            say("The log is not keyed: whoever can write it can also recompute its hashes.")
        if verdict.headless:
            say(f"Not checked: the earlier events of {_count(verdict.headless, 'writer')}.")
    else:
        say("Not verified: there are no events.")
    for place in verdict.torn_lines:
        say(f"{place}: torn: cut short, as by a crash in mid-write")
    if unlisted := verdict.torn - len(verdict.torn_lines):
        say(f"And {_count(unlisted, 'more torn line')}.")
    for file in verdict.empty:
        say(f"{file}: holds no chained events")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
