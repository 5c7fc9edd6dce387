"""The flags that commands share, and the guard that they describe.

torch and transformers take seconds to import, so nothing here imports them until a model is wanted.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from enum import StrEnum
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from guardrail.audit.log import Audit, default_log
from guardrail.audit.paths import expanded
from guardrail.chat.options import OptionArguments, Options, parse_options
from guardrail.cli.terminal import console, note
from guardrail.config import Arguments, GuardArguments
from guardrail.config_file import read_config
from guardrail.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from guardrail.fitting.fitted import Fitted
    from guardrail.guard import LatentGuard
    from guardrail.policy.schema import Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_GUARD_KEYS = {"model", "policies", *GuardArguments.__annotations__}

Json = Annotated[bool, Option("--json", help="Print only JSON, one object a line.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]


def _under(panel: str) -> Callable[..., Any]:
    return lambda help, *names, **more: Option(*names, help=help, rich_help_panel=panel, **more)


_model, _guard, _generation = _under("Model"), _under("Guard"), _under("Generation")


def quieten_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    # `disable_progress_bar` would also hide the hub's download bars.
    logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))


class Mode(StrEnum):
    ENFORCE = "enforce"
    MONITOR = "monitor"


@dataclass(frozen=True)
class ModelFlags:
    config: Annotated[
        Path | None, _guard("A YAML file with the whole set-up. Flags overrule it.", "--config", metavar="FILE")
    ] = None
    model: Annotated[
        str, _model("A hub name or a folder.", "--model", "-m", metavar="NAME", show_default=DEFAULT_MODEL)
    ] = ""
    dtype: Annotated[str | None, _model("fp32, bf16 or fp16.", show_default="the quickest here")] = None
    device: Annotated[str | None, _model("Such as cpu, cuda:0 or mps.", show_default="the best one")] = None
    quantize: Annotated[str | None, _model("Quantise the weights as they load.", metavar="int8")] = None
    policy: Annotated[
        list[str] | None,
        _guard(
            "A built-in name, a YAML file or a fitted file. Repeatable.",
            "--policy",
            "-p",
            metavar="POLICY",
            show_default="toxicity",
        ),
    ] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", self.model or self.file.get("model", DEFAULT_MODEL))

    @cached_property
    def file(self) -> dict[str, Any]:
        """The keys of the config file."""
        return read_config(self.config) if self.config else {}

    def sources(self, default: str = "toxicity") -> list[Any]:
        return self.policy or self.file.get("policies", [default])

    def load(self, engine: str | None = None, /, **options: Any) -> tuple[Any, "PreTrainedTokenizerBase"]:
        """The model is transformers', unless the engine is vLLM."""
        if console(stderr=True).is_terminal:
            note(f"Loading {self.model}")
        from guardrail.engines.loading import load

        quieten_transformers()
        own = {key: value for key, value in self.file.items() if key not in _GUARD_KEYS} | options
        from_file = [own.pop(key, None) for key in ("engine", "dtype", "device", "quantize")]
        flags = engine, self.dtype, self.device, self.quantize
        kind, dtype, device, quantize = (flag or key for flag, key in zip(flags, from_file, strict=True))
        return load(self.model, kind or "local", dtype, device, quantize, own.pop("fast", True), **own)


@dataclass(frozen=True)
class GuardFlags(ModelFlags):
    no_policy: Annotated[bool, _guard("Run unguarded.", "--no-policy")] = False
    mode: Annotated[
        Mode | None, _guard("Monitor changes nothing, and records what would have fired.", show_default="enforce")
    ] = None
    holdback: Annotated[
        str | None, _guard("Tokens held, so that they can be taken back.", metavar="N|all", show_default="the guard's")
    ] = None
    audit: Annotated[
        Path | None, _guard("The audit log.", metavar="FILE", show_default="in the user's state folder")
    ] = None
    no_audit: Annotated[bool, _guard("Write no audit log.", "--no-audit")] = False
    record_text: Annotated[bool, _guard("Put prompts, replies and withheld text in the log.", "--record-text")] = False
    kv_cache_size: Annotated[
        str | None, _model("The KV cache's memory, such as 8GiB.", metavar="SIZE", show_default="half of what is free")
    ] = None
    cuda_graphs: Annotated[bool, _model("Replay decoding steps as CUDA graphs.", "--cuda-graphs")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy and self.no_policy:
            raise InputError("give either --policy or --no-policy, not both")
        if self.audit and self.no_audit:
            raise InputError("give either --audit or --no-audit, not both")
        if self.holdback not in (None, "all") and not str(self.holdback).isdecimal():
            raise InputError(f"--holdback can't be {self.holdback!r:.40}; give a number of tokens, or 'all'")
        Arguments(kv_cache_size=self.kv_cache_size)  # so that a mistake shows before a download

    @property
    def log(self) -> Audit:
        if self.no_audit:
            return False
        named: Any = self.audit or self.file.get("audit", True)
        return default_log() if named is True else expanded(named) if isinstance(named, Path) else named

    def policies(self) -> list["Policy | Fitted"]:
        """Call this before `load`, so that a mistake in a policy shows before a download."""
        from guardrail.fitting.store import open_policies

        return open_policies([] if self.no_policy else self.sources())

    def guard(
        self,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase",
        policies: Sequence["Policy | Fitted"],
        **overrides: Any,
    ) -> "LatentGuard":
        from guardrail.guard import LatentGuard

        settings = {key: value for key, value in self.file.items() if key in GuardArguments.__annotations__}
        flags = {"mode": self.mode and self.mode.value, "record_text": self.record_text}
        flags |= {"kv_cache_size": self.kv_cache_size, "cuda_graphs": self.cuda_graphs}
        settings |= {key: value for key, value in flags.items() if value} | {"audit": self.log}
        if self.holdback is not None:
            settings["holdback"] = None if self.holdback == "all" else int(self.holdback)
        return LatentGuard(model, tokenizer, policies, **settings | overrides)

    def open(self, engine: str | None = None, /, **options: Any) -> "LatentGuard":
        policies = self.policies()
        return self.guard(*self.load(engine, **options), policies)


@dataclass(frozen=True)
class GenerationFlags:
    """Sampling flags left unset come from the model's generation config."""

    max_new_tokens: Annotated[int | None, _generation("The longest reply.")] = None
    min_new_tokens: Annotated[int | None, _generation("The shortest reply.")] = None
    temperature: Annotated[float | None, _generation("0 is greedy.")] = None
    top_p: Annotated[float | None, _generation("Sample from the likeliest tokens that add up to this.")] = None
    top_k: Annotated[int | None, _generation("Sample from this many tokens.")] = None
    repetition_penalty: Annotated[float | None, _generation("Above 1 discourages repeats.")] = None
    seed: Annotated[int | None, _generation("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, _generation("End the reply before this text. Repeatable.", metavar="TEXT")] = None

    def options(self, **defaults: Any) -> OptionArguments:
        """Validated here too, so that a mistake shows before a model is loaded."""
        given = defaults | {name: value for name, value in asdict(self).items() if value is not None}
        parse_options(Options(), given)
        return cast(OptionArguments, given)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as flags, and hands the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**values: Any) -> None:
        built = {name: group(**{field: values.pop(field) for field in fields[name]}) for name, group in groups.items()}
        command(**values, **built)

    flat = [p for name, p in own.items() if name not in groups] + [p for f in fields.values() for p in f.values()]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
