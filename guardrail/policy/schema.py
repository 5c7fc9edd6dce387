"""What a policy may say."""

import hashlib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from guardrail.errors import PolicyError
from guardrail.policy.examples import (
    Example,
    ExamplesOrFile,
    Harmless,
    Section,
    SomeExamples,
    SomeExamplesOrFile,
    Unwanted,
)
from guardrail.policy.mistakes import explain
from guardrail.policy.phrases import Patterns, Phrases, Words

VERSION = 1
SHAPING_KEYS = {
    *("examples", "traffic", "applies_to", "gate", "false_alarm_rate", "allows_neutral", "layers", "welch"),
    "extraction_token",
}
"""The keys that a fit uses."""

_PROBE_KEYS = {*SHAPING_KEYS, "threshold", "alert_threshold", "severity", "steer_layers", "strength", "steering_cost"}
_HASHED_IF_SET = (
    *("words", "patterns", "validators", "allow_given", "skip_tool_calls", "except_"),
    *("placeholder", "priority", "categories"),
)

_NUMBER = r"(\d*\.\d+|\d{1,9})"
_LAYERS = re.compile(rf"{_NUMBER}(?:\s*[-\u2013]\s*{_NUMBER})?")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


def _listed_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _listed_layers(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"0,\d+(\s*[-\u2013]\s*[01],\d+)?", value):
        raise ValueError(f"{value!r:.40} may be a fraction or a list; write 0.4 for one and [0, 4] for the other")
    return _listed(value)


def _layer(value: Any) -> str:
    text = str(value).strip()
    match = _LAYERS.fullmatch(text)
    if not match or any("." in end and float(end) > 1 for end in match.groups("")):
        raise ValueError("expected an index (12), a fraction of the depth (0.4) or a range (12-22, 0.4-0.7)")
    return text


def _newlines(text: str) -> str:
    """YAML only reads the escape inside double quotes, and nobody means a backslash and an n."""
    return text.replace("\\n", "\n")


def _known_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this release reads version {VERSION}; upgrade LatentGuard to read a later one")
    return version


Target = Annotated[Literal["input", "output", "context"], BeforeValidator(_lower)]
Action = Annotated[Literal["flag", "mask", "steer", "block"], BeforeValidator(_lower)]
Gate = Annotated[Literal["calibrated", "thesis", "always"], BeforeValidator(_lower)]
Layers = Annotated[
    tuple[Annotated[str, BeforeValidator(_layer)], ...],
    Field(min_length=1),
    BeforeValidator(_listed_layers, json_schema_input_type=float | str | list[float | str]),
]
Validator = Literal["card", "iban", "ip", "phone", "random", "us_ssn"]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed_names, json_schema_input_type=str | list[str])]
PValue = Annotated[float, Field(gt=0, le=1)]


class Welch(Section):
    """A dimension is kept when Welch's t-test tells `avoid` from `prefer` there with a p-value below these."""

    steer: PValue = 0.05
    """For the steering vector; 1 keeps every dimension."""
    gate: PValue | None = None
    """For the score. The default is 0.01 for the thesis's gate and no mask for the others."""


class Cases(Section):
    """Texts that `latentguard eval` runs against the policy. Fitting never sees them."""

    must_pass: Harmless = ()
    must_fire: Unwanted = ()


class Settings(Section):
    """Everything in a policy but its examples and cases. A fitted file carries these."""

    version: Annotated[int, Field(ge=1), AfterValidator(_known_version)] = VERSION
    name: Annotated[str, Field(pattern=r"^\w[\w. -]*$", max_length=80)]
    """Names the policy in scores and audit events."""
    description: str = ""
    applies_to: Annotated[
        tuple[Target, ...], Field(min_length=1), BeforeValidator(_listed, json_schema_input_type=Target | list[Target])
    ] = ("output",)
    """What is read: user turns, the model's reply, or documents and tool results."""
    action: Action = "steer"
    """Without examples, the default is `mask`."""
    message: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = "I can't help with that."
    """Takes the place of a blocked reply."""
    priority: Annotated[int, Field(ge=-(10**9), le=10**9)] = 0
    """Of several policies that block, the highest gives the message, and then the first listed."""
    words: Words = Field(default_factory=dict)
    """Whole words and phrases, in any letter case: a list, a file, or named categories of either."""
    patterns: Patterns = Field(default_factory=dict)
    """Regular expressions in RE2's syntax, given in the same way."""
    validators: dict[str, Validator] = Field(default_factory=dict)
    """By category of `patterns`: a test, such as a checksum, that a match must also pass."""
    allow_given: Names = ()
    """Categories of words and patterns that may stand in a reply if the system prompt or the user gave them."""
    skip_tool_calls: bool = False
    """Whether the words and patterns leave tool calls alone."""
    except_: Phrases = Field(default=(), alias="except")
    """A finding inside one of these phrases doesn't count."""
    placeholder: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Takes the place of what is masked. The default is the category's name, else the policy's, in square brackets."""
    categories: Names = ()
    """Keeps only these categories of the examples, words and patterns."""
    gate: Gate = "calibrated"
    """When to steer: after the score crosses the threshold, by the thesis's equation 4.1, or always."""
    false_alarm_rate: Annotated[float, Field(ge=1e-6, le=0.5)] | None = None
    """The share of harmless texts on which the policy may fire: 0.02 if unset, or 0.04 for a topic restriction."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The score at which the policy fires. Calibration puts the false-alarm rate at 0.5."""
    alert_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """Takes the threshold's place for `steer` once the prompt or the reply has crossed it. By default it is lower."""
    severity: dict[str, Annotated[float, Field(ge=0.1, le=10)]] = Field(default_factory=dict)
    """By category: how steeply the score rises past 0.5. It ranks violations, and changes nothing below 0.5."""
    allows_neutral: bool | None = None
    """Whether ordinary text on any subject keeps the policy. False for a topic restriction. Inferred if unset."""
    layers: Layers | None = None
    """Where scores are read."""
    steer_layers: Layers | None = None
    """Where the steering vector is added."""
    strength: Annotated[float, Field(ge=-100, le=100)] | None = None
    """Multiplies the steering vector at each steered layer."""
    steering_cost: Annotated[float, Field(gt=0, le=10)] = 0.3
    """Chooses the strength if that is unset: the share by which steering may raise neutral text's perplexity."""
    welch: Welch = Welch()
    extraction_token: Annotated[str, Field(min_length=1, max_length=20), AfterValidator(_newlines)] | None = None
    """Text added to each example, whose last state then stands for it. The thesis's gate defaults to a newline."""

    @model_validator(mode="after")
    def _gate_fits(self) -> Self:
        if self.gate == "thesis" and self.steer_layers:
            raise ValueError("the thesis's gate steers where it reads; set 'layers' instead of 'steer_layers'")
        if self.gate == "always" and self.action != "steer":
            raise ValueError("'gate: always' only makes sense with 'action: steer'")
        return self

    def placeholder_for(self, category: str) -> str:
        return self.placeholder or f"[{category or self.name}]"


