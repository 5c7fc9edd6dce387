"""Tool arguments and structured replies, which are checked whole and as decoded values."""

from collections.abc import Sequence
from typing import Any

from guardrail.chat.options import parse_text
from guardrail.chat.structured import strings
from guardrail.detection.policies import applying
from guardrail.detection.scanner import Question
from guardrail.enforcement.decision import Abilities
from guardrail.session.session import Session


def review_values(session: Session, values: Sequence[Any]) -> None:
    """Probes read all the values as one text, and exact rules read each by itself."""
    record, policies = session.record, applying(session.guard.policies, "output")
    texts = list(dict.fromkeys(strings(values)))
    whole = parse_text("\n".join(texts))
    questions = [Question(whole, "assistant", [policy for policy in policies if policy.rule])]
    questions += [Question(text, "assistant", [policy for policy in policies if not policy.rule]) for text in texts]
    questions = [question for question in questions if question.judging and question.text]
    for question, (scan, _, _) in zip(questions, session.guard.scanner.scan(questions), strict=True):
        record.act(scan.add_to(record.tallies), Abilities(), question.text, target="output")
    if record.blocker:
        record.texts.withheld = "\n".join(filter(None, [record.texts.withheld, whole]))
