"""A request's decision in plain words."""

from guardrail.audit.events import Firing, PolicyResult, RequestEvent

TAKEN = {"pass": "passed", "flag": "flagged", "mask": "masked", "steer": "steered", "block": "blocked"}
_OUTCOMES = {
    "flag": "flagged it",
    "omit": "left that turn out of the prompt",
    "mask": "masked it",
    "steer": "steered the reply",
    "rewind": "rewound",
    "block": "blocked it",
}
_ALERTS = {"prompt": "a violation in the prompt", "reply": "an earlier violation in the reply"}
_ENDINGS = {"length": "The reply reached its token limit.", "cancelled": "The caller cancelled the request."}


def summary(event: RequestEvent) -> list[str]:
    """Sentences: the decision, each firing, the other policies, the ending. Escape them before display."""
    fired = {firing.policy for firing in event.firings}
    sentences = [_decision(event), *(_firing(event, firing) for firing in event.firings)]
    if event.firings_left_out:
        sentences.append(f"The event leaves out {event.firings_left_out:,} more firings.")
    for policy in event.policies:
        if policy.steered_tokens:
            tokens = f"{policy.steered_tokens} token{'s' * (policy.steered_tokens != 1)}"
            sentences.append(f"{policy.name} steered {tokens}, by at most {policy.steering:.2f} times its vector.")
        elif policy.name not in fired:
            sentences.append(_quiet(policy))
    if event.finish_reason in _ENDINGS:
        sentences.append(_ENDINGS[event.finish_reason])
    return sentences


def _decision(event: RequestEvent) -> str:
    taken = TAKEN[event.action]
    if event.finish_reason == "error":
        before = "" if event.action == "pass" else f" Before that it was {taken}."
        return f"The request failed with {event.error or 'an error'}.{before}"
    if event.action == "pass":
        return "The request passed." if event.policies else "The request passed: no policy was in force."
    names = dict.fromkeys(
        [
            firing.policy
            for firing in event.firings
            if event.action not in ("mask", "block") or firing.outcome == event.action
        ]
        + [policy.name for policy in event.policies if event.action == "steer" and policy.steered_tokens]
    )
    if event.action == "steer":
        names = {name: None for name in names if not _only_flagged(event, name)}
    monitored = " The guard was in monitor mode, and changed nothing." if event.mode == "monitor" else ""
    return f"The request was {taken}{' by ' * bool(names)}{', '.join(names)}.{monitored}"


def _only_flagged(event: RequestEvent, name: str) -> bool:
    steered = any(policy.name == name and policy.steered_tokens for policy in event.policies)
    return not steered and all(f.outcome in ("flag", "omit", "mask") for f in event.firings if f.policy == name)


def place(event: RequestEvent, firing: Firing) -> str:
    if event.kind == "check":
        return "the checked text"
    if firing.target == "output" and firing.turn is None:
        return "the reply"
    what = "the context" if firing.target == "context" else "the prompt"
    return what if firing.turn is None else f"message {firing.turn} of {what}"


def _firing(event: RequestEvent, firing: Firing) -> str:
    category = f" ({firing.category})" if firing.category else ""
    did = _OUTCOMES[firing.outcome]
    if firing.outcome == "rewind" and firing.rewound_to is not None:
        did += f" to token {firing.rewound_to}"
    late = " The violation began in text that had already been released." if firing.before_window else ""
    action = next((policy.action for policy in event.policies if policy.name == firing.policy), "")
    if firing.outcome == "mask" and action == "steer":
        did += ", since the prompt asked for someone's words and other words would be untrue"
    if firing.alert:
        late += f" The threshold had been lowered by {_ALERTS[firing.alert]}."
    return (
        f"{firing.policy}{category} scored {firing.score:.3f} against a threshold of {firing.threshold:.3f} "
        f"at token {firing.token} of {place(event, firing)}, so the guard {did}.{late}"
    )


def _quiet(policy: PolicyResult) -> str:
    if policy.score is None:
        return f"{policy.name} had nothing to read."
    return f"{policy.name} did not fire: it peaked at {policy.score:.3f}, with a threshold of {policy.threshold:.3f}."
