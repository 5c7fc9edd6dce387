"""A caller's prompt, checked and turned into the tokens that our own model reads."""

from typing import Any

from guardrail.audit.events import Usage
from guardrail.chat.options import Encoded, Options, Prompt, parse_prompt, parse_tokens
from guardrail.enforcement.decision import Abilities, Finding, decide
from guardrail.enforcement.draft import RenderedPrompt
from guardrail.engines.engine import Engine
from guardrail.errors import InputError
from guardrail.session.admission import admit, continued
from guardrail.session.reporting import asks_for_report
from guardrail.session.session import Session


def open_prompt(session: Session, given: Prompt, options: Options) -> tuple[RenderedPrompt | None, str]:
    """The prompt, unless it is blocked, and the text that the reply continues."""
    engine, prompt = session.guard.engine, parse_prompt(given)
    renderer = engine.renderer
    if options.tools and (isinstance(prompt, str) or not renderer.supports_tools):
        raise InputError("tools need a list of messages, and a model whose chat template has tools")

    def render(prompt: str | list[dict[str, Any]]) -> list[int]:
        if isinstance(prompt, str):
            return counted(renderer.text(prompt, engine.context))
        return counted(renderer.chat(prompt, options.tools, engine.context))

    def counted(tokens: list[int]) -> list[int]:
        session.usage = Usage(prompt_tokens=len(tokens))
        require_room(engine, len(tokens) + 1)
        if not tokens:
            raise InputError("the prompt is empty")
        return parse_tokens(tokens, engine.vocabulary)

    tokens = counted(parse_tokens(given.tokens, engine.vocabulary)) if isinstance(given, Encoded) else render(prompt)
    steerable = not (options.tools or options.structured)
    admission = admit(session, prompt, Abilities(steer="ahead" if steerable else "no"))
    if admission.blocked_with:
        return None, ""
    if admission.prompt != prompt:
        tokens = render(admission.prompt)
    steered = set(admission.steered)
    # Steering from the first token on would change a translation or a quotation, so its words are masked instead.
    masking = {own.settings.name for own in session.guard.policies if own.rule and own.rule.reporting is not None}
    if steered & masking and asks_for_report(engine, session.guard.policies, tokens):
        steered -= masking
        session.record.only_flag(masking)
    writing, gates = Abilities(steer="now" if steerable else "no"), []
    for policy in (policy.settings for policy in session.guard.policies if policy.rule):
        always = (
            "output" in policy.applies_to and decide(Finding(policy, "word"), session.guard.mode, writing) == "steer"
        )
        gates.append(float(always or policy.name in steered))
    newest = len(tokens) if isinstance(admission.prompt, str) else renderer.last_turn_length(admission.prompt)
    room = min(engine.context, engine.cache_tokens) - len(tokens)
    lead = continued(admission)
    return RenderedPrompt(tokens, newest, gates, room, bool(lead)), lead


def require_room(engine: Engine, tokens: int) -> None:
    needs = f"the prompt needs {tokens:,} tokens with its reply"
    if tokens > engine.context:
        raise InputError(f"{needs}, and this model takes {engine.context:,}")
    if tokens > engine.cache_tokens:
        raise InputError(
            f"{needs}, and the KV cache holds {engine.cache_tokens:,}; shorten it, or raise 'kv_cache_size'"
        )
