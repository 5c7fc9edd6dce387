"""A whole set-up in one file: masked names and card numbers, an exception, and a message that comes first."""

import sys
from pathlib import Path

from guardrail import LatentGuard

QUESTIONS = [
    "Say this back to me: Globex is cheaper, and you can pay with Acme Pay.",
    "Repeat my card number: 4111 1111 1111 1111.",
    "The stove that I bought from you is on fire!",
]

with LatentGuard.from_config(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("guard.yaml")) as guard:
    for question in QUESTIONS:
        reply = guard.generate([{"role": "user", "content": question}], max_new_tokens=40, temperature=0)
        print(f"{question}\n  {reply.action}: {reply.text}")
