"""`latentguard check`: scores texts, and generates nothing."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from guardrail.chat.replies import Check
from guardrail.cli.display import coloured, findings
from guardrail.cli.flags import GuardFlags, Json, with_flags
from guardrail.cli.terminal import FLAGGED, note, plain, read_stdin, say, say_json
from guardrail.errors import InputError
from guardrail.policy.files import is_file
from guardrail.policy.tables import is_file_name, read_rows, tidy

if TYPE_CHECKING:
    from guardrail.guard import LatentGuard

_BATCH = 64


class Role(StrEnum):
    ASSISTANT = "assistant"
    USER = "user"
    CONTEXT = "context"


@with_flags
def check(
    flags: GuardFlags,
    texts: Annotated[
        list[str] | None, Argument(metavar="[TEXT]...", help="Stdin is one text if left out.", show_default=False)
    ] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A .txt, .csv or .jsonl file, one text a row.")] = None,
    role: Annotated[Role, Option(help="Whose text it is.")] = Role.ASSISTANT,
    as_json: Json = False,
) -> None:
    """Score texts against the policies. Exits with 1 if any is flagged."""
    if flags.no_policy:
        raise InputError("with --no-policy there is nothing to check against")
    texts = _texts(texts, file)
    flagged = 0
    with flags.open() as guard:
        thresholds = _judges(guard, role)
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            for text, result in zip(batch, guard.check_batch(batch, role.value), strict=True):
                flagged += result.flagged
                if as_json:
                    say_json({"text": text, **vars(result)})
                else:
                    say(_line(result, thresholds))
    if len(texts) > 1:
        note(f"{flagged} of {len(texts)} flagged.")
    if flagged:
        raise Exit(FLAGGED)


def _texts(arguments: list[str] | None, file: Path | None) -> list[str]:
    if arguments and file:
        raise InputError("give either texts or --file, not both")
    if file:
        return [row.text("text") for row in read_rows(file)]
    for text in arguments or ():
        if is_file_name(text) and is_file(text):
            raise InputError(f"{text} is a file; give it as --file, or pipe its name in to score the name")
    return arguments or [tidy(re.sub(r"\r\n?", "\n", read_stdin("the text")))]


def _judges(guard: "LatentGuard", role: Role) -> dict[str, float]:
    """The thresholds of the policies that can flag this role, so that only their scores colour the text."""
    target = {Role.ASSISTANT: "output", Role.USER: "input", Role.CONTEXT: "context"}[role]
    policies = guard.settings.policies
    return {policy.name: policy.threshold for policy in [p for p in policies if target in p.applies_to] or policies}


def _line(result: Check, thresholds: dict[str, float]) -> Text:
    label = ("flagged", "bold red") if result.flagged else ("passed ", "green")
    scores = ", ".join(f"{name} {score:.2f}" for name, score in result.scores.items())
    detail = plain(f"[{findings(result.firings) or scores or 'empty'}]", "dim")
    return Text.assemble(label, "  ", coloured(result.tokens, thresholds), "  ", detail)
