"""A guard as a LangChain chat model."""

import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from operator import itemgetter
from typing import Any, Literal

from langchain_core.callbacks import (
    AsyncCallbackManagerForLLMRun,
    BaseCallbackManager,
    BaseRunManager,
    CallbackManager,
    CallbackManagerForLLMRun,
)
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableMap, RunnablePassthrough
from langchain_core.runnables.config import ensure_config, get_config_list, patch_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from guardrail import InputError, LatentGuard

from .chat_replies import settled, to_chunk, to_result
from .messages import to_prompt

_MAX_THREADS = 256
_SAMPLING = ("min_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop")


class ChatLatentGuard(BaseChatModel):
    """The guard's own model, with the verdict in `response_metadata["latentguard"]`.

    The options are those of `LatentGuard.generate`, and a call's own override them.
    """

    model_config = ConfigDict(extra="forbid")

    guard: LatentGuard = Field(exclude=True, repr=False)
    max_tokens: int | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "max_new_tokens"))
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | str | None = None
    streaming: bool = False
    """Has `invoke` send text to callbacks as it is released."""
    cache: Literal[False] = Field(default=False, exclude=True)
    """A cached answer would skip the guard and the audit log."""

    @model_validator(mode="before")
    @classmethod
    def _without_connection(cls, values: dict[str, Any]) -> dict[str, Any]:
        # LangChain expects every chat model to take these, though a local one has no connection to apply them to.
        return {name: value for name, value in values.items() if name not in ("api_key", "max_retries", "timeout")}

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offers tools. Decoding is not constrained: if `tool_choice` demands a call, a reply without one raises."""
        if not self.guard.supports_tools:
            raise InputError(
                f"the chat template of {self.guard.settings.model} has no tools; "
                "use a model whose template has them, or guard another chat model with GuardMiddleware"
            )
        offered = [convert_to_openai_tool(tool) for tool in tools]
        must_call = tool_choice not in (None, "auto", "none")
        if must_call and not offered:
            raise InputError("'tool_choice' demands a call, but the list of tools is empty")
        if tool_choice == "none":
            offered = []
        elif tool_choice not in (None, "auto", "any", "required"):
            offered = [tool for tool in offered if tool["function"]["name"] == tool_choice]
            if not offered:
                raise InputError("'tool_choice' must be 'auto', 'any', 'none' or the name of one of the tools")
        return self.bind(tools=offered or None, must_call=must_call, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, method: str | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """Parses a reply that was checked whole, and raises `Blocked` on a violation.

        "function_calling" is the default where the template has tools. Elsewhere it is "json_schema", which puts the
        schema in the system prompt. "json_mode" leaves the asking to your prompt.
        """
        method = method or ("function_calling" if self.guard.supports_tools else "json_schema")
        if method == "function_calling":
            return super().with_structured_output(schema, include_raw=include_raw, **kwargs)
        if method not in ("json_schema", "json_mode"):
            raise InputError(f"unknown method {method!r}; use 'function_calling', 'json_schema' or 'json_mode'")
        if unknown := kwargs.keys() - {"strict"}:
            raise InputError(f"unknown option '{min(unknown)}'; set options on the model")
        typed = isinstance(schema, type) and is_basemodel_subclass(schema)
        model = self.bind(
            structured=_schema_for_masks(schema),
            json_schema=convert_to_json_schema(schema) if method == "json_schema" else None,
            ls_structured_output_format={"kwargs": {"method": method}, "schema": schema},
        )
        parser = PydanticOutputParser[Any](pydantic_object=schema) if typed else JsonOutputParser()
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        failed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parsed.with_fallbacks([failed], exception_key="parsing_error")

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        **kwargs: Any,
    ) -> list[AIMessage]:
        # Requests in flight share forward passes. LangChain's default pool, sized by cores, would keep the batch small.
        configs = [
            patch_config(each, max_concurrency=each.get("max_concurrency") or _MAX_THREADS)
            for each in get_config_list(config, len(inputs))
        ]
        return super().batch(inputs, configs, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        config, run = self._begin(config)
        yield from super().stream(input, config, run=run, **kwargs)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        config, run = self._begin(config)
        chunks: Any = super().astream(input, config, run=run, **kwargs)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _begin(self, config: RunnableConfig | None) -> tuple[RunnableConfig, dict[str, Any]]:
        """LangChain doesn't tell `_stream` which run it serves, so the run is named ahead and passed along."""
        config = ensure_config(config)
        config["run_id"] = run_id = config.get("run_id") or uuid.uuid4()
        manager = CallbackManager.configure(
            config.get("callbacks"), None, False, config.get("tags"), self.tags, config.get("metadata"), self.metadata
        )
        return config, _describe(run_id, manager)

    def _generate_with_cache(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return settled(super()._generate_with_cache(messages, stop, run_manager, **_with_run(kwargs, run_manager)))

    async def _agenerate_with_cache(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        kwargs = _with_run(kwargs, run_manager)
        return settled(await super()._agenerate_with_cache(messages, stop, run_manager, **kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        reply = self.guard.generate(**self._request(messages, stop, run_manager, kwargs))
        return to_result(reply, self.guard.settings.model, kwargs)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        reply = await self.guard.agenerate(**self._request(messages, stop, run_manager, kwargs))
        return to_result(reply, self.guard.settings.model, kwargs)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with closing(self.guard.stream(**self._request(messages, stop, run_manager, kwargs))) as chunks:
            for chunk in chunks:
                if generation := to_chunk(chunk, self.guard.settings.model, kwargs):
                    yield generation

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with aclosing(self.guard.astream(**self._request(messages, stop, run_manager, kwargs))) as chunks:
            async for chunk in chunks:
                if generation := to_chunk(chunk, self.guard.settings.model, kwargs):
                    yield generation

    def _request(
        self, messages: list[BaseMessage], stop: list[str] | None, run: BaseRunManager | None, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """The arguments of the guard's `generate`, which refuses any that it doesn't know."""
        call = _with_run(kwargs, run)
        for ours in ("must_call", "stream"):
            call.pop(ours, None)
        prompt = to_prompt(messages)
        if schema := call.pop("json_schema", None):
            # Some templates take only one system message.
            system = [prompt.pop(0)["content"]] if prompt and prompt[0]["role"] == "system" else []
            system.append(f"Answer only with JSON that fits this schema: {json.dumps(schema)}")
            prompt.insert(0, {"role": "system", "content": "\n\n".join(system)})
        given = {"stop": stop, "max_new_tokens": call.pop("max_tokens", None), "metadata": call.pop("run", None)} | call
        return {"prompt": prompt} | self._options | {name: value for name, value in given.items() if value is not None}

    @property
    def _options(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_tokens} | {name: getattr(self, name) for name in _SAMPLING}

    @property
    def _llm_type(self) -> str:
        return "latentguard"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model_name": self.guard.settings.model} | self._options

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        stop = stop or ([self.stop] if isinstance(self.stop, str) else self.stop)
        return super()._get_ls_params(stop, **{"model": self.guard.settings.model} | kwargs)


def _schema_for_masks(schema: Any) -> Any:
    """What the reply must still fit after a mask."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema
    return convert_to_json_schema(schema) if schema else True


def _with_run(kwargs: dict[str, Any], run: BaseRunManager | None) -> dict[str, Any]:
    return kwargs | ({"run": _describe(run.run_id, run)} if run else {})


def _describe(run_id: uuid.UUID, run: BaseRunManager | BaseCallbackManager) -> dict[str, Any]:
    """The metadata of the audit event. LangChain's own entries are left out: they hold the stop strings."""
    return {name: value for name, value in run.metadata.items() if not name.startswith(("ls_", "lc_"))} | {
        "run_id": str(run_id),
        "parent_run_id": str(run.parent_run_id) if run.parent_run_id else None,
        "tags": list(run.tags),
    }
