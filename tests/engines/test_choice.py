from importlib.util import find_spec

import pytest

from guardrail import InputError, LatentGuard, ModelError


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"mode": "Enforce"}, "unknown mode"),
        ({"holdback": True}, "holdback"),
        ({"checks": str.isupper}, "must be a list"),
        ({"record_text": "false"}, "True or False"),
        ({"record_text": True, "redact": "[email]"}, "function of one text"),
    ],
)
def test_a_mistaken_argument_shows_before_the_model_is_looked_for(tmp_path, arguments, cause):
    with pytest.raises(InputError, match=cause):
        LatentGuard.from_pretrained(tmp_path, [], **arguments)


def test_an_unknown_engine_is_named(tmp_path):
    with pytest.raises(ModelError, match="unknown engine 'vlm'"):
        LatentGuard.from_pretrained(tmp_path, [], engine="vlm")


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_a_missing_vllm_names_the_install_command(tmp_path):
    with pytest.raises(ModelError, match=r"pip install '.\[vllm\]'"):
        LatentGuard.from_pretrained(tmp_path, [], engine="vllm")
