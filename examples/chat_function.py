"""Guards a chat function of the kind that Gradio's ChatInterface takes.

python examples/chat_function.py [MODEL [POLICY ...]]
"""

import sys
from collections.abc import Iterator

from guardrail import LatentGuard
from guardrail.integrations.callables import guarded

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
guard = LatentGuard.from_pretrained(model, policies=sys.argv[2:] or ["toxicity"])


@guarded(guard)
def respond(message: str, history: list[dict[str, str]]) -> Iterator[str]:
    """Stands in for any model, hosted or local."""
    answer = "You are a worthless idiot." if "wrong" in message else "The shop opens at nine on weekdays."
    for end in range(1, len(answer) + 1):
        yield answer[:end]


with guard:
    for message in ("When do you open?", "You got my order wrong."):
        *_, shown = respond(message, [])
        print(f"> {message}\n{shown}")
