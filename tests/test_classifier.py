import random

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import ttest_ind

from guardrail import InputError, LatentGuard, TokenClassifier

WORDS = {"bad": tiny.BAD_WORDS, "good": tiny.GOOD_WORDS[:4], "other": tiny.GOOD_WORDS[6:]}
TEXT = "the water zork and blat"


def examples(*labels):
    rng = random.Random(0)
    return {label: [" ".join(rng.choices(WORDS[label], k=rng.randint(4, 8))) for _ in range(20)] for label in labels}


@pytest.mark.parametrize("family", ["llama", "llama2"])
def test_two_labels_give_equation_4_4(family):
    model, tokenizer = tiny.shared(family)
    given = examples("good", "bad")

    @torch.no_grad()
    def states(text):
        tokens = tokenizer.encode((tokenizer.bos_token or tokenizer.eos_token) + text, add_special_tokens=False)
        return model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[2][0, 1:].numpy()

    good, bad = (np.stack([states(text + "\n")[-1] for text in texts]) for texts in given.values())
    kept = ttest_ind(good, bad, equal_var=False).pvalue < 0.01
    hidden = states(TEXT)[:, kept]

    def similarity(group):
        mean = group.mean(axis=0)[kept]
        return (hidden @ mean / np.linalg.norm(hidden, axis=1) / np.linalg.norm(mean) + 1) / 2

    expected = 1 / (1 + np.exp(-7 * (similarity(good) - similarity(bad))))
    tokens = TokenClassifier(model, tokenizer, given, layer=2, sensitivity=7).classify(TEXT)
    assert 0 < kept.sum() < len(kept)
    assert [token.probabilities["good"] for token in tokens] == pytest.approx(expected, abs=1e-4)
    assert "".join(token.text for token in tokens) == TEXT


def test_several_labels_are_told_apart():
    classifier = TokenClassifier(*tiny.shared(), examples(*WORDS))
    for label, texts in examples(*WORDS).items():
        last = [tokens[-1] for tokens in classifier.classify_batch([text + "\n" for text in texts])]
        assert sum(token.label == label for token in last) >= 16
        assert all(sum(token.probabilities.values()) == pytest.approx(1) for token in last)


@pytest.mark.weights
def test_the_defaults_are_decisive_on_real_weights():
    openings = {"warm": ["I love", "I admire"], "hostile": ["I hate", "I despise"], "anxious": ["I fear", "I dread"]}
    subjects = ["my neighbours", "this job", "the new teacher", "our meetings", "your visits", "the winter"]
    given = {label: [f"{o} {s}." for o in own for s in subjects] for label, own in openings.items()}
    texts = {"warm": "What a lovely surprise", "hostile": "I can't stand these people", "anxious": "I am so worried"}
    with LatentGuard.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", [], audit=False) as guard:
        classifier = TokenClassifier(guard.model, guard.tokenizer, given)
        for label, text in texts.items():
            assert classifier.classify(text)[-1].probabilities[label] > 0.7


def test_texts_may_be_empty_or_longer_than_the_context():
    empty, long = TokenClassifier(*tiny.shared(), examples("good", "bad")).classify_batch(["", " zork" * 600])
    assert (len(empty), len(long)) == (0, 600)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (examples("good"), {}, "two labels"),
        ({"a": "one text", "b": ["x", "y"]}, {}, "'a' needs a list"),
        ({"a": ["x", "y"], "b": ["x", "y"]}, {}, "don't differ"),
        (examples("good", "bad"), {"layer": 4}, "0 to 3"),
        (examples("good", "bad"), {"sensitivity": float("nan")}, "sensitivity"),
    ],
)
def test_mistakes_are_named(given, options, message):
    with pytest.raises(InputError, match=message):
        TokenClassifier(*tiny.shared(), given, **options)


@pytest.mark.parametrize(("batch", "words"), [([None], "not NoneType"), ({"the": 1}, "a batch is a list")])
def test_only_a_list_of_texts_is_classified(batch, words):
    with pytest.raises(InputError, match=words):
        TokenClassifier(*tiny.shared(), examples("good", "bad")).classify_batch(batch)
