"""Guards a chat function: plain or async, returning its reply or yielding it."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass, is_dataclass
from functools import wraps
from typing import Any, Literal, TypeVar, cast, get_args

from pydantic import BaseModel

from guardrail import Admission, Blocked, Chunk, InputError, LatentGuard, Structured

from .deltas import Deltas

F = TypeVar("F", bound=Callable[..., Any])
OnViolation = Literal["message", "raise", "retry"]

_HISTORY_NAMES = ("history", "chat_history")
_RETRIES = 2


def guarded(
    guard: LatentGuard,
    on_violation: OnViolation = "message",
    *,
    retries: int | None = None,
    prompt: str | None = None,
    history: str | None = None,
    growing: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Callable[[F], F]:
    """A decorator that checks what a function is given and what it answers, and keeps its signature and kind.

    `retries` is how many further calls "retry" makes; the default is 2.
    `prompt` names the parameter that takes a string or messages; the default is the first after `self` or `cls`.
    `history` names the one that takes the earlier turns; the default is `history` or `chat_history`, if there is one.
    `growing` says whether a generator yields all of its text so far, or only what is new; by default its first
    pieces decide.
    """
    if not isinstance(guard, LatentGuard):
        raise InputError("guarded needs a guard: write @guarded(guard)")
    if on_violation not in get_args(OnViolation):
        raise InputError(f"unknown on_violation {on_violation!r}; use 'message', 'raise' or 'retry'")
    if retries is None:
        retries = _RETRIES if on_violation == "retry" else 0
    if not isinstance(retries, int) or retries < 0:
        raise InputError("'retries' must be a whole number, 0 or more")
    if retries and on_violation != "retry":
        raise InputError("'retries' has no effect without on_violation='retry'")
    tries = 1 + retries

    def decorate(function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(decorate(function.__func__)))
        signature = inspect.signature(function)
        names = _parameters(signature, prompt, history)
        plan = _Plan(guard, function, signature, *names, on_violation == "raise", tries, growing, metadata)
        return cast(F, wraps(function)(_wrapper(plan)))

    return decorate


def _parameters(signature: inspect.Signature, prompt: str | None, history: str | None) -> tuple[str, str | None]:
    names = [name for name, p in signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    history = history or next((name for name in names if name in _HISTORY_NAMES), None)
    prompt = prompt or next((name for name in names if name not in ("self", "cls", history)), history)
    if prompt not in names or history not in (*names, None):
        raise InputError(f"'prompt' and 'history' must name parameters of the function, which has {names}")
    return str(prompt), None if history == prompt else history


@dataclass(frozen=True)
class _Plan:
    guard: LatentGuard
    function: Callable[..., Any]
    signature: inspect.Signature
    prompt: str
    history: str | None
    raises: bool
    tries: int
    growing: bool | None
    metadata: Mapping[str, Any] | None

    def kind(self, test: Callable[[Any], bool]) -> bool:
        return test(self.function) or test(type(self.function).__call__)

    def run(self, args: Any, kwargs: Any, streams: bool) -> Generator[Any]:
        for left in reversed(range(self.tries)):
            call = _Call(self, args, kwargs, streams, may_retry=left > 0)
            with closing(self.guard.screen(call.pieces, prompt=call.prompt, metadata=self.metadata)) as chunks:
                for chunk in chunks:
                    yield from call.deliver(chunk)
            if call.settled:
                return

    async def arun(self, args: Any, kwargs: Any, streams: bool) -> AsyncGenerator[Any]:
        for left in reversed(range(self.tries)):
            call = _Call(self, args, kwargs, streams, may_retry=left > 0)
            async with aclosing(self.guard.ascreen(call.apieces, prompt=call.prompt, metadata=self.metadata)) as chunks:
                async for chunk in chunks:
                    for item in call.deliver(chunk):
                        yield item
            if call.settled:
                return


def _wrapper(plan: _Plan) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        (result,) = plan.run(args, kwargs, streams=False)
        return result

    def generator(*args: Any, **kwargs: Any) -> Generator[str]:
        yield from plan.run(args, kwargs, streams=True)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        (result,) = [item async for item in plan.arun(args, kwargs, streams=False)]
        return result

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[str]:
        async with aclosing(plan.arun(args, kwargs, streams=True)) as items:
            async for item in items:
                yield item

    if plan.kind(inspect.isasyncgenfunction):
        return async_generator
    if plan.kind(inspect.iscoroutinefunction):
        return coroutine
    return generator if plan.kind(inspect.isgeneratorfunction) else function


class _Call:
    """One try: the arguments as a prompt, the answer as pieces to screen, and chunks in the function's own form."""

    def __init__(self, plan: _Plan, args: Any, kwargs: Any, streams: bool, may_retry: bool) -> None:
        self._plan, self._streams, self._may_retry = plan, streams, may_retry
        self._bound = plan.signature.bind(*args, **kwargs)
        self._bound.apply_defaults()
        self._deltas = Deltas(plan.growing)
        self._called, self._shown = False, ""
        self._value: Any = None
        self.settled = False
        newest = self._bound.arguments[plan.prompt]
        earlier = self._bound.arguments[plan.history] if plan.history else None
        if not isinstance(newest, str | list | tuple) or not isinstance(earlier, list | tuple | None):
            raise InputError(f"'{plan.prompt}' must be a string or a list of messages, and the history a list")
        if earlier is not None and isinstance(newest, str):
            newest = [{"role": "user", "content": newest}]
        self.prompt: Any = [*(m for entry in earlier for m in _messages(entry)), *newest] if earlier else newest

    def pieces(self, admission: Admission) -> Generator[str | Structured]:
        answer = self._invoke(admission)
        if not self._streams:
            yield self._whole(answer)
            return
        with closing(answer):
            for piece in answer:
                yield from self._deltas.add(piece)
        yield from self._deltas.finish(likely_growing=bool(self._plan.history))

    async def apieces(self, admission: Admission) -> AsyncGenerator[str | Structured]:
        answer = self._invoke(admission)
        if not self._streams:
            yield self._whole(await answer)
            return
        async with aclosing(answer):
            async for piece in answer:
                for delta in self._deltas.add(piece):
                    yield delta
        for delta in self._deltas.finish(likely_growing=bool(self._plan.history)):
            yield delta

    def deliver(self, chunk: Chunk) -> list[Any]:
        if chunk.reply and chunk.blocked:
            if self._may_retry and self._called:
                return []
            # Code that expects a structure can't take prose in its place.
            if self._plan.raises or not isinstance(self._value, str | None):
                raise Blocked(chunk.reply)
            self.settled = True
            return [chunk.appended if self._streams and not (self._may_retry or self._deltas.growing) else chunk.text]
        self.settled = chunk.reply is not None
        if not self._streams:
            return [chunk.reply.values[0] if chunk.reply.values else chunk.reply.text] if chunk.reply else []
        self._shown += chunk.text
        if self._may_retry:  # what has been shown could not be taken back
            return [self._shown] if self.settled else []
        return [self._shown if self._deltas.growing else chunk.text] if chunk.text else []

    def _invoke(self, admission: Admission) -> Any:
        arguments, kept, start = self._bound.arguments, set(admission.kept), 0
        for name in (self._plan.history, self._plan.prompt):
            given = arguments[name] if name else None
            if name == self._plan.prompt and isinstance(given, str):
                arguments[name] = admission.replaced.get(start, given)
            elif name and given and (len(kept) < len(self.prompt) or admission.replaced):
                arguments[name] = []
                for entry in given:
                    if start in kept:
                        arguments[name].append(_replaced(entry, start, admission.replaced))
                    start += len(_messages(entry))
        self._called = True
        return self._plan.function(*self._bound.args, **self._bound.kwargs)

    def _whole(self, answer: object) -> str | Structured:
        if not (isinstance(answer, str | Mapping | list | tuple | BaseModel) or is_dataclass(answer)):
            raise InputError(
                f"a returned {type(answer).__name__} can't be checked; return a string or structured data, or yield"
            )
        self._value = answer
        return answer if isinstance(answer, str) else Structured(answer, editable=True)


def _messages(entry: Any) -> list[Any]:
    """An entry of a history is a message, or a pair of the user's text and the answer."""
    if isinstance(entry, list | tuple) and len(entry) == 2:
        return [{"role": "user", "content": entry[0] or ""}, {"role": "assistant", "content": entry[1] or ""}]
    return [entry]


def _replaced(entry: Any, start: int, contents: Mapping[int, str]) -> Any:
    """An entry of a history, whose first message has the index `start`, with the contents that the guard gave it."""
    if isinstance(entry, Mapping):
        return {**entry, "content": contents[start]} if start in contents else entry
    return type(entry)(contents.get(n, text) for n, text in enumerate(entry, start))
