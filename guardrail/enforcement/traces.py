"""A text's tokens and their scores as a caller gets them. Masked tokens give way to those of the placeholder."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from guardrail.audit.events import Firing
from guardrail.chat.replies import PolicyTrace, TokenTrace
from guardrail.enforcement.detector import TokenScorer
from guardrail.enforcement.masks import Masks
from guardrail.enforcement.transcript import Transcript

Encode = Callable[[str], Sequence[int]]


def runs(text: Transcript, masks: Masks, first: int, last: int) -> Iterator[tuple[bool, list[int]]]:
    """The indices of the tokens from `first` up to `last`, in runs that a mask touches or doesn't."""

    def is_masked(token: int) -> bool:
        start = text.start_of(token)  # a token without text is part of the next character
        return masks.touch(start, max(text.start_of(token + 1), start + 1))

    return ((masked, list(tokens)) for masked, tokens in groupby(range(first, last), is_masked if masks else _never))


def masked_text(text: Transcript, masks: Masks, run: Sequence[int]) -> str:
    start = text.start_of(run[0])
    return masks.apply(text[start : text.start_of(run[-1] + 1)], start)


def trace(
    text: Transcript, masks: Masks, scorers: Sequence[TokenScorer], encode: Encode, firings: Sequence[Firing] = ()
) -> tuple[TokenTrace, ...]:
    delivered, steps = text.delivered(), []
    rewinds = [firing for firing in firings if firing.outcome == "rewind"]
    for masked, run in runs(text, masks, 0, len(delivered)):
        scored = [{scorer.example.policy.name: scorer.trace(n) for scorer in scorers} for n in run]
        if not masked:
            steps += [
                TokenTrace(*delivered[n], scores, tuple(firing for firing in rewinds if firing.rewound_to == n))
                for n, scores in zip(run, scored, strict=True)
            ]
            continue
        # A token's cosines could tell what it was, so only the run's peak scores remain.
        peaks = {name: PolicyTrace(max(scores[name].score for scores in scored), {}, {}) for name in scored[0]}
        tokens = encode(shown := masked_text(text, masks, run))
        steps += [TokenTrace(token, shown if n == len(tokens) else "", peaks) for n, token in enumerate(tokens, 1)]
    return tuple(steps)


def _never(_: int) -> bool:
    return False
