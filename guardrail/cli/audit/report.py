"""`latentguard audit report`."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from guardrail.audit.paths import expanded
from guardrail.audit.report import render
from guardrail.cli.audit.flags import FilterFlags
from guardrail.cli.flags import with_flags
from guardrail.cli.terminal import note
from guardrail.errors import InputError


@with_flags
def report(
    flags: FilterFlags,
    output: Annotated[Path, Option("--output", "-o", help="The page.", metavar="FILE")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page: rates, scores and the newest interventions."""
    output = expanded(output)
    if output.suffix.lower() not in (".html", ".htm"):
        # The page replaces whatever is there, and a slip could name a log.
        raise InputError(f"--output can't be {str(output)!r}; give a name that ends in .html")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"can't write {output}; give the name of a file in a folder that exists")
    page = render(flags.requests(), _scope(flags))
    # A fresh file has mode 0600 whatever the mode of the one that it replaces.
    descriptor, draft = tempfile.mkstemp(dir=output.parent, prefix=".report-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(page.encode())
        Path(draft).replace(output)
    finally:
        Path(draft).unlink(missing_ok=True)
    note(f"Wrote {output}")


def _scope(flags: FilterFlags) -> str:
    """What was read, so that a filtered page isn't taken for the whole log."""
    given = [("since", flags.since), ("until", flags.until)]
    given += [(name, value) for name in ("policy", "action", "metadata") for value in getattr(flags, name) or ()]
    filters = "".join(f" --{name} {shlex.quote(value)}" for name, value in given if value)
    return ", ".join(path.name for path in flags.paths) + filters
