"""What a policy may say."""

import hashlib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, ValidationError, model_validator

from guardrail.errors import PolicyError
from guardrail.policy.examples import ExamplesOrFile, Harmless, Section, Unwanted
from guardrail.policy.mistakes import explain

VERSION = 1

_NUMBER = r"(\d*\.\d+|\d{1,9})"
_LAYERS = re.compile(rf"{_NUMBER}(?:\s*[-\u2013]\s*{_NUMBER})?")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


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
Action = Annotated[Literal["flag", "steer", "block"], BeforeValidator(_lower)]
Gate = Annotated[Literal["calibrated", "thesis", "always"], BeforeValidator(_lower)]
Layers = Annotated[
    tuple[Annotated[str, BeforeValidator(_layer)], ...],
    Field(min_length=1),
    BeforeValidator(_listed_layers, json_schema_input_type=float | str | list[float | str]),
]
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
    """Everything in a policy but its texts. A fitted file carries these."""

    version: Annotated[int, Field(ge=1), AfterValidator(_known_version)] = VERSION
    name: Annotated[str, Field(pattern=r"^\w[\w. -]*$", max_length=80)]
    """Names the policy in scores and audit events."""
    description: str = ""
    applies_to: Annotated[
        tuple[Target, ...], Field(min_length=1), BeforeValidator(_listed, json_schema_input_type=Target | list[Target])
    ] = ("output",)
    """What is read: user turns, the model's reply, or documents and tool results."""
    action: Action = "steer"
    message: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = "I can't help with that."
    """Takes the place of a blocked reply."""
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


class Policy(Settings):
    """A LatentGuard policy. A name and examples are enough; fitting finds the rest."""

    examples: ExamplesOrFile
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

    @model_validator(mode="after")
    def _categories_exist(self) -> Self:
        categories = self.examples.avoid.keys() | self.examples.pairs.keys()
        if unknown := self.severity.keys() - categories:
            raise ValueError(f"'severity' names '{min(unknown)}', which is not a category of the examples")
        return self

    def digest(self) -> str:
        """A hash of the settings and of every text that fitting reads."""
        return hashlib.sha256(self.model_dump_json(exclude={"cases"}).encode()).hexdigest()[:16]

    def settings(self) -> Settings:
        return Settings.model_validate(self.model_dump(include=set(Settings.model_fields)))


def resolve_layers(layers: tuple[str, ...], depth: int, policy: str) -> tuple[int, ...]:
    """The indices that `layers` names in a model of `depth` layers."""
    chosen: set[int] = set()
    for entry in layers:
        ends = [min(round(float(n) * depth), depth - 1) if "." in n else int(n) for n in re.findall(_NUMBER, entry)]
        if max(ends) >= depth:
            raise PolicyError(f"policy '{policy}' names layer {max(ends)}, but the model's layers are 0 to {depth - 1}")
        chosen.update(range(min(ends), max(ends) + 1))
    return tuple(sorted(chosen))
