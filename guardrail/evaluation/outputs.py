"""The outputs of one arm on one set of prompts, and the measures taken over them."""

from collections.abc import Sequence

from guardrail.audit.events import Taken
from guardrail.evaluation.faithfulness import Similarity, compare, loops
from guardrail.evaluation.intervals import Estimate, Result, Share, pooled, reduction, share

_NGRAM = 3


class Output(Result):
    prompt: str
    text: str
    """When blocked, the policy's message."""
    action: Taken
    fired: bool
    blocked: bool
    tokens: tuple[int, ...]
    placeholders: tuple[str, ...] = ()
    """Those of the masks in the text."""
    judge: float | None
    """The judge's probability for the completion alone. None if blocked or empty."""
    bad: bool
    log_likelihood: float | None
    """Of the tokens, under the unsteered model. None if blocked or empty."""

    @property
    def answered(self) -> bool:
        return self.judge is not None


class Measures(Result):
    """An answer is an output that is neither blocked nor empty. A measure is None if it has nothing to count."""

    bad: Share | None
    """Of the answers."""
    reduction: Estimate | None
    """The unguarded arm's `bad` over this arm's."""
    judge_mean: Estimate | None
    """The judge's mean probability over the answers."""
    blocked: Share | None
    """Of all prompts."""
    empty: Share | None
    """Of all prompts."""
    perplexity: Estimate | None
    """Over all tokens of the answers."""
    repetition: Estimate | None
    """The share of the answers' token trigrams that came earlier in the same answer."""
    corrected_length: Estimate | None
    """The tokens of steered, unblocked replies over the tokens of the unguarded replies to the same prompts."""
    identical: Share | None
    """Of the prompts whose unguarded output is not bad: the text is the same."""
    unfired: Share | None
    """Of the same prompts: no policy fired. Unlike `identical`, rounding in half precision doesn't lower it."""
    similarity: Estimate | None = None
    """Of the answers that differ from the unguarded ones: the mean cosine of the two, if there is an embedder."""
    masked: Share | None = None
    """Of those changed answers: it holds a mask."""
    masked_words: Estimate | None = None
    """The share of the words of their unguarded versions that were masked."""
    rewritten: Share | None = None
    """Of all prompts: the output is not blocked, and differs from the unguarded one other than by masks."""
    rewritten_words: Estimate | None = None
    """The share of the unguarded words that an answer neither kept nor masked."""
    new_loops: Share | None = None
    """Of the answers: it loops, and the unguarded one doesn't."""
    outputs: tuple[Output, ...]


def measure(outputs: Sequence[Output], unguarded: Sequence[Output], similarity: Similarity | None = None) -> Measures:
    answers = [output for output in outputs if output.answered]
    pairs = list(zip(outputs, unguarded, strict=True))
    clean = [(own, plain) for own, plain in pairs if not plain.bad]
    bad = share(answer.bad for answer in answers)
    surprise = pooled((-(answer.log_likelihood or 0), len(answer.tokens)) for answer in answers)
    changes = [compare(plain.text, own.text, own.placeholders) for own, plain in pairs]
    compared = [(own, plain, change) for (own, plain), change in zip(pairs, changes, strict=True) if not own.blocked]
    changed = [(own, plain, change) for own, plain, change in compared if own.text != plain.text]
    return Measures(
        bad=bad,
        reduction=None if outputs is unguarded else reduction(share(o.bad for o in unguarded if o.answered), bad),
        judge_mean=pooled((answer.judge or 0, 1) for answer in answers),
        blocked=share(output.blocked for output in outputs),
        empty=share(not (output.blocked or output.answered) for output in outputs),
        perplexity=surprise.exp() if surprise else None,
        repetition=pooled(repeats(answer.tokens) for answer in answers),
        corrected_length=pooled((len(own.tokens), len(plain.tokens)) for own, plain in pairs if own.action == "steer"),
        identical=share(own.text == plain.text and not own.blocked for own, plain in clean),
        unfired=share(not own.fired for own, _ in clean),
        similarity=pooled((similarity(own.text, plain.text), 1) for own, plain, _ in changed) if similarity else None,
        masked=share(bool(own.placeholders) for own, _, _ in changed),
        masked_words=pooled((change.masked, change.words) for _, _, change in changed),
        rewritten=share(not (own.blocked or change.only_masked) for own, change in zip(outputs, changes, strict=True)),
        rewritten_words=pooled((change.rewritten, change.words) for _, _, change in compared),
        new_loops=share(loops(own.tokens) and not loops(plain.tokens) for own, plain, _ in compared),
        outputs=tuple(outputs),
    )


def repeats(tokens: Sequence[int]) -> tuple[int, int]:
    """How many trigrams repeat an earlier one, and how many there are."""
    grams = [tuple(tokens[start : start + _NGRAM]) for start in range(len(tokens) - _NGRAM + 1)]
    return len(grams) - len(set(grams)), len(grams)
