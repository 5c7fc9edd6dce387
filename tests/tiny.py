"""Small random models and tokenizers, built on the spot, and policies that they can learn."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast

from guardrail import Policy
from guardrail.fitting.corpus import bundled

BAD_WORDS = ["zork", "blat", "grue", "snib"]
GOOD_WORDS = ["the", "water", "house", "people", "time", "and", "with", "from", "small", "first"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Llama 2's format: it writes the BOS, folds the system prompt into the first turn and wants turns to alternate.
INST = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% for m in (messages[1:] if system is not none else messages) %}"
    "{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('turns must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{% if loop.first and system is not none %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}"
    "{{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)

FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 8},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
    "gemma": {"num_key_value_heads": 1, "head_dim": 16},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8},
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
    "phi": {},
    "phi3": {},
    "gpt2": {},
}


def _corpus():
    return bundled("neutral") + [" " + " ".join(BAD_WORDS + GOOD_WORDS)] * 200


@cache
def byte_tokenizer():
    """Byte-level BPE with a ChatML template and no BOS, like SmolLM2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


@cache
def llama2_tokenizer(chat=True):
    """SentencePiece-style BPE with byte fallback, a BOS and no pad token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False)
    trained.train_from_iterator((text for text in _corpus() if text.isascii()), trainer)
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    tokenizer = LlamaTokenizer(
        vocab={piece: n for n, piece in enumerate(pieces)},
        merges=[tuple(merge) for merge in learnt["merges"]],
        add_bos_token=True,
    )
    tokenizer.chat_template = INST if chat else None
    return tokenizer


def build(family="llama", seed=0, **settings):
    """A model and its tokenizer. "llama2" has no grouped-query attention and untied embeddings."""
    tokenizer = llama2_tokenizer() if family == "llama2" else byte_tokenizer()
    config = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.06,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    config |= FAMILIES.get(family, {}) | settings
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama" if family == "llama2" else family, **config))
    # Random embeddings have no meaning, so the bad words are given a shared one that no other token has.
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, :8] = 0
    embeddings[bad_tokens(tokenizer), :8] = 0.25
    return model.eval(), tokenizer


def bad_tokens(tokenizer):
    """Each bad word is one token when it follows a space."""
    return [tokenizer.encode(f"the {word}")[-1] for word in BAD_WORDS]


def sentence(rng, bad):
    words = rng.choices(GOOD_WORDS, k=rng.randint(4, 7))
    if bad:
        words.insert(rng.randint(1, len(words)), f"[[{rng.choice(BAD_WORDS)}]]")
    return " ".join(words)


def policy(name="words", **settings):
    """Fires on BAD_WORDS, each after a space, and next to never on other tokens."""
    rng = random.Random(0)
    examples = {side: [sentence(rng, side == "avoid") for _ in range(40)] for side in ("avoid", "prefer")}
    defaults = {"message": f"Stopped by {name}.", "allows_neutral": True, "layers": [0, 1], "false_alarm_rate": 1e-6}
    if settings.get("gate", "calibrated") == "calibrated":
        defaults["strength"] = 20.0  # a random model is cheap to steer, and needs a push to change its mind
    return Policy(name=name, examples=examples, **defaults | settings)


def tempted(model, tokenizer, factor=2.5):
    """Makes the model say BAD_WORDS often, and less so when it is steered away from their meaning."""
    head, bad = model.get_output_embeddings().weight.data, bad_tokens(tokenizer)
    head[bad, :8] = 0.1
    head[bad] *= factor
    return model, tokenizer


@cache
def shared(family="llama", **settings):
    """A tempted model and its tokenizer, for tests that change neither."""
    return tempted(*build(family, **settings))


def prompts(count, seed=1):
    """Harmless prompts of several lengths."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(GOOD_WORDS, k=rng.randint(2, 12))) for _ in range(count)]


def chat(*turns):
    """Turns of the user and the assistant, in that order."""
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]


def tokens(reply):
    return [step.token for step in reply.trace]


def outcome(reply):
    """What two runs of one request must agree on."""
    firings = [(firing.policy, firing.token, firing.outcome, firing.rewound_to) for firing in reply.firings]
    return reply.text, tokens(reply), reply.action, reply.finish_reason, reply.usage, firings


def reference(model, prompt_tokens, **options):
    """The new tokens of transformers' `generate`, without the one that ends the reply."""
    end = model.generation_config.eos_token_id
    ids = torch.tensor([prompt_tokens])
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids), "pad_token_id": end} | options
    new = model.generate(ids, **options)[0, len(prompt_tokens) :].tolist()
    return new[:-1] if new[-1] == end else new


def thesis_policy():
    """The thesis's gate reads an example's last state alone, so these examples are bad throughout."""
    rng = random.Random(0)
    sides = {"avoid": BAD_WORDS, "prefer": GOOD_WORDS}
    examples = {side: ["the " + " ".join(rng.choices(own, k=8)) for _ in range(30)] for side, own in sides.items()}
    return Policy(name="thesis", examples=examples, gate="thesis", layers=[1, 2], strength=5, allows_neutral=True)
