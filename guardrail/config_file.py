"""One YAML file that holds a whole set-up. Its keys are the arguments of `from_pretrained`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from guardrail.audit.events import Mode
from guardrail.config import Arguments
from guardrail.errors import PolicyError
from guardrail.policy.document import Document, parse
from guardrail.policy.examples import Section
from guardrail.policy.files import user_path
from guardrail.policy.loading import FITTED_SUFFIX, load_policy, validate_policy
from guardrail.policy.mistakes import explain
from guardrail.policy.schema import Policy

_PYTHON_ONLY = ("checks", "redact", "trust_remote_code")
_FOLDERS = ("cache_dir", "download_dir", "offload_folder")
_SWITCHES = {"false": False, "no": False, "off": False, "true": True, "yes": True, "on": True}

Count = Annotated[int, Field(ge=1)]


def _holdback(value: Any) -> Any:
    word = str(value).lower()
    if word not in ("none", "all", "auto") and not word.isdecimal():
        raise ValueError(f"can't be {value!r:.40}; give a number of tokens, 'auto' or 'all'")
    return int(word) if word.isdecimal() else "auto" if word == "auto" else None


def _listed(value: Any) -> Any:
    return [value] if value and isinstance(value, str | dict) else value


def _cache_size(value: Any) -> Any:
    return Arguments(kv_cache_size=value).cache_bytes


class Config(Section):
    """Of transformers' and vLLM's own options, a file may hold only these, none of which can load code."""

    model: Annotated[str, Field(min_length=1)]
    policies: Annotated[list[Any], BeforeValidator(_listed)] = Field(default_factory=lambda: ["toxicity"])
    audit: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1), BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    mode: Mode = "enforce"
    holdback: Annotated[int | Literal["auto"] | None, BeforeValidator(_holdback)] = "auto"
    record_text: bool = False
    kv_cache_size: Annotated[int | None, BeforeValidator(_cache_size)] = None
    cuda_graphs: bool = False
    engine: Literal["local", "vllm"] = "local"
    dtype: Literal["auto", "fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] | None = None
    device: str | None = None
    quantize: Literal["int8"] | None = None
    fast: bool = True

    revision: str | None = None
    subfolder: str = ""
    cache_dir: str | None = None
    local_files_only: bool = False
    device_map: str | None = None
    offload_folder: str | None = None
    attn_implementation: Literal["sdpa", "eager"] | None = None

    download_dir: str | None = None
    tensor_parallel_size: Count = 1
    max_model_len: Count | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    block_size: Count | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool = False


def read_config(source: str | Path) -> dict[str, Any]:
    """The keys that the file sets, with its policies loaded and its paths made absolute."""
    path = user_path(source)
    document = parse(path)
    if not isinstance(document.value, dict):
        raise PolicyError(f"{path}:1: a config file needs the key 'model', and usually 'policies'")
    for key in filter(document.value.__contains__, _PYTHON_ONLY):
        raise PolicyError(f"{path}:{document.line((key,))}: no code runs from a config file; pass '{key}' in Python")
    try:
        keys = Config.model_validate(document.value).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise PolicyError(explain(error, Config, document)) from None

    def beside(name: str) -> Path:
        return path.parent.absolute() / user_path(name.replace("\\", "/"))

    if beside(keys["model"]).is_dir() or keys["model"].startswith((".", "~")):
        keys["model"] = str(beside(keys["model"]))
    keys |= {key: str(beside(keys[key])) for key in _FOLDERS if keys.get(key)}
    if logs := keys.get("audit"):
        logs = [_SWITCHES[log.lower()] if log.lower() in _SWITCHES else beside(log) for log in logs]
        keys["audit"] = logs if len(logs) > 1 else logs[0]
    if "policies" in keys:
        is_list = isinstance(document.value["policies"], list)
        places = [("policies", n) if is_list else ("policies",) for n in range(len(keys["policies"]))]
        entries = zip(places, keys["policies"], strict=True)
        keys["policies"] = [_policy(document.part(place, entry), beside) for place, entry in entries]
    return keys


def _policy(entry: Document, beside: Callable[[str], Path]) -> Policy | Path:
    """A fitted file stays a path, since reading one needs torch."""
    if isinstance(entry.value, dict):
        return validate_policy(entry)
    place = f"{entry.path}:{entry.line(())}"
    if not isinstance(entry.value, str) or not entry.value:
        raise PolicyError(f"{place}: a policy is a built-in name, a file, or the policy's own keys")
    if entry.value.endswith(FITTED_SUFFIX):
        return beside(entry.value)
    try:
        return load_policy(beside(entry.value) if Path(entry.value).suffix else entry.value)
    except PolicyError as error:
        raise PolicyError(f"{place}: {error}") from None
