"""Asks whether a prompt calls for a report of someone's words, where no reply of our own model shows that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from guardrail.errors import InputError
from guardrail.session.session import GuardCore

_LONGEST = 1024  # tokens; of a longer prompt the start and the end are read, where its instructions stand


def asks_for_report(guard: GuardCore, tokens: Sequence[int]) -> bool:
    """Has the model read the prompt, in a pass of its own."""
    rules = [policy.rule for policy in guard.policies if policy.rule]
    if all(rule.reporting is None for rule in rules):
        return False
    half = min(_LONGEST, guard.engine.context) // 2
    read = [*tokens[:half], *tokens[half:][-half:]]
    readings = guard.engine.run(partial(guard.engine.feeder(len(read)), read, 0)).result()
    return any(rule.asks_for_report(reading.cosines[-1]) for rule, reading in zip(rules, readings, strict=True))


def screened_for_report(guard: GuardCore, conversation: Sequence[dict[str, Any]]) -> bool:
    """The same for another model's prompt, which our model's chat template may not take whole."""
    renderer = guard.engine.renderer
    for messages in (conversation, [message for message in conversation if message["role"] == "user"][-1:]):
        try:
            if messages and renderer.template:
                return asks_for_report(guard, renderer.chat(messages))
        except InputError:
            continue
    passage = renderer.framed("\n".join(message["content"] for message in conversation) + "\n", "plain")
    return bool(conversation) and asks_for_report(guard, [*passage.frame, *passage.tokens])
