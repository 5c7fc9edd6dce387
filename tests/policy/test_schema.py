import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import PolicyError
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
