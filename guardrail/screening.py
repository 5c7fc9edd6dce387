"""Another model's text on its way: input check, scores as it arrives, released text, audit event."""

import asyncio
import re
import sys
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from concurrent.futures import wait
from functools import partial
from typing import Any

from guardrail.audit.events import Usage
from guardrail.enforcement.draft import Draft
from guardrail.enforcement.terms import Opening
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.follower import Follower
from guardrail.errors import GuardError, InputError
from guardrail.generation import Pipeline
from guardrail.options import MAX_CHARACTERS, Options, Prompt, parse_prompt
from guardrail.replies import Admission, Chunk
from guardrail.structured import Structured
from guardrail.worker import on_worker

Item = str | Structured
Source = Iterable[Item] | Callable[[Admission], Iterable[Item]]
AsyncSource = AsyncIterable[Item] | Callable[[Admission], AsyncIterable[Item]]

# Text is read in runs that end where a word does, since what follows can change how a word is tokenised.
_RUN = 48
_LAST_GAP = re.compile(r"\S(?=\s+\S*\Z)")


def screen(pipeline: Pipeline, source: Source, prompt: Prompt | None, metadata: object) -> Generator[Chunk]:
    screening, items = _Screening(pipeline), None if callable(source) else source
    run = pipeline.engine.run
    try:
        admission = run(partial(screening.admit, prompt, metadata)).result()
        if not screening.message:
            items = source(admission) if callable(source) else source
            for item in [items] if isinstance(items, str) else items:
                if screening.collect(item) and (text := run(screening.read).result()):
                    yield Chunk(text)
                if screening.message:
                    break
        run(screening.finish).result()
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        if not on_worker():
            wait([screening.request.recorded])
        getattr(items, "close", bool)()
    yield screening.last_chunk()


async def ascreen(
    pipeline: Pipeline, source: AsyncSource, prompt: Prompt | None, metadata: object
) -> AsyncGenerator[Chunk]:
    def run(job: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(pipeline.engine.run(job))

    screening, items = _Screening(pipeline), None if callable(source) else source
    try:
        admission = await run(partial(screening.admit, prompt, metadata))
        if not screening.message:
            items = source(admission) if callable(source) else source
            async for item in items:
                if screening.collect(item) and (text := await run(screening.read)):
                    yield Chunk(text)
                if screening.message:
                    break
        await run(screening.finish)
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        try:
            recorded = asyncio.wrap_future(screening.request.recorded)
            recorded.add_done_callback(asyncio.Future.exception)  # `last_chunk` or the first error reports it
            await asyncio.wait([recorded])
        finally:
            if close := getattr(items, "aclose", None):
                await close()
    yield screening.last_chunk()


class _Screening:
    """`admit`, `read` and `finish` run on the engine's thread."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        (self.request,) = pipeline.ledger.begin("screen", 1)
        self.request.passive = True
        weakref.finalize(self, self.request.end, "cancelled")
        self.message: str | None = None
        self._terms = pipeline.terms.unsteered()
        self._transcript = Transcript(pipeline.engine.renderer.tokenizer, (), ())
        self._released: list[str] = []
        endless = Options(max_new_tokens=sys.maxsize)
        findings = self.request.findings
        self._draft = Draft(self._terms, Opening(()), endless, self._transcript, findings, self._released.append)
        self._follower: Follower | None = None
        self._unread = ""
        self._values: list[Any] = []
        self._size = self._sent = 0
        # While the log can't be written, no text leaves ahead of its event.
        self._stream = pipeline.ledger.writable

    def admit(self, prompt: Prompt | None, metadata: object) -> Admission:
        self.request.describe(metadata)
        if prompt is None:
            return Admission("")
        admission = self._pipeline.inspector.admit(parse_prompt(prompt), self.request.findings, instead="block")
        self.message = admission.blocked_with
        return admission

    def collect(self, item: Item) -> bool:
        """True once there is enough to read."""
        if not self.request.wanted():
            raise GuardError("the request was cancelled, or its guard was closed")
        if isinstance(item, Structured):
            self._values.append(item.value)
            return False
        if not isinstance(item, str):
            raise InputError(f"only text and Structured values can be screened, not {type(item).__name__}")
        self._size += len(item)
        if self._size > MAX_CHARACTERS:
            raise InputError(f"the text to screen is past the limit of {MAX_CHARACTERS:,} characters")
        self._unread += item
        return len(self._unread) >= _RUN

    def read(self) -> str:
        """Reads all but the last word, and returns what may leave."""
        gap = _LAST_GAP.search(self._unread, len(self._unread) - _RUN)
        self._follow(gap.end() if gap else len(self._unread) - _RUN // 4)
        text = "".join(self._released) if self._stream and not self.message else ""
        self._released.clear()
        self._sent += len(text)
        return text

    def finish(self) -> None:
        if not self.message:
            self._follow(len(self._unread))
        if not self.message:
            self._draft.conclude()
            findings = self.request.findings
            self.message = self._draft.message or self._pipeline.inspector.vet(self._values, findings)
        self.request.usage = Usage(completion_tokens=len(self._transcript.tokens))
        said, text = self.request.findings.said, self._transcript.text + self._unread
        said.withheld = "\n".join(filter(None, [text, said.withheld])) or None
        said.answered(self.message or text, blocked=bool(self.message))
        self.request.end("content_filter" if self.message else "stop")

    def fail(self, error: BaseException) -> None:
        self.request.findings.said.withheld = self._transcript.text + self._unread
        if isinstance(error, Exception):
            self.request.end("error", error)
        else:
            self.request.end("cancelled")

    def last_chunk(self) -> Chunk:
        self.request.recorded.result()
        if self.message:
            return Chunk(self.message, self.request.reply("content_filter", self.message, ()))
        text = self._transcript.text + self._unread
        return Chunk(text[self._sent :], self.request.reply("stop", text, self._draft.trace()))

    def _follow(self, length: int) -> None:
        engine = self._pipeline.engine
        passage = engine.renderer.framed(self._unread[:length], "more" if self._follower else "assistant")
        if not passage.tokens:
            return
        self._unread = self._unread[length:]
        self._follower = self._follower or engine.follower(passage.frame)
        readings = self._follower.read(passage.tokens) if self._terms.rules else []
        for n, (token, piece) in enumerate(zip(passage.tokens, passage.pieces(), strict=True)):
            self._draft.tokens.append(token)
            if not self._draft.review([reading[n : n + 1] for reading in readings], piece):
                self.message = self._draft.message
                return
