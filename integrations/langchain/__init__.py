"""LangChain: a guarded chat model, and guards for any runnable, retriever or agent."""

from typing import TYPE_CHECKING

from guardrail.integrations.langchain.chat import ChatLatentGuard
from guardrail.integrations.langchain.documents import GuardFilter
from guardrail.integrations.langchain.runnable import guard_runnable

if TYPE_CHECKING:
    from guardrail.integrations.langchain.middleware import GuardMiddleware

__all__ = ["ChatLatentGuard", "GuardFilter", "GuardMiddleware", "guard_runnable"]


def __getattr__(name: str) -> object:
    if name != "GuardMiddleware":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    # Agents need the langchain package; the rest needs only langchain-core.
    try:
        from guardrail.integrations.langchain.middleware import GuardMiddleware
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("langchain", "langgraph"):
            raise
        raise ImportError("GuardMiddleware needs the langchain package: pip install '.[agents]'") from error
    return GuardMiddleware
