"""A guard around any runnable."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from functools import reduce
from math import inf
from operator import add
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessageChunk, AnyMessage, BaseMessage, BaseMessageChunk, convert_to_messages
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import AddableDict, Runnable, RunnableConfig, RunnableGenerator, RunnableLambda
from langchain_core.runnables.utils import ConfigurableFieldSpec
from pydantic import ValidationError

from guardrail import Admission, Blocked, Chunk, InputError, LatentGuard, Reply, Structured

from . import wrapping
from .messages import VERDICT, to_prompt

_END = object()


def guard_runnable(
    chain: Runnable[Any, Any], guard: LatentGuard, *, input_key: str | None = None, output_key: str | None = None
) -> Runnable[Any, Any]:
    """Checks what goes into `chain` and what comes out of it.

    For a chain of dicts, `input_key` names the user's text or messages, and `output_key` the answer; other keys pass
    unread. A blocked string or message gives way to the policy's message. Any other output is checked whole, and
    raises `Blocked`. The caller's callbacks see this runnable, but nothing inside it.
    """
    return GuardedRunnable(chain, guard, input_key, output_key)


class GuardedRunnable(Runnable[Any, Any]):
    def __init__(
        self, chain: Runnable[Any, Any], guard: LatentGuard, input_key: str | None, output_key: str | None
    ) -> None:
        self.chain, self.guard, self.input_key, self.output_key = chain, guard, input_key, output_key

    @property
    def InputType(self) -> Any:
        return self.chain.InputType

    @property
    def OutputType(self) -> Any:
        return self.chain.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.chain.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.chain.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.chain.get_output_schema(config)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def run(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            return list(self._run(_Call(self, input, config, kwargs, streaming=False)))[-1]

        return self._call_with_config(run, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def run(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            return [output async for output in self._arun(_Call(self, input, config, kwargs, streaming=False))][-1]

        return await self._acall_with_config(run, input, config)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        def run(_: Iterator[Any], run_manager: object, config: RunnableConfig) -> Iterator[Any]:
            return self._run(_Call(self, input, config, kwargs, streaming=True))

        return self._transform_stream_with_config(iter([input]), run, config)

    def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        async def inputs() -> AsyncIterator[Any]:
            yield input

        def run(_: AsyncIterator[Any], run_manager: object, config: RunnableConfig) -> AsyncIterator[Any]:
            return self._arun(_Call(self, input, config, kwargs, streaming=True))

        return self._atransform_stream_with_config(inputs(), run, config)

    def _run(self, call: "_Call") -> Generator[Any]:
        def outputs(input: Any) -> Generator[Any]:
            if call.streaming:
                yield from self.chain.stream(input, call.config, **call.options)
            else:
                yield self.chain.invoke(input, call.config, **call.options)

        def source(admission: Admission) -> Iterator[str | Structured]:
            with closing(outputs(call.admitted(admission))) as inner, call.keeping_parser_errors():
                while True:
                    with wrapping.inheriting(call.config):
                        output = next(inner, _END)
                    if output is _END:
                        break
                    yield call.hold(output)
            yield from call.structured()

        with closing(self.guard.screen(source, call.prompt, call.metadata)) as chunks:
            for chunk in chunks:
                yield from call.release(chunk)

    async def _arun(self, call: "_Call") -> AsyncGenerator[Any]:
        async def outputs(input: Any) -> AsyncGenerator[Any]:
            if not call.streaming:
                yield await self.chain.ainvoke(input, call.config, **call.options)
                return
            stream = self.chain.astream(input, call.config, **call.options)
            try:
                async for output in stream:
                    yield output
            finally:
                if isinstance(stream, AsyncGenerator):
                    await stream.aclose()

        async def source(admission: Admission) -> AsyncIterator[str | Structured]:
            async with aclosing(outputs(call.admitted(admission))) as inner:
                with call.keeping_parser_errors():
                    while True:
                        with wrapping.inheriting(call.config):
                            output = await anext(inner, _END)
                        if output is _END:
                            break
                        yield call.hold(output)
            for value in call.structured():
                yield value

        async with aclosing(self.guard.ascreen(source, call.prompt, call.metadata)) as chunks:
            async for chunk in chunks:
                for output in call.release(chunk):
                    yield output


class _Call:
    """One run. The chain's own chunks are held until the guard has released their text, so they lose nothing."""

    def __init__(
        self, owner: GuardedRunnable, input: Any, config: RunnableConfig, options: dict[str, Any], *, streaming: bool
    ) -> None:
        self.chain, self.output_key = owner.chain, owner.output_key
        self.input, self.options, self.streaming = input, options, streaming
        self.config, self.metadata = wrapping.quiet(config), wrapping.audit_metadata(config)
        self.input_key = _input_key(input, owner.input_key)
        self.messages = _messages(input if self.input_key is None else input[self.input_key])
        self.prompt = to_prompt(self.messages)
        self.held: deque[tuple[float, Any]] = deque()
        """Each chunk, with the number of characters that must be released before it is."""
        self.answers: list[Any] = []
        self.read = self.released = 0
        self.error: Exception | None = None
        last = _last_step(self.chain)
        self.cumulative = isinstance(last, BaseCumulativeTransformOutputParser) and not last.diff

    def admitted(self, admission: Admission) -> Any:
        if len(admission.kept) == len(self.messages) and not admission.replaced:
            return self.input
        messages = wrapping.admitted(self.messages, admission)
        return messages if self.input_key is None else {**self.input, self.input_key: messages}

    @contextmanager
    def keeping_parser_errors(self) -> Iterator[None]:
        try:
            yield
        except (OutputParserException, ValidationError) as error:
            self.error = error

    def hold(self, output: Any) -> str:
        """Keeps a chunk back, and gives its text."""
        if self.output_key is not None and not isinstance(output, Mapping):
            raise InputError(f"'output_key' needs a chain that gives dicts, not {type(output).__name__}")
        if self.output_key is not None and self.output_key not in output:
            # Until the answer shows up, the key may be a mistake and this chunk the real answer.
            self.held.append((self.read + 1, output))
            return ""
        answer = self._answer(output)
        if self.cumulative:
            # Such a parser streams ever fuller copies of one value, of which the last is enough.
            self.answers, self.held = [answer], deque([(inf, output)])
            return ""
        self.answers.append(answer)
        text = str(answer.text) if isinstance(answer, BaseMessage) else answer if isinstance(answer, str) else ""
        self.read += len(text)
        only_text = isinstance(answer, str) or (isinstance(answer, BaseMessage) and not wrapping.beside_text(answer))
        self.held.append((self.read if only_text and self.streaming else inf, output))
        return text

    def structured(self) -> Iterator[Structured]:
        """What can only be checked whole."""
        if self.output_key is not None and not self.answers and not self.error:
            raise InputError(f"the chain's output has no key {self.output_key!r}")
        values = wrapping.parser_error_text(self.error) if self.error else []
        if self.cumulative:
            yield Structured(values + self.answers)
            return
        for whole in _joined(self.answers, BaseMessageChunk) + _joined(self.answers, AddableDict):
            values += wrapping.beside_text(whole) if isinstance(whole, BaseMessage) else [whole]
        for answer in self.answers:
            if not isinstance(answer, str | BaseMessageChunk | AddableDict):
                values += wrapping.beside_text(answer) if isinstance(answer, BaseMessage) else [answer]
        if values:
            yield Structured(values)

    def release(self, chunk: Chunk) -> Iterator[Any]:
        if chunk.reply is None:
            self.released += len(chunk.text)
            while self.held and self.held[0][0] <= self.released:
                yield self.held.popleft()[1]
        elif chunk.blocked:
            yield self._keyed(self._refusal(chunk.reply))
        elif self.error:
            raise self.error
        else:
            yield from self._rest(chunk.reply)

    def _rest(self, reply: Reply) -> Iterator[Any]:
        for _, output in self.held:
            answer = self._answer(output)
            if isinstance(answer, BaseMessage) and (_is_whole(answer) or not self.streaming or _has_verdict(answer)):
                answer = wrapping.with_verdict(answer, reply)
                output = answer if self.output_key is None else AddableDict({**output, self.output_key: answer})
            yield output
        last = self.answers[-1] if self.answers else None
        # Chunks with two verdicts could not be added up.
        if self.streaming and isinstance(last, AIMessageChunk) and not any(map(_has_verdict, self.answers)):
            yield self._keyed(wrapping.with_verdict(AIMessageChunk(content="", id=last.id), reply))

    def _answer(self, output: Any) -> Any:
        return output if self.output_key is None else output.get(self.output_key)

    def _refusal(self, reply: Reply) -> Any:
        kind = type(self.answers[-1]) if self.answers else str if self.output_key else _output_type(self.chain)
        if self.error or self.cumulative or not issubclass(kind, str | BaseMessage):
            raise Blocked(reply)
        if issubclass(kind, str):
            return reply.text
        held = [self._answer(output) for _, output in self.held]
        message = wrapping.refusal(reply, next(iter(_joined(held, BaseMessageChunk) or self.answers[-1:]), None))
        return AIMessageChunk(**message.model_dump(exclude={"type"})) if self.streaming else message

    def _keyed(self, answer: Any) -> Any:
        return answer if self.output_key is None else AddableDict({self.output_key: answer})


