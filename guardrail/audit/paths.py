"""The files that a user names."""

import os
from collections.abc import Iterable
from pathlib import Path

from guardrail.errors import AuditError

Paths = str | Path | Iterable[str | Path]


def expanded(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise AuditError(
            f"can't find the home folder in {path}; start with ~/ for your own, or give a full path"
        ) from None


def distinct(paths: Paths) -> list[Path]:
    """Each file once, since overlapping globs and links would count its events twice."""
    given = map(expanded, [paths] if isinstance(paths, str | Path) else paths)
    return list({os.path.realpath(path): path for path in given}.values())
