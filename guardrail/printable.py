"""Keeps a model's or a user's text from acting on the terminal or page that shows it."""

import re

# Control characters but tab and newline, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out what a display would obey. Each character is judged alone, so chunks may split anywhere."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
