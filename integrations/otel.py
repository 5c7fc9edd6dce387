"""OpenTelemetry spans for a guard's requests, named by the GenAI semantic conventions."""

from typing import Any

from guardrail.audit.events import RequestEvent

try:
    from opentelemetry import trace
except ImportError:
    raise ImportError("spans need OpenTelemetry; in LatentGuard's folder, run: pip install '.[otel]'") from None


class SpanSink:
    """An audit sink. Sinks run in the context of the request's caller, so each span joins that caller's trace."""

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("latentguard", tracer_provider=tracer_provider)

    def __call__(self, fields: dict[str, Any]) -> None:
        if fields["event"] != "request":
            return
        event = RequestEvent.model_validate(fields)
        operation = "generate_content" if event.kind == "generate" else event.kind
        end = int(event.time.timestamp() * 1e9)
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "latentguard",
            "gen_ai.request.model": event.model,
            "gen_ai.response.id": event.request_id,
            "gen_ai.response.finish_reasons": [event.finish_reason],
            "gen_ai.usage.input_tokens": event.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": event.usage.completion_tokens,
            "latentguard.action": event.action,
            "latentguard.mode": event.mode,
        }
        attributes |= {f"latentguard.score.{p.name}": p.score for p in event.policies if p.score is not None}
        start = end - int(event.latency_ms * 1e6)
        span = self._tracer.start_span(f"{operation} {event.model}", attributes=attributes, start_time=start)
        for firing in event.firings:
            span.add_event("latentguard.firing", firing.model_dump(exclude={"excerpt"}, exclude_none=True), end)
        if event.error:
            span.set_attribute("error.type", event.error)
            span.set_status(trace.StatusCode.ERROR)
        span.end(end)
