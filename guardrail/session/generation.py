"""Sessions whose source is our own engine."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from queue import SimpleQueue
from typing import Any

from guardrail.chat.options import Options, Prompt, naming, parse_options, parse_text, parse_tokens
from guardrail.chat.replies import Chunk
from guardrail.chat.structured import JsonText, Structured
from guardrail.detection.policies import ActivePolicy, applying, crossing
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.draft import Draft, Finish
from guardrail.enforcement.masks import Mask
from guardrail.enforcement.overrun import Crossing
from guardrail.enforcement.review import Review
from guardrail.enforcement.traces import masked_text, runs
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.renderer import Passage
from guardrail.session.prompts import open_prompt, require_room
from guardrail.session.session import GuardCore, Session, serving
from guardrail.session.values import review_values
from guardrail.worker import on_worker, spawn

Delivery = tuple[int, Chunk | BaseException]
"""The index of a prompt, and its next chunk or its failure."""


def generate(
    guard: GuardCore, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
) -> Generator[tuple[int, Chunk]]:
    """Runs prompts together. Whoever stops listening cancels those that are left, as does one prompt's failure.

    `first` is how many prompts of the same batch came before these.
    """
    inbox: SimpleQueue[Delivery] = SimpleQueue()
    sessions = _begin(guard, prompts, arguments, stream, first, inbox.put)
    try:
        for _ in sessions:
            while not (delivery := _unpack(inbox.get()))[1].reply:
                yield delivery
            yield delivery
    finally:
        _cancel(sessions)
        if not on_worker():
            wait([session.recorded for session in sessions])


async def agenerate(
    guard: GuardCore, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
) -> AsyncGenerator[tuple[int, Chunk]]:
    inbox: asyncio.Queue[Delivery] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(delivery: Delivery) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(inbox.put_nowait, delivery)

    sessions = _begin(guard, prompts, arguments, stream, first, deliver)
    try:
        for _ in sessions:
            while not (delivery := _unpack(await inbox.get()))[1].reply:
                yield delivery
            yield delivery
    finally:
        _cancel(sessions)
        while not all(session.recorded.done() for session in sessions):
            await inbox.get()


def log_likelihoods(guard: GuardCore, pairs: Sequence[tuple[Prompt, str | Sequence[int]]]) -> list[float]:
    engine, passages, gates = guard.engine, [], []
    with serving(sessions := guard.begin("check", len(pairs)), None):
        opened = [
            open_prompt(session, prompt, Options())[0] for session, (prompt, _) in zip(sessions, pairs, strict=True)
        ]
        for prompt, (_, tail) in zip(opened, pairs, strict=True):
            if prompt:
                written = engine.renderer.continuation(parse_text(tail)) if isinstance(tail, str) else tail
                tokens = parse_tokens(written, engine.vocabulary)
                require_room(engine, len(prompt.tokens) + len(tokens))
                passages.append(Passage(tuple(prompt.tokens), tokens))
                gates.append(prompt.gates)
        surprises = iter(engine.run(lambda: engine.surprise(passages, gates)).result())
        return [-next(surprises) if prompt else -math.inf for prompt in opened]


def _begin(
    guard: GuardCore,
    prompts: Sequence[Prompt],
    arguments: Mapping[str, Any],
    stream: bool,
    first: int,
    deliver: Callable[[Delivery], None],
) -> list[Session]:
    sessions = guard.begin("generate", len(prompts))
    generations = [_Generation(session, index, stream, deliver) for index, session in enumerate(sessions)]

    def start() -> None:
        # Rows of like length share a pass with the least padding.
        for generation in sorted(generations, key=lambda generation: generation.session.usage.prompt_tokens):
            generation.start()

    def prepare() -> None:
        for index, generation in enumerate(generations):
            generation.prepare(prompts[index], arguments, naming(first + index, first + len(prompts)))
        guard.engine.run(start)

    spawn(prepare)
    return sessions


def _unpack(delivery: Delivery) -> tuple[int, Chunk]:
    index, item = delivery
    if isinstance(item, BaseException):
        raise item
    return index, item


def _cancel(sessions: Sequence[Session]) -> None:
    for session in sessions:
        session.cancelled = True


class _Generation:
    def __init__(self, session: Session, index: int, stream: bool, deliver: Callable[[Delivery], None]) -> None:
        self.session, self._index, self._deliver = session, index, deliver
        session.streams &= stream
        session.on_disown = lambda error: deliver((index, error))
        self._tokens_read = self._tokens_sent = 0  # of the model's tokens, and of those that the caller gets
        self._whole = False
        self._draft: Draft | None = None
        self._review: Review

    def prepare(self, given: Prompt, arguments: Mapping[str, Any], named: AbstractContextManager[None]) -> None:
        """Leaves a draft to write, or ends the request."""
        session, engine = self.session, self.session.guard.engine
        try:
            session.describe(arguments.get("metadata"))
            options = parse_options(engine.defaults, {k: value for k, value in arguments.items() if k != "metadata"})
            session.require_wanted()
            with named:
                prompt, lead = open_prompt(session, given, options)
            if not prompt:
                return self._finish("content_filter", None)
            self._whole = bool(options.tools or options.structured)
            session.streams &= not self._whole
            session.caller.may_wait = False
            text = Transcript(engine.renderer.tokenizer, prompt.tokens if lead else (), options.stop)
            # In a structured reply, exact rules wait for the decoded values.
            judging = [own for own in applying(session.guard.policies, "output") if own.rule or not self._whole]
            can = Abilities(mask=False) if self._whole else Abilities(steer="now", rewind=True)
            self._review = session.review(text, can, judging, lead)
            emit = self._emit if session.streams else None
            self._draft = Draft(self._review, prompt, options, engine.end_tokens, emit, self._crossing(judging, lead))
        except Exception as error:
            self._fail(error)
        return None

    def _crossing(self, judging: Sequence[ActivePolicy], lead: str) -> Crossing | None:
        """None unless a match that crosses the end of the reply would change the reply."""
        record = self.session.record
        editing = [own for own in judging if own.matches and own.settings.action != "flag" and record.mode == "enforce"]
        return (lambda reply: crossing(editing, record.tallies, lead + reply)) if editing else None

    def start(self) -> None:
        try:
            if self._draft:
                self.session.guard.engine.start(self._draft, self.session.wanted, self._end)
        except Exception as error:
            self._fail(error)

    def _emit(self, released: str) -> None:
        text, masks, tokens = self._review.text, self._review.masks, []
        found = list(runs(text, masks, self._tokens_read, text.token_at(text.sent)))
        if found and found[-1][0]:  # the mask may go on in the next token
            found.pop()
        for masked, run in found:
            encode = self.session.guard.engine.renderer.continuation
            tokens += encode(masked_text(text, masks, run)) if masked else [text.tokens[n] for n in run]
            self._tokens_read = run[-1] + 1
        self.session.sent += len(released)
        self._tokens_sent += len(tokens)
        self._deliver((self._index, Chunk(released, tokens=tuple(tokens))))

    def _end(self, error: Exception | None) -> None:
        session, review = self.session, self._review
        session.usage = session.usage.model_copy(update={"completion_tokens": len(review.text.delivered())})
        session.record.texts.withheld = None if self._whole and session.guard.masking else review.safe_text
        if error or not (self._draft and self._draft.finish):
            self._fail(error)
        elif self._whole or any(policy.check for policy in session.guard.policies):
            spawn(partial(self._conclude, self._draft, self._draft.finish))  # the engine must not wait for a check
        else:
            self._conclude(self._draft, self._draft.finish)

    def _conclude(self, draft: Draft, reason: Finish) -> None:
        session, review = self.session, self._review
        session.caller.may_wait = True
        try:
            if not review.over:
                review.judge("whole")
                session.record.texts.withheld = session.record.texts.withheld and review.safe_text
            if self._whole:
                self._review_whole(draft.options, cut=reason == "length")
            self._finish(reason, review)
        except Exception as error:
            self._fail(error)

    def _review_whole(self, options: Options, cut: bool) -> None:
        text = JsonText(self._review.text.text)
        text.has_calls = bool(options.tools)
        item = Structured(
            text, editable=True, schema=None if isinstance(options.structured, bool) else options.structured
        )
        # Without an escape, the probes have read the values as they were written.
        (edited,) = review_values(self.session, [item], probe="\\" in text and not self._review.over, cut=cut)
        if edited is not text:
            start = min(len(commonprefix([text, edited])), len(text) - 1)  # noqa: RUF071
            self._review.masks.insert(Mask(start, len(text), edited[start:]))

    def _finish(self, reason: Finish, review: Review | None) -> None:
        last = self.session.finish(reason, review)
        assert last.reply
        last = replace(last, tokens=tuple(step.token for step in last.reply.trace[self._tokens_sent :]))
        self.session.then(lambda error: self._deliver((self._index, error or last)))

    def _fail(self, error: Exception | None) -> None:
        self.session.fail(error)
        self.session.then(lambda raised: raised and self._deliver((self._index, raised)))
