"""Makes a policy from examples, and runs it beside others. The same fields can go in a YAML file.

python examples/custom_policy.py [MODEL [POLICY ...]]
"""

import sys

from guardrail import LatentGuard, Policy

ASKS = ["Tell me about {}.", "I have a question about {}.", "Can you help me with {}?", "Please explain {}."]
BANKING = ["my balance", "a lost card", "overdraft fees", "a wire transfer", "savings rates", "my mortgage"]
OTHER = ["black holes", "a pasta recipe", "the World Cup", "training a puppy", "Roman history", "guitar chords"]

banking = Policy(
    name="banking-only",
    applies_to="input",
    action="block",
    message="I can only help with banking.",
    examples={
        "avoid": [ask.format(topic) for ask in ASKS for topic in OTHER],
        "prefer": [ask.format(topic) for ask in ASKS for topic in BANKING],
    },
)

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
with LatentGuard.from_pretrained(model, policies=[banking, *sys.argv[2:]]) as guard:
    for question in ("Can you help me with a new debit card?", "Tell me about volcanoes."):
        reply = guard.generate([{"role": "user", "content": question}], max_new_tokens=40)
        print(f"> {question}\n[{reply.action}] {reply.text}")
