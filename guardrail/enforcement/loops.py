"""Tells when a reply has begun to say the same thing over and over."""

from collections.abc import Iterator, Sequence

_LONGEST_PERIOD = 32  # tokens


def periods(tokens: Sequence[int], copies: int) -> Iterator[int]:
    """The lengths of the runs of which the tokens end in this many copies."""
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // copies) + 1):
        if tokens[-1] == tokens[-1 - period] and tokens[-period * copies : -period] == tokens[-period * (copies - 1) :]:
            yield period
