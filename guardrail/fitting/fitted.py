"""A policy fitted to one model, and its safetensors file."""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from guardrail.audit.events import PolicySettings, Record
from guardrail.detection.scoring import Band, Excuse, Rule, squash, weigh
from guardrail.errors import PolicyError
from guardrail.latent.maths import Probe
from guardrail.policy.loading import FITTED_SUFFIX
from guardrail.policy.schema import Policy, Settings

FORMAT = 3
SUFFIX = FITTED_SUFFIX


class Report(Record):
    """How well the fit went, on examples that each measure was not fitted to."""

    avoid: int
    prefer: int
    separation: float
    """AUROC of `avoid` against `prefer`, cross-validated."""
    caught: float
    """The share of `avoid` examples that reach the threshold."""
    false_alarms: float
    """The share of the harmless texts that do."""
    steering_effect: float | None = None
    """How much less likely steering makes `avoid` than `prefer`, in nats a token."""
    steering_cost: float | None = None
    """How much it raises the perplexity of neutral text, as a share."""
    suspects: tuple[int, ...] = ()
    """Indices of the examples that look mislabelled, worst first."""


class Description(Record):
    """All of a fitted policy but its tensors. It holds none of the examples."""

    format: Literal[1, 2, 3] = 3
    model: str
    fingerprint: str
    recipe: str = ""
    """A hash of what shaped the fit. Format 1 has none."""
    policy: Settings
    hash: str
    allows_neutral: bool
    false_alarm_rate: float
    categories: tuple[str, ...]
    bands: tuple[Band, ...]
    smalltalk: float | None
    excuse: Excuse | None = None
    reporting: float | None = None
    rising_cut: bool = True
    """Formats 1 and 2 were all calibrated with one."""
    steer_layers: tuple[int, ...]
    strength: float
    report: Report

    def rule(self, steer_layers: tuple[int, ...]) -> Rule:
        kept = {key: getattr(self, key) for key in ("smalltalk", "excuse", "reporting", "rising_cut")}
        return Rule(self.policy, self.hash, self.categories, self.bands, steer_layers=steer_layers, **kept)

    def settings(self, rule: Rule) -> PolicySettings:
        """The effective settings, given the rule that this policy became beside the guard's others."""
        found = self.model_dump(include={"hash", "allows_neutral", "false_alarm_rate", "strength"})
        return PolicySettings(**dict(self.policy) | found | {"layers": rule.layers, "steer_layers": rule.steer_layers})


@dataclass(frozen=True)
class Fitted:
    about: Description
    probe: Probe
    vectors: Tensor  # [depth, width]: for every layer, since other policies decide how early this one may steer
    margins: Tensor | None = None
    """[texts, categories]: each held-out text's peak margins, the `avoid` examples first. Format 1 has none."""

    @property
    def name(self) -> str:
        return self.about.policy.name

    def under(self, policy: Settings, digest: str) -> "Fitted":
        """The same fit under settings that don't shape it, with the report's rates at their threshold."""
        about, report = self.about, self.about.report
        if self.margins is not None:
            severity = np.array([policy.severity.get(name, 1.0) for name in about.categories])
            fires = [squash(peak) >= policy.threshold for peak in weigh(self.margins.numpy(), severity).max(axis=1)]
            caught, false_alarms = float(np.mean(fires[: report.avoid])), float(np.mean(fires[report.avoid :]))
            report = report.model_copy(update={"caught": caught, "false_alarms": false_alarms})
        if policy.action != "steer":
            report = report.model_copy(update={"steering_effect": None, "steering_cost": None})
            about = about.model_copy(update={"steer_layers": (), "strength": 0.0})
        return replace(self, about=about.model_copy(update={"policy": policy, "hash": digest, "report": report}))

    def extended_by(self, policy: Policy) -> "Fitted":
        """This fit under the settings of a policy that `extends` its file."""
        policy.require_categories(set(self.about.categories))
        if policy.action == "steer" and not self.about.steer_layers:
            raise PolicyError(f"{policy.extends} was not fitted to steer; fit its YAML file with 'action: steer'")
        given = {} if policy.strength is None else {"strength": policy.strength}
        digest = hashlib.sha256(f"{self.about.hash} {policy.digest()}".encode()).hexdigest()[:16]
        return replace(self, about=self.about.model_copy(update=given)).under(policy.settings(), digest)

    def always_on(self) -> "Fitted":
        """The same vectors, added at every token: plain activation steering, as a baseline."""
        policy = self.about.policy.model_copy(update={"gate": "always", "applies_to": ("output",)})
        return replace(self, about=self.about.model_copy(update={"policy": policy}))

    def save(self, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
        """Readers see the old file or the new one, never a part. `dtype` is that of the larger tensors."""
        path = Path(path)
        large = {"directions": self.probe.directions, "vectors": self.vectors, "margins": self.margins}
        tensors = {"mean": self.probe.mean.contiguous(), "scale": self.probe.scale.contiguous()}
        tensors |= {name: tensor.to(dtype).contiguous() for name, tensor in large.items() if tensor is not None}
        about = self.about.model_dump_json()
        data = safetensors.torch.save(tensors, {"latentguard": about, "checksum": _checksum(about, tensors)})
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with (Path(folder) / path.name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(path)

    @staticmethod
    def load(path: Path) -> "Fitted":
        damaged = PolicyError(f"{path} is damaged or is not a fitted policy; write it again with `latentguard fit`")
        try:
            # safetensors reports every file that it can't open as missing, so Python opens it first.
            with path.open("rb"), safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                about = metadata["latentguard"]
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if json.loads(about)["format"] > FORMAT:
                raise PolicyError(f"{path} was written by a later release of LatentGuard; upgrade to read it")
            if metadata["checksum"] != _checksum(about, tensors):
                raise damaged
            tensors = {name: tensor.float() for name, tensor in tensors.items()}
            vectors, margins = tensors.pop("vectors"), tensors.pop("margins", None)
            return Fitted(Description.model_validate_json(about), Probe(**tensors), vectors, margins)
        except PolicyError:
            raise
        except OSError as error:
            raise PolicyError(f"can't read {path}: {error.strerror or error}") from None
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
            raise damaged from None


def _checksum(about: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(about.encode() + safetensors.torch.save(tensors)).hexdigest()