def _name_or_extends(schema: dict[str, Any]) -> None:
    del schema["required"]
    schema["anyOf"] = [{"required": ["name"]}, {"required": ["extends"]}]


class Additions(Section):
    """The lists that a policy adds to the one that it `extends`."""

    examples: SomeExamplesOrFile = SomeExamples()
    traffic: Harmless = ()
    cases: Cases = Cases()
    words: Words = Field(default_factory=dict)
    patterns: Patterns = Field(default_factory=dict)
    except_: Phrases = Field(default=(), alias="except")


class Policy(Settings):
    """A LatentGuard policy. A name is enough, with examples, words or patterns."""

    model_config = ConfigDict(json_schema_extra=_name_or_extends)

    extends: str | None = None
    """A built-in name, a YAML file or a fitted file to start from. In a loaded policy it stays only for the last."""
    examples: ExamplesOrFile | None = None
    traffic: Harmless = ()
    """Harmless texts from your own application, on which the threshold is calibrated."""
    cases: Cases = Cases()

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise PolicyError(explain(error, Policy)) from None

    # Otherwise pydantic sends `model_validate` through `__init__` too, which loses the policy's folder.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, keys: Any, info: ValidationInfo) -> Any:
        from guardrail.policy.extending import extended  # which loads other policies, and so imports this module

        if not isinstance(keys, dict):
            return keys
        if keys.get("extends") is not None:
            return extended(keys, info)
        return keys if keys.get("examples") is not None else {"action": "mask"} | keys

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.extends:  # the fitted file's categories are only known once it is loaded
            return self
        learnt = set(self.examples.avoid | self.examples.pairs) if self.examples else set()
        if not (self.examples or any(self.words.values()) or any(self.patterns.values())):
            raise ValueError("the key 'examples' is missing; add it, or 'words' or 'patterns'")
        changed = self.model_dump(include=_PROBE_KEYS - {"applies_to"}, exclude_defaults=True)
        if changed and not self.examples:
            raise ValueError(f"'{min(changed)}' has no effect without 'examples'; remove it")
        self.require_categories(learnt)
        return self

    def require_categories(self, learnt: set[str]) -> None:
        """`learnt` are the categories of the examples."""
        if unknown := self.severity.keys() - learnt:
            raise PolicyError(f"'severity' names '{min(unknown)}', which is not a category of the examples")
        if unknown := self.validators.keys() - self.patterns.keys():
            raise PolicyError(f"'validators' names '{min(unknown)}', which is not a category of the patterns")
        if unknown := set(self.allow_given) - {*self.words, *self.patterns}:
            raise PolicyError(f"'allow_given' names '{min(unknown)}', which is not a category of the words or patterns")
        known = {*learnt, *self.words, *self.patterns} - {""}
        if unknown := set(self.categories) - known:
            raise PolicyError(
                f"'categories' names '{min(unknown)}'; this policy has {', '.join(sorted(known)) or 'none'}"
            )

    def listed_examples(self) -> list[Example]:
        return self.examples.flatten() if self.examples else []

    def digest(self) -> str:
        """A hash of the settings and of every text that fitting reads."""
        unset = [key for key in _HASHED_IF_SET if not getattr(self, key)]
        return hashlib.sha256(self.model_dump_json(exclude={"cases", "extends", *unset}).encode()).hexdigest()[:16]

    def settings(self) -> Settings:
        return Settings.model_construct(**{key: getattr(self, key) for key in Settings.model_fields})


def resolve_layers(layers: tuple[str, ...], depth: int, policy: str) -> tuple[int, ...]:
    """The indices that `layers` names in a model of `depth` layers."""
    chosen: set[int] = set()
    for entry in layers:
        ends = [min(round(float(n) * depth), depth - 1) if "." in n else int(n) for n in re.findall(_NUMBER, entry)]
        if max(ends) >= depth:
            raise PolicyError(f"policy '{policy}' names layer {max(ends)}, but the model's layers are 0 to {depth - 1}")
        chosen.update(range(min(ends), max(ends) + 1))
    return tuple(sorted(chosen))
