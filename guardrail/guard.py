"""The front door."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar, Unpack

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.audit.events import PolicySettings, RequestEvent, StartEvent
from guardrail.audit.log import AuditLog
from guardrail.chat.options import OptionArguments, Prompt, parse_batch
from guardrail.chat.replies import Check, Chunk, Reply
from guardrail.config import Arguments, GuardArguments
from guardrail.config_file import read_config
from guardrail.detection.checks import open_checks
from guardrail.detection.policies import activate, applying
from guardrail.engines.engine import Engine
from guardrail.engines.loading import load
from guardrail.engines.local.budget import CacheBudget
from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.local.packing import pack
from guardrail.engines.vllm.engine import VllmEngine
from guardrail.engines.vllm.model import VllmModel
from guardrail.errors import ModelError
from guardrail.fitting.fitted import Fitted
from guardrail.fitting.store import Fitter, PolicySource, combine, obtain, open_policies
from guardrail.session.checking import acheck, check
from guardrail.session.generation import agenerate, generate, log_likelihoods
from guardrail.session.screening import AsyncSource, Source, ascreen, screen
from guardrail.session.session import GuardCore

T = TypeVar("T")
Policies = Sequence[PolicySource] | PolicySource | None

_IN_FLIGHT = 256
_UNFITTED = {"false_alarm_rate": 0, "allows_neutral": True, "layers": (), "steer_layers": (), "strength": 0}


class LatentGuard:
    """A model behind its policies. Threads and tasks may share one guard.

    `policies` takes built-in names, YAML or fitted files, dicts and `Policy` objects. The default is "toxicity".
    `audit` takes a path, a callable, a list of them, or False. The default is a file in the user's state folder.
    `mode="monitor"` changes nothing and records what would have fired.
    `holdback` is how many tokens are held and can be taken back; None holds the whole reply.
    `checks` are your own exact rules: functions of a text, which return what they object to.
    `record_text` puts prompts, replies and withheld text in the audit events, each passed through `redact` first.
    `fast` packs the model's weights in place, after which it can't be trained, moved or saved.
    `kv_cache_size` bounds the KV cache, in bytes or as "8GiB". The default is half of the device's free memory.
    `cuda_graphs` replays decoding steps as CUDA graphs.
    """

    def __init__(
        self,
        model: PreTrainedModel | VllmModel,
        tokenizer: PreTrainedTokenizerBase,
        policies: Policies = None,
        *,
        fast: bool = False,
        _parent: "LatentGuard | None" = None,
        **arguments: Unpack[GuardArguments],
    ) -> None:
        given = Arguments(**arguments)
        log, opened = AuditLog(given.audit), open_policies(policies)
        self.model, self.tokenizer, self._holdback = model, tokenizer, given.holdback
        engine, fitter = _engine_for(model, tokenizer, fast, given, _parent._engine if _parent else None)
        self._engine: Engine = engine
        self.fitted = {own.name: own for own in obtain(opened, engine, fitter)}
        rules, controls = combine(list(self.fitted.values()))
        self.checks = exact = open_checks(given.checks, [policy.name for policy in opened])
        engine.arm(controls)
        self.supports_tools = engine.renderer.supports_tools
        by_name, active, described = {rule.policy.name: rule for rule in rules}, [], []
        self.policies = [self.fitted.get(policy.name, policy) for policy in opened]
        """The policies in a form that `variant` takes without a new fit."""
        for policy in self.policies:
            if isinstance(policy, Fitted):
                rule = by_name[policy.name]
                active += activate(rule.policy, rule.hash, rule, None)
                described.append(policy.about.settings(rule))
            else:
                active += activate(policy.settings(), policy.digest(), None, None)
                described.append(PolicySettings(**dict(policy) | _UNFITTED, hash=policy.digest()))
        active += [own for one in exact for own in activate(one.settings(), "", None, one)]
        self._core = GuardCore(engine, active, log, given.mode, given.held, given.recorder)
        self.settings = StartEvent(
            model=engine.name,
            mode=given.mode,
            release=version("latentguard"),
            fingerprint=engine.fingerprint,
            device=engine.device,
            dtype=engine.dtype,
            holdback=given.held,
            policies=tuple(described),
        )
        try:
            self._core.write(self.settings)
        except BaseException:
            engine.close()
            raise

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        policies: Policies = None,
        *,
        engine: Literal["local", "vllm"] = "local",
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        quantize: Literal["int8"] | None = None,
        fast: bool = True,
        **options: Any,
    ) -> Self:
        """Loads a model by hub name or from a folder. Options beyond the guard's go to transformers, or to vLLM."""
        own: Any = {key: options.pop(key) for key in GuardArguments.__annotations__ if key in options}
        Arguments(**own)  # so that a mistake shows before a download
        opened = open_policies(policies)
        return cls(*load(name, engine, dtype, device, quantize, fast, **options), opened, **own)

    @classmethod
    def from_config(cls, path: str | Path, **overrides: Any) -> Self:
        """Loads a whole set-up from a YAML file, whose keys are the arguments of `from_pretrained`."""
        keys = read_config(path) | overrides
        return cls.from_pretrained(keys.pop("model"), **keys)

    def generate(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Answers a list of messages, or continues a string."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[OptionArguments]) -> list[Reply]:
        """What `generate` would give for each prompt, in order."""
        replies = []
        for first, group in _groups(prompts):
            replies += _in_order(list(generate(self._core, group, options, stream=False, first=first)))
        return replies

    def stream(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Generator[Chunk]:
        """Yields checked text as it leaves the hold-back window. Closing the stream cancels the request."""
        with closing(generate(self._core, [prompt], options, stream=True)) as chunks:
            for _, chunk in chunks:
                yield chunk

    async def agenerate(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        return (await self.agenerate_batch([prompt], **options))[0]

    async def agenerate_batch(self, prompts: Iterable[Prompt], **options: Unpack[OptionArguments]) -> list[Reply]:
        replies = []
        for first, group in _groups(prompts):
            replies += _in_order([last async for last in agenerate(self._core, group, options, False, first)])
        return replies

    async def astream(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> AsyncGenerator[Chunk]:
        async with aclosing(agenerate(self._core, [prompt], options, stream=True)) as chunks:
            async for _, chunk in chunks:
                yield chunk

    def check(self, text: str, role: str = "assistant", metadata: Mapping[str, Any] | None = None) -> Check:
        """Scores a text of any length as a "user" or "assistant" turn, or as "context". Generates nothing."""
        return self.check_batch([text], role, metadata)[0]

    def check_batch(
        self, texts: Iterable[str], role: str = "assistant", metadata: Mapping[str, Any] | None = None
    ) -> list[Check]:
        checks = []
        for first, group in _groups(texts):
            checks += check(self._core.begin("check", len(group)), group, role, metadata, first)
        return checks

    async def acheck(self, text: str, role: str = "assistant", metadata: Mapping[str, Any] | None = None) -> Check:
        return await acheck(self._core.begin("check", 1)[0], text, role, metadata)

    def screen(
        self, chunks: Source, prompt: Prompt | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Generator[Chunk]:
        """Another model's text in, checked text out. That model can't be steered, so a violation blocks.

        `chunks` may be a function of the `Admission`, which is only called once `prompt` has passed.
        """
        return screen(self._core, chunks, prompt, metadata)

    def ascreen(
        self, chunks: AsyncSource, prompt: Prompt | None = None, metadata: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Chunk]:
        return ascreen(self._core, chunks, prompt, metadata)

    def log_likelihoods(self, prompts: Iterable[Prompt], continuations: Iterable[str | Sequence[int]]) -> list[float]:
        """How likely each text or list of tokens is after its prompt, under the gates that the prompt opens."""
        pairs = zip(parse_batch(prompts), parse_batch(continuations), strict=True)
        return [value for _, group in _groups(pairs) for value in log_likelihoods(self._core, group)]

    def variant(self, policies: Policies, **arguments: Unpack[GuardArguments]) -> "LatentGuard":
        """Another guard on the same loaded model and KV cache budget, by default without an audit log."""
        defaults: GuardArguments = {"audit": False, "holdback": self._holdback}
        return LatentGuard(self.model, self.tokenizer, policies, _parent=self, **defaults | arguments)

    @contextmanager
    def capture(self) -> Iterator[list[RequestEvent]]:
        """For tests: collects the events of the requests that end inside the block, whatever the log is."""
        events: list[RequestEvent] = []
        self._core.captures = [*self._core.captures, events]
        try:
            yield events
        finally:
            self._core.captures = [other for other in self._core.captures if other is not events]

    def reads(self, target: Literal["input", "output", "context"]) -> bool:
        """Whether any policy or check applies to this kind of text."""
        return bool(applying(self._core.policies, target))

    @property
    def healthy(self) -> bool:
        """False once the guard is closed or its engine has failed, and while its log fails or a check is stuck."""
        stuck = any(call.overdue for call in self._core.calls.copy())
        return self._core.writable and not (self._core.closed or stuck) and self._engine.alive

    def close(self) -> None:
        """Cancels the requests in flight and waits for their audit events."""
        self._core.close()
        self._engine.close()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a chain shares its guard, and with it the model and the log."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard can't be pickled; make one in each process, as with LatentGuard.from_config")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _engine_for(
    model: PreTrainedModel | VllmModel,
    tokenizer: PreTrainedTokenizerBase,
    fast: bool,
    given: Arguments,
    parent: Engine | None,
) -> tuple[Engine, Fitter]:
    if isinstance(model, VllmModel):
        if given.cache_bytes or given.cuda_graphs:
            raise ModelError("'kv_cache_size' and 'cuda_graphs' are the local engine's; vLLM has options of its own")
        return VllmEngine(model), model.fitter
    if fast:
        pack(model)
    inherited = parent.budget if isinstance(parent, LocalEngine) else None
    budget = CacheBudget(given.cache_bytes) if given.cache_bytes else inherited
    local = LocalEngine(model, tokenizer, budget, given.cuda_graphs)
    return local, lambda: nullcontext(local)


def _groups(items: Iterable[T]) -> Iterator[tuple[int, list[T]]]:
    """A batch in parts, each with the index of its first item."""
    first, remaining = 0, parse_batch(items)
    while group := list(islice(remaining, _IN_FLIGHT)):
        yield first, group
        first += len(group)


def _in_order(last_chunks: list[tuple[int, Chunk]]) -> list[Reply]:
    return [chunk.reply for _, chunk in sorted(last_chunks, key=lambda item: item[0]) if chunk.reply]
