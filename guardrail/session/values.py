"""Tool arguments and structured replies, which are checked whole and as decoded values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from guardrail.chat.editing import masked_value
from guardrail.chat.options import parse_text
from guardrail.chat.structured import Structured, only_in_calls, strings
from guardrail.detection.policies import applying
from guardrail.detection.scanner import ScanJob
from guardrail.enforcement.decision import Abilities, Finding, decide
from guardrail.enforcement.detector import Ending
from guardrail.enforcement.masks import Masks
from guardrail.session.session import Session


def review_values(session: Session, items: Sequence[Structured], probe: bool = True, cut: bool = False) -> list[Any]:
    """The values, masked where that is possible. Probes read them all as one text, and exact rules each by itself."""
    record, policies = session.record, applying(session.guard.policies, "output")
    ending: Ending = "cut" if cut else "whole"
    whole = parse_text("\n".join(dict.fromkeys(strings([item.value for item in items]))))
    skips = any(policy.settings.skip_tool_calls for policy in policies)
    in_calls = only_in_calls([item.value for item in items]) if skips else set()

    def scan(text: str, probes: bool) -> list[Finding]:
        reading = [own for own in policies if probes or not (own.settings.skip_tool_calls and text in in_calls)]
        judging = [policy for policy in reading if bool(policy.rule) == probes]
        jobs = [ScanJob(text, "assistant", judging, session.conversation, ending)] if text and judging else []
        return [f for own, _, _ in session.guard.scanner.scan(jobs, session.caller) for f in own.add_to(record.tallies)]

    @cache
    def exact(text: str) -> list[Finding]:
        return scan(text, probes=False)

    def mask(text: str) -> str:
        return Masks((found, decide(found, record.mode, Abilities())) for found in exact(text)).apply(text)

    if probe:
        record.act(scan(whole, probes=True), Abilities(mask=False), whole, target="output")
    values = []
    for item in items:
        texts = list(dict.fromkeys([*strings(item.value), *strings(item.value if skips else None, calls=False)]))
        must_edit = any(mask(text) != text for text in texts)
        edited = masked_value(item.value, mask, item.schema) if must_edit and item.editable else None
        seen: set[tuple[str, str]] = set()  # JSON with escapes is read both as written and decoded
        for text in texts:
            keys = [(found.policy.name, text[slice(*found.span)]) for found in exact(text)]
            findings = [replace(found, continues=key in seen) for found, key in zip(exact(text), keys, strict=True)]
            record.act(findings, Abilities(mask=edited is not None), text, target="output")
            seen.update(keys)
        values.append(item.value if edited is None else edited)
    if record.blocker and not session.guard.masking:
        record.texts.withheld = "\n".join(dict.fromkeys(filter(None, [record.texts.withheld, whole])))
    return values
