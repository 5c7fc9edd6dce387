import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Policy, PolicyError
from guardrail.policy.schema import Settings, resolve_layers


def resolve(layers, depth=32):
    return resolve_layers(Settings(name="x", layers=layers).layers, depth, "x")


@pytest.mark.parametrize(
    ("layers", "indices"), [(1, (1,)), (1.0, (31,)), ("3-5, 4", (3, 4, 5)), ([0.5, "2"], (2, 16)), ("0.5-17", (16, 17))]
)
def test_layers_are_indices_fractions_or_ranges(layers, indices):
    assert resolve(layers) == indices


def test_a_layer_past_the_last_is_refused():
    with pytest.raises(PolicyError, match="layers are 0 to 31"):
        resolve("30-32")


@given(st.integers(0, 100), st.integers(0, 100), st.integers(1, 128))
def test_a_range_of_fractions_names_a_run_of_real_layers(first, last, depth):
    indices = resolve(f"{first / 100}-{last / 100}", depth)
    assert indices == tuple(range(indices[0], indices[-1] + 1))
    assert 0 <= indices[0] <= indices[-1] < depth


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"treshold": 1}, "unknown key 'treshold'; did you mean 'threshold'?"),
        ({"action": "blok"}, "'action' can't be 'blok'; did you mean 'block'?"),
        ({"name": 12}, "'name' must be text"),
        ({"examples": ["a", "b"]}, "'examples' must hold keys (avoid, prefer, pairs)"),
        ({"traffic": "absent.txt"}, "'traffic': can't read absent.txt"),
        ({"traffic": ["a", math.nan]}, "at index 1: 'traffic' has an empty value"),
        ({"traffic": ["\ud83d"]}, "at index 0: 'traffic' holds half of an emoji"),
        ({"traffic": ["a" * 10_001]}, "at index 0: 'traffic': should have at most 10000 characters"),
        ({"examples": {"avoid": [None] * 10_001}}, "'examples.avoid': 10,001 texts are more than the limit of 10,000"),
        ({"examples": {"avoid": ["a", "b"] * 5000, "prefer": ["c", "d"]}}, "'examples': 10,002 examples are more"),
    ],
)
def test_a_mistake_in_python_gets_one_clear_line(keys, message):
    with pytest.raises(PolicyError) as caught:
        Policy(**{"name": "x", "examples": {"avoid": ["a", "b"], "prefer": ["c", "d"]}} | keys)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(message)
