"""LangChain: a guarded chat model, and guards for any runnable, retriever or agent."""

from typing import TYPE_CHECKING

from .chat import ChatLatentGuard
from .documents import GuardFilter
from .runnable import guard_runnable

if TYPE_CHECKING:
    from .middleware import GuardMiddleware

__all__ = ["ChatLatentGuard", "GuardFilter", "GuardMiddleware", "guard_runnable"]


def __getattr__(name: str) -> object:
    if name != "GuardMiddleware":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    # Agents need the langchain package; the rest needs only langchain-core.
    try:
        from .middleware import GuardMiddleware
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("langchain", "langgraph"):
            raise
        advice = "in LatentGuard's folder, run: pip install '.[agents]'"
        raise ImportError(f"GuardMiddleware needs the langchain package; {advice}") from error
    return GuardMiddleware
