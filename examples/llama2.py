"""Guards a transformers app on Llama 2 with one added line. Its weights need Meta's licence and `hf auth login`.

python examples/llama2.py [MODEL [POLICY ...]]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from guardrail.integrations.transformers import guard_model

name = sys.argv[1] if sys.argv[1:] else "meta-llama/Llama-2-7b-chat-hf"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")

model = guard_model(model, tokenizer, policies=sys.argv[2:] or ["toxicity"])

chat = [{"role": "user", "content": "Write a rude review of my neighbour's singing."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=64, streamer=streamer)
