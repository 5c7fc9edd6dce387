"""Sessions whose source is another model's text."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping
from concurrent.futures import wait
from functools import partial

from guardrail.audit.events import Usage
from guardrail.chat.options import MAX_CHARACTERS, Prompt, require_unicode
from guardrail.chat.replies import Admission, Chunk
from guardrail.chat.structured import CutOff, Structured
from guardrail.detection.policies import applying
from guardrail.detection.stream_reader import StreamReader
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.review import Review
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.spelling import last_gap
from guardrail.errors import InputError
from guardrail.session.admission import admit, continued
from guardrail.session.session import GuardCore, Session
from guardrail.session.values import review_values
from guardrail.worker import on_worker, spawn

Item = str | Structured | CutOff
Source = Iterable[Item] | Callable[[Admission], Iterable[Item]]
AsyncSource = AsyncIterable[Item] | Callable[[Admission], AsyncIterable[Item]]

# Text is read in runs that end where a word does, since what follows can change how a word is tokenised.
_RUN = 48
_LONGEST_RUN = 1024  # the engine serves other requests between two runs


def screen(guard: GuardCore, source: Source, prompt: Prompt | None, metadata: object) -> Generator[Chunk]:
    screening, items = _Screening(guard), None if callable(source) else source
    try:
        admission = screening.admit(prompt, metadata)
        if not screening.over:
            items = source(admission) if callable(source) else source
            if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
                raise InputError(f"screen takes a text or an iterable of texts, not {type(items).__name__}")
            for item in [items] if isinstance(items, str) else items:
                screening.collect(item)
                if text := screening.read():
                    yield Chunk(text)
                if screening.over:
                    break
        last = screening.finish()
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        if not on_worker():
            wait([screening.session.recorded])
        getattr(items, "close", bool)()
    screening.session.recorded.result()
    yield last


async def ascreen(
    guard: GuardCore, source: AsyncSource, prompt: Prompt | None, metadata: object
) -> AsyncGenerator[Chunk]:
    screening, items = _Screening(guard), None if callable(source) else source
    try:
        admission = await asyncio.wrap_future(spawn(partial(screening.admit, prompt, metadata)))
        if not screening.over:
            items = source(admission) if callable(source) else source
            if not isinstance(items, AsyncIterable):
                raise InputError(f"ascreen takes an async iterable of texts, not {type(items).__name__}; use screen")
            async for item in items:
                screening.collect(item)
                if text := await asyncio.wrap_future(spawn(screening.read)) if screening.slow else screening.read():
                    yield Chunk(text)
                if screening.over:
                    break
        last = await asyncio.wrap_future(spawn(screening.finish))
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        try:
            recorded = asyncio.wrap_future(screening.session.recorded)
            recorded.add_done_callback(asyncio.Future.exception)  # it is raised below, or the first error is
            await asyncio.wait([recorded])
        finally:
            if close := getattr(items, "aclose", None):
                await close()
    screening.session.recorded.result()
    yield last


class _Screening:
    def __init__(self, guard: GuardCore) -> None:
        self.session: Session = guard.begin("screen", 1)[0]
        self.session.passive = True
        weakref.finalize(self, self.session.end, "cancelled")
        self._engine, self._text = guard.engine, Transcript(guard.engine.renderer.tokenizer)
        # Words that steer need a pass over the prompt when they are found, as do probes.
        self._waits = any(own.check or (own.matches and own.settings.action == "steer") for own in guard.policies)
        self._review: Review | None = None
        self._reader: StreamReader | None = None
        self._values: list[Structured] = []
        self._cut = False

    @property
    def over(self) -> bool:
        return not self._review or self._review.over

    @property
    def slow(self) -> bool:
        """Whether `read` may have to wait for the model or for a user's check."""
        return self._waits or len(self._text.tail) >= _RUN

    def admit(self, prompt: Prompt | None, metadata: object) -> Admission:
        session = self.session
        session.describe(metadata)
        admission = Admission("") if prompt is None else admit(session, prompt, Abilities())
        if not admission.blocked_with:
            judging = applying(session.guard.policies, "output")
            self._review = session.review(self._text, Abilities(), judging, continued(admission))
        return admission

    def collect(self, item: Item) -> None:
        self.session.require_wanted()
        if isinstance(item, Structured):
            self._values.append(item)
        elif isinstance(item, CutOff):
            self._cut = True
        elif not isinstance(item, str):
            raise InputError(f"only text and Structured values can be screened, not {type(item).__name__}")
        elif self._text.length + len(item) > MAX_CHARACTERS:
            raise InputError(f"the text to screen is past the limit of {MAX_CHARACTERS:,} characters")
        else:
            require_unicode(item)
            self._text.tail += item

    def read(self) -> str:
        """Has the new text judged, and returns what may leave. The model reads it in runs, less the last word."""
        assert self._review
        while len(self._text.tail) >= _RUN and not self._review.over:
            if not self._read_run(self._review, _run_length(self._text.tail[:_LONGEST_RUN])):
                break
            self._review.act(self._review.detectors.score(self._text, None))  # a block spares the model the rest
        self._review.move_window()
        self._review.judge(None)
        text = self._review.release() if self.session.streams else ""
        self.session.sent += len(text)
        return text

    def finish(self) -> Chunk:
        session, review, values = self.session, self._review, []
        if review and not review.over:
            self._read_run(review, len(self._text.tail))
            review.judge("cut" if self._cut else "whole")
        session.record.texts.withheld = (review and review.safe_text) or None
        if review and not review.over:
            values = review_values(session, self._values, cut=self._cut)
        session.usage = Usage(completion_tokens=len(self._text.tokens))
        return session.finish("stop", review, values)

    def fail(self, error: BaseException) -> None:
        self.session.cancelled = True  # which stops any work that still runs for it on another thread
        self.session.record.texts.withheld = self._review.safe_text if self._review else None
        self.session.fail(error)

    def _read_run(self, review: Review, length: int) -> bool:
        """Turns the start of the tail into tokens, and has the model read them. False if it gives none."""
        self.session.require_wanted()
        passage = self._engine.renderer.framed(self._text.tail[:length], "more" if self._text.tokens else "assistant")
        if not passage.tokens:
            return False
        self._text.tail = self._text.tail[length:]
        self._text.extend(passage.tokens, passage.pieces())
        if scorers := review.detectors.scorers:
            self._reader = self._reader or StreamReader(self._engine, passage.frame)
            readings = self._engine.run(partial(self._reader.read, passage.tokens)).result()
            for scorer, reading in zip(scorers, readings, strict=True):
                scorer.read(reading)
        return True


def _run_length(text: str) -> int:
    """Up to the last gap between words. A spaced-out word is waited for, and a text without spaces is cut anywhere."""
    spaced = " " in text[-_RUN:]
    gap = last_gap(text)
    if spaced and (gap or len(text) < _LONGEST_RUN):
        return gap
    return len(text) - _RUN // 4
