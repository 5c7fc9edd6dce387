"""The guard's part of a worker process: fixed buffers, which a compiled or captured forward pass can use."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from guardrail.enforcement.readings import Floats
from guardrail.engines.vllm.wire import Plan, Span
from guardrail.latent.bank import ProbeBank
from guardrail.latent.tap import Control, Tap


class _FixedTap(Tap):
    def _keep(self, store: dict[Any, Tensor], key: object, value: Tensor) -> None:
        store[key][:, : value.shape[1]].copy_(value)


class Hooks:
    """Holds nothing about a request from one step to the next."""

    def __init__(self, layers: nn.ModuleList, controls: Sequence[Control], tokens: int, like: Tensor) -> None:
        self._controls = controls = [control.to(like.device) for control in controls]
        self._bank = ProbeBank([(control.layers, control.probe) for control in controls])
        self._gates = {n: like.new_zeros(1, tokens).float() for n, control in enumerate(controls) if control.vectors}
        self._tap = tap = _FixedTap(controls, self._gates)
        for layer in tap.layers:
            tap.states[layer] = like.new_zeros(1, tokens, controls[0].probe.mean.shape[-1])
            names = list(inspect.signature(layers[layer].forward).parameters)
            layers[layer].register_forward_pre_hook(partial(_enter, tap, layer, names), with_kwargs=True)
        tap.amounts = {(n, layer): gate.clone() for n, gate in self._gates.items() for layer in controls[n].vectors}
        self.plans: Mapping[str, Plan] = {}
        self._spans: list[Span] = []
        self._bias: list[tuple[int, int, float]] = []

    def before(self, spans: list[Span]) -> None:
        """Sets each token's gate. What no hook then overwrites is NaN, and so an error."""
        self._spans, self._bias, total = spans, [], sum(span.length for span in spans)
        for buffer in (*self._tap.states.values(), *self._tap.amounts.values()):
            buffer[:, :total] = torch.nan
        gates, start = torch.zeros(total, len(self._controls)), 0
        for row, span in enumerate(spans):
            if plan := self.plans.get(span.request):
                self._bias += [(row, token, amount) for token, amount in plan.bias]
                for position, values in plan.gates:
                    gates[start : start + span.length][max(position - span.position, 0) :] = torch.tensor(values)
            start += span.length
        for n, buffer in self._gates.items():
            buffer[0, :total] = gates[:, n]

    def bias(self, logits: Tensor | None) -> Tensor | None:
        """A step's first logits have a row for each span. Only one rank may get them."""
        bias, self._bias = self._bias, []
        if bias and logits is not None:
            rows, tokens, amounts = map(list, zip(*bias, strict=True))
            logits[rows, tokens] += logits.new_tensor(amounts)
        return logits

    def collect(self) -> tuple[list[Span], Floats]:
        """The last step's spans, and what was measured [tokens, columns]."""
        spans, self._spans, self.plans = self._spans, [], {}
        total, tap = sum(span.length for span in spans), Tap(self._controls, self._gates)
        if not total or not self._controls:
            return spans, torch.zeros(total, 0).numpy()
        tap.states = {layer: states[:, :total] for layer, states in self._tap.states.items()}
        tap.amounts = {key: amounts[:, :total] for key, amounts in self._tap.amounts.items()}
        return spans, tap.measure(1, self._bank)[0].cpu().numpy()


def _enter(
    tap: Tap, layer: int, names: list[str], _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """vLLM's own layers take the stream as two terms. transformers' take it whole."""
    given = {**{names[n]: value for n, value in enumerate(args)}, **keywords}
    hidden, residual = given["hidden_states"], given.get("residual")
    stream = (hidden if residual is None else hidden + residual).reshape(1, -1, hidden.shape[-1])
    steered = tap(layer, stream)
    if steered is stream:
        return args, keywords
    # Added as a difference, so that a shut gate changes no bit of either term.
    hidden = steered.view_as(hidden) if residual is None else hidden + (steered - stream).view_as(hidden)
    if "hidden_states" in keywords:
        return args, {**keywords, "hidden_states": hidden}
    place = names.index("hidden_states")
    return (*args[:place], hidden, *args[place + 1 :]), keywords
