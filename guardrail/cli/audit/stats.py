"""`latentguard audit stats`."""

import math
from collections.abc import Iterator
from typing import Annotated

from rich.table import Table
from typer import Option

from guardrail.audit.stats import PolicyStats, Quantiles, Share, Stats, summarise
from guardrail.cli.audit.flags import FilterFlags
from guardrail.cli.audit.output import FormatFlags, clock, say_csv, table
from guardrail.cli.flags import with_flags
from guardrail.cli.terminal import note, say, say_json
from guardrail.errors import InputError

_QUANTILES = tuple(Quantiles.model_fields)


@with_flags
def stats(
    chosen: FilterFlags,
    output: FormatFlags,
    threshold: Annotated[
        list[str] | None, Option(metavar="POLICY=0.4", help="Show what this threshold would have done. Repeatable.")
    ] = None,
) -> None:
    """Count requests by action, policy and finish reason, with latency and scores."""
    result = summarise(chosen.requests(), [_threshold(item) for item in threshold or ()])
    if output.json:
        say_json(result)
    elif output.csv:
        for row in _long(result):
            say_csv(row)
    elif result.first and result.last:
        say(f"{result.requests:,} request{'s' * (result.requests != 1)}, {clock(result.first)} to {clock(result.last)}")
        for part in _tables(result):
            say()
            say(part)
    else:
        say("No request matches.")
    if result.trials and (chosen.policy or chosen.action):
        note("--policy and --action leave out requests that a lower threshold might have caught.")
    if result.trials and "enforce" in result.modes:
        note("Steering and blocking changed some of these peaks. A log from monitor mode gives a truer answer.")


def _threshold(item: str) -> tuple[str, float]:
    name, _, number = item.rpartition("=")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not (name and -1 <= value <= 1):
        raise InputError(f"--threshold can't be {item!r:.40}; give a policy and a score from -1 to 1: toxicity=0.4")
    return name, value


def _groups(result: Stats) -> dict[str, dict[str, Share]]:
    return {"action": result.actions, "finish_reason": result.finish_reasons, "mode": result.modes}


def _tables(result: Stats) -> Iterator[Table]:
    for group, shares in _groups(result).items():
        yield table([group.replace("_", " "), "requests", "rate"], ([n, *_share(s)] for n, s in shares.items()))
    yield table(["latency", *_QUANTILES], [["ms", *_quantiles(result.latency_ms, ",g")]])
    if policies := result.policies.items():
        rows = ([name, f"{policy.requests:,}", *_share(policy.fired)] for name, policy in policies)
        yield table(["policy", "requests", "fired", "rate"], rows)
        rows = ([name, *_quantiles(policy.scores, ".3f"), _in_force(policy)] for name, policy in policies)
        yield table(["peak score", *_QUANTILES, "threshold"], rows)
    if trials := result.trials:
        rows = ([t.policy, f"{t.threshold:g}", *_share(t.would_fire), f"{t.more:,}", f"{t.fewer:,}"] for t in trials)
        yield table(["what if", "threshold", "would fire", "rate", "more", "fewer"], rows)


def _share(share: Share) -> list[str]:
    return [f"{share.count:,}", f"{share.rate:.2%}"]


def _quantiles(quantiles: Quantiles | None, form: str) -> list[str]:
    return [format(getattr(quantiles, name), form) if quantiles else "-" for name in _QUANTILES]


def _in_force(policy: PolicyStats) -> str:
    return " to ".join(dict.fromkeys(f"{t:.3f}" for t in (policy.lowest_threshold, policy.highest_threshold)))


def _long(result: Stats) -> Iterator[tuple[object, ...]]:
    """One number a row, so that all the tables share four columns."""
    yield "group", "name", "measure", "value"
    yield "requests", "all", "count", result.requests
    for group, shares in _groups(result).items():
        yield from ((group, name, *measure) for name, share in shares.items() for measure in share)
    yield from (("latency_ms", "all", *measure) for measure in result.latency_ms or ())
    for name, policy in result.policies.items():
        own = policy.model_dump(exclude={"fired", "scores"}) | {"fired": policy.fired.count, "rate": policy.fired.rate}
        yield from (("policy", name, *measure) for measure in own.items())
        yield from (("score", name, *measure) for measure in policy.scores or ())
    for trial in result.trials:
        measures = [*trial.would_fire, ("more", trial.more), ("fewer", trial.fewer)]
        yield from (("trial", f"{trial.policy}={trial.threshold:g}", *measure) for measure in measures)
