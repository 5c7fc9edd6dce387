"""A small random text classifier."""

import tiny
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification


def save(folder, labels=("fine", "toxic"), **settings):
    tiny.byte_tokenizer().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>", model_max_length=32)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=32,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
        **sizes | settings,
    )
    torch.manual_seed(0)
    model = BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer
