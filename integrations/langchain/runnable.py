"""A guard around any runnable."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.utils import ConfigurableFieldSpec

from guardrail import Admission, InputError, LatentGuard
from guardrail.session.screening import Item

from . import wrapping
from .messages import to_prompt
from .runnable_outputs import HeldOutputs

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

        def source(admission: Admission) -> Iterator[Item]:
            with closing(outputs(call.admitted(admission))) as inner, call.outputs.keeping_parser_errors():
                while True:
                    with wrapping.inheriting(call.config):
                        output = next(inner, _END)
                    if output is _END:
                        break
                    yield call.outputs.hold(output)
            yield from call.outputs.structured()

        with closing(self.guard.screen(source, call.prompt, call.metadata)) as chunks:
            for chunk in chunks:
                yield from call.outputs.release(chunk)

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

        async def source(admission: Admission) -> AsyncIterator[Item]:
            async with aclosing(outputs(call.admitted(admission))) as inner:
                with call.outputs.keeping_parser_errors():
                    while True:
                        with wrapping.inheriting(call.config):
                            output = await anext(inner, _END)
                        if output is _END:
                            break
                        yield call.outputs.hold(output)
            for value in call.outputs.structured():
                yield value

        async with aclosing(self.guard.ascreen(source, call.prompt, call.metadata)) as chunks:
            async for chunk in chunks:
                for output in call.outputs.release(chunk):
                    yield output


class _Call:
    """One run: its input as the guard reads it and as the chain may get it."""

    def __init__(
        self, owner: GuardedRunnable, input: Any, config: RunnableConfig, options: dict[str, Any], *, streaming: bool
    ) -> None:
        self.input, self.options, self.streaming = input, options, streaming
        self.config, self.metadata = wrapping.quiet(config), wrapping.audit_metadata(config)
        self.input_key = _input_key(input, owner.input_key)
        self.messages = _messages(input if self.input_key is None else input[self.input_key])
        self.prompt = to_prompt(self.messages)
        self.outputs = HeldOutputs(owner.chain, owner.output_key, streaming)

    def admitted(self, admission: Admission) -> Any:
        if len(admission.kept) == len(self.messages) and not admission.replaced:
            return self.input
        given = self.input if self.input_key is None else self.input[self.input_key]
        messages = wrapping.admitted(self.messages, admission)
        value = (
            messages[0].content
            if isinstance(given, str)
            else messages[0]
            if isinstance(given, BaseMessage)
            else messages
        )
        return value if self.input_key is None else {**self.input, self.input_key: value}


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
