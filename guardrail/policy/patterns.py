"""Compiles a policy's patterns with RE2, which searches in time linear in the text."""

import re
from typing import Any

import re2

from guardrail.policy.folding import fold_for_patterns

_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
# The first alternative is a pattern's structure. Each of the others matches or tests one character.
_PARTS = re.compile(
    r"""(\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|[()|*+?]|\{\d+(?:,\d*)?\})
    |\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]
    |\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\[0-7]{1,3}|\\.|.""",
    re.VERBOSE | re.DOTALL,
)


def compile_pattern(pattern: str) -> tuple[Any, Any]:
    """The pattern, and a form of it that also matches where the text ends in the middle of a match."""
    if "\b" in pattern:
        raise ValueError("in double quotes, \\b is a backspace; put the pattern in 'single quotes'")
    plain = _QUOTED.sub(lambda part: part[0] if part[1] is None else re2.escape(part[1]), pattern)
    if re.search(r"(?<!\\)\{(,\d+|\d+, +\d+)\}", plain):
        raise ValueError(f"{pattern!r:.80} has a count that would be read as plain text; write it as {{0,4}}")
    # The text is folded before it is searched, so the pattern's own characters must be too.
    plain = "".join(own if own.isascii() else re2.escape(fold_for_patterns(own)) for own in plain)
    unfinished = _PARTS.sub(lambda part: part[1] or rf"(?:{part[0]}|\z)", plain)
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        whole, partial = re2.compile(plain, options), re2.compile(unfinished, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(
            f"RE2 can't run {pattern!r:.80} ({reason:.80}); it has no look-arounds or back-references"
        ) from None
    if whole.search(""):
        raise ValueError(f"{pattern!r:.80} also matches an empty text; make it ask for at least one character")
    return whole, partial
