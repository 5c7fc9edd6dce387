"""Keeps what a policy masks out of the texts that an audit event records."""

from collections.abc import Sequence

from guardrail.detection.matches import Matches
from guardrail.detection.policies import ActivePolicy
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.masks import Masks
from guardrail.enforcement.record import RequestRecord


def scrub(record: RequestRecord, masking: Sequence[ActivePolicy]) -> None:
    """A value that is masked in the reply often stands in the prompt too, which its policy may not read."""
    texts = record.texts

    def clean(text: str) -> str:
        found = [
            Finding(policy.settings, "match", match[:2], category=match.category)
            for policy in masking
            if policy.finders and policy.matches
            for match in Matches(policy.finders).advance(text, "cut")
        ]
        text = Masks((finding, "mask") for finding in found).apply(text)
        for value, placeholder in record.masked.items():
            text = text.replace(value, placeholder)
        return text

    texts.prompt = [{**message, "content": clean(message["content"])} for message in texts.prompt]
    texts.withheld = texts.withheld and clean(texts.withheld)
    # An excerpt is cut from the text as it stood, before a probe or a user's check had decided about it.
    unknown = bool(record.masked) or not all(policy.matches for policy in masking)
    for index, (excerpt, source) in texts.excerpts.items():
        if unknown or clean(source) != source:
            texts.excerpts[index] = excerpt.model_copy(update={"text": None}), ""