def _input_key(input: Any, key: str | None) -> str | None:
    if key is None and isinstance(input, Mapping):
        if len(input) != 1:
            raise InputError("the input is a dict: pass 'input_key' to say which key holds the user's text")
        return str(next(iter(input)))
    if key is not None and not (isinstance(input, Mapping) and key in input):
        raise InputError(f"the input is not a dict with the key {key!r}")
    return key


def _messages(input: Any) -> list[BaseMessage]:
    if isinstance(input, str | BaseMessage):
        return convert_to_messages([input])
    if isinstance(input, PromptValue | list | tuple):
        return convert_to_messages(input)
    raise InputError(f"the guard reads a string or messages as input, not {type(input).__name__}")


def _is_whole(message: BaseMessage) -> bool:
    return not isinstance(message, BaseMessageChunk)


def _has_verdict(answer: Any) -> bool:
    return isinstance(answer, BaseMessage) and VERDICT in answer.response_metadata


def _last_step(chain: Any) -> Any:
    while inner := getattr(chain, "last", None) or getattr(chain, "bound", None):
        chain = inner
    return chain


def _joined(answers: list[Any], kind: type) -> list[Any]:
    parts = [answer for answer in answers if isinstance(answer, kind)]
    if len(parts) > 1 and isinstance(parts[0], AIMessageChunk):
        # Adding them one by one would parse the arguments of a tool call again for each chunk.
        return [parts[0] + parts[1:]]
    return [reduce(add, parts)] if parts else []


def _output_type(chain: Any) -> type:
    """What a chain that never ran would have given. A function without annotations is taken to give text."""
    kind = chain.OutputType
    if kind is Any:
        return str if isinstance(_last_step(chain), RunnableLambda | RunnableGenerator) else object
    return BaseMessage if kind == AnyMessage else kind if isinstance(kind, type) else object
