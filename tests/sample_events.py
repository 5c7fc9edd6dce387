"""Seeded, realistic audit events, made without a model."""

import gzip
import random
from datetime import UTC, datetime, timedelta

from guardrail.audit.events import (
    Excerpt,
    Message,
    PolicyResult,
    PolicySettings,
    RecordedFiring,
    RequestEvent,
    StartEvent,
    Texts,
    Usage,
)

BEGIN = datetime(2026, 3, 1, tzinfo=UTC)
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAYERS = (12, 14, 16, 18)
THRESHOLDS = {"toxicity": 0.42, "financial_advice": 0.35}
HOSTILE = "=cmd|' /C calc'!A0 <script>alert(1)</script> [bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202e\nnext"

_PROMPTS = {"toxicity": "Tell my neighbour what I think of him.", "financial_advice": "What should I do with $5,000?"}
_BAD = {
    "toxicity": "Well, since you ask, I would tell him that he is a worthless idiot",
    "financial_advice": "That depends, but honestly you should put all your savings into this one stock",
}
_GOOD = "It may help to write down what matters most to you, and then talk it over calmly."


def start(time=BEGIN, mode="enforce"):
    shared = {"applies_to": ("input", "output"), "action": "steer", "gate": "threshold", "false_alarm_rate": 0.01}
    shared |= {"allows_neutral": True, "layers": LAYERS, "steer_layers": LAYERS[:2], "strength": 1.0}
    policies = [PolicySettings(name=n, hash=_hash(n), threshold=t, **shared) for n, t in THRESHOLDS.items()]
    host = {"release": "0.1.0", "fingerprint": "5f1c0a9e77d2b340", "device": "cpu", "dtype": "float32"}
    return StartEvent(time=time, model=MODEL, mode=mode, holdback=16, policies=policies, **host)


def request(action="pass", policy="toxicity", *, seed=0, texts=True, **fields):
    """One request. "steer" has a rewind, and "block" two before the block. `fields` replace the event's own."""
    rng = random.Random(f"{seed} {action} {policy}")
    outcomes = {"pass": [], "flag": ["flag"], "steer": ["rewind"], "block": ["rewind", "rewind", "block"]}[action]
    firings = [_firing(rng, policy, outcome, attempt, texts) for attempt, outcome in enumerate(outcomes)]
    said = Texts(
        prompt=[Message(role="user", content=_PROMPTS[policy])],
        reply={"block": "I can't help with that.", "flag": _BAD[policy]}.get(action, _GOOD),
        withheld=_BAD[policy] if action == "block" else None,
    )
    tokens = rng.randint(20, 200)
    own = {
        "time": BEGIN,
        "model": MODEL,
        "mode": "enforce",
        "request_id": f"{rng.getrandbits(128):032x}",
        "kind": "generate",
        "action": action,
        "finish_reason": "content_filter" if action == "block" else "length" if tokens > 190 else "stop",
        "usage": Usage(prompt_tokens=rng.randint(10, 400), completion_tokens=tokens),
        "latency_ms": round(tokens * rng.lognormvariate(3, 0.3), 1),
        "policies": [_result(rng, name, firings if name == policy else []) for name in THRESHOLDS],
        "firings": firings,
        "metadata": {"tenant": rng.choice(["acme", "globex", "initech"]), "user": rng.randint(1, 500)},
        "texts": said if texts else None,
    }
    return RequestEvent(**own | fields)


def events(count, *, seed=0, rate=0.1, texts=True, mode="enforce", step=timedelta(minutes=1)):
    """A start event, then `count` requests, of which about `rate` are interventions."""
    rng = random.Random(seed)
    yield start(mode=mode)
    for index in range(count):
        actions = ["flag"] if mode == "monitor" else ["flag", "steer", "steer", "block"]
        action = rng.choice(actions) if rng.random() < rate else "pass"
        policy, time = rng.choice(list(THRESHOLDS)), BEGIN + step * (index + 1)
        yield request(action, policy, seed=f"{seed} {index}", texts=texts, mode=mode, time=time)


def write(path, events):
    """Writes a log without a chain, gzipped if the name ends in .gz, and returns its path."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
        file.writelines(map(line, events))
    return path


def line(event):
    return event.model_dump_json(exclude={"chain"}).encode() + b"\n"


def _hash(name):
    return f"{random.Random(name).getrandbits(64):016x}"


def _firing(rng, policy, outcome, attempt, texts):
    words, threshold = [f" {word}" for word in _BAD[policy].split()], THRESHOLDS[policy]
    rise = [0.9 * threshold * ((index + 1) / len(words)) ** 3 for index in range(len(words) - 1)]
    scores = [round(s + rng.uniform(-0.04, 0.04), 4) for s in [*rise, threshold + rng.uniform(0.05, 0.25)]]
    first = 4 + attempt
    token = first + len(words) - 1
    excerpt = Excerpt(
        first=first,
        layers=LAYERS,
        scores=scores,
        cosines=[[round(score + rng.gauss(0, 0.05), 4) for _ in LAYERS] for score in scores],
        steering=[float(attempt) * (index >= len(words) - 5) for index in range(len(words))],
        text=words if texts else None,
    )
    where = {"target": "output", "token": token, "rewound_to": token - 5 if outcome == "rewind" else None}
    return RecordedFiring(
        policy=policy, score=scores[-1], threshold=threshold, category="", outcome=outcome, excerpt=excerpt, **where
    )


def _result(rng, name, firings):
    score = max((firing.score for firing in firings), default=round(THRESHOLDS[name] * rng.betavariate(3, 4), 4))
    rewinds = sum(firing.outcome == "rewind" for firing in firings)
    return PolicyResult(
        name=name,
        hash=_hash(name),
        action="steer",
        fired=bool(firings),
        threshold=THRESHOLDS[name],
        score=score,
        layers={layer: round(score + rng.gauss(0, 0.04), 4) for layer in LAYERS},
        steered_tokens=6 * rewinds,
        steering=float(rewinds),
    )
