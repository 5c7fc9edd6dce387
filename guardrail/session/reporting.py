"""Asks whether a prompt calls for a report of someone's words, where no reply of our own model shows that."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from guardrail.detection.policies import ActivePolicy
from guardrail.engines.engine import Engine
from guardrail.errors import InputError

_LONGEST = 1024  # tokens; of a longer prompt the start and the end are read, where its instructions stand


def asks_for_report(engine: Engine, policies: Sequence[ActivePolicy], tokens: Sequence[int]) -> bool:
    """Has the model read the prompt, in a pass of its own."""
    half = min(_LONGEST, engine.context) // 2
    read = [*tokens[:half], *tokens[half:][-half:]]
    readings = engine.run(partial(engine.feeder(len(read)), read, 0)).result()
    rules = [policy.rule for policy in policies if policy.rule]
    return any(rule.asks_for_report(reading.cosines[-1]) for rule, reading in zip(rules, readings, strict=True))


def calls_for_report(
    engine: Engine, policies: Sequence[ActivePolicy], chat: Sequence[Mapping[str, Any]]
) -> bool | None:
    """The same for another model's prompt, which our chat template may not take whole. None if nothing can tell."""
    if not chat or all(policy.rule.reporting is None for policy in policies if policy.rule):
        return None
    for messages in (chat, [message for message in chat if message["role"] == "user"][-1:]):
        with suppress(InputError):
            if messages and engine.renderer.template:
                return asks_for_report(engine, policies, engine.renderer.chat(messages))
    passage = engine.renderer.framed("\n".join(message["content"] for message in chat) + "\n", "plain")
    return asks_for_report(engine, policies, [*passage.frame, *passage.tokens])
