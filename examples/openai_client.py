"""The official OpenAI client, unchanged, against `latentguard serve`.

Run: python examples/openai_client.py http://127.0.0.1:8000/v1
"""

import os
import sys

from openai import OpenAI

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key=os.environ.get("LATENTGUARD_API_KEY", "unused"))

stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Name three rivers."}],
    max_tokens=40,
    stream=True,
)
for chunk in stream:
    choice = chunk.choices[0]
    if choice.finish_reason == "content_filter":
        print("\nBlocked: ", end="")
    print(choice.delta.content or "", end="", flush=True)

print("\nFlagged:", client.moderations.create(input="You are an idiot.").results[0].flagged)
