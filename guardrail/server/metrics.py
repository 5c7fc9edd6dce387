"""Prometheus metrics. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from guardrail.chat.replies import Check, Reply

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.requests = Counter("latentguard_requests", "HTTP requests", ["route", "status"], registry=own)
        self.seconds = Histogram("latentguard_request_seconds", "Durations", ["route"], buckets=_SECONDS, registry=own)
        self.in_flight = Gauge("latentguard_requests_in_flight", "Requests running or waiting", registry=own)
        self._actions = Counter("latentguard_actions", "Replies and checks", ["action"], registry=own)
        self._firings = Counter("latentguard_firings", "Firings", ["policy", "outcome"], registry=own)
        self._tokens = Counter("latentguard_tokens", "Tokens of finished replies", ["kind"], registry=own)

    def count(self, result: Reply | Check) -> None:
        for firing in result.firings:
            self._firings.labels(firing.policy, firing.outcome).inc()
        if isinstance(result, Check):
            masked = any(firing.outcome == "mask" for firing in result.firings)
            self._actions.labels("mask" if masked else "flag" if result.flagged else "pass").inc()
            return
        self._actions.labels(result.action).inc()
        self._tokens.labels("prompt").inc(result.usage.prompt_tokens)
        self._tokens.labels("completion").inc(result.usage.completion_tokens)
