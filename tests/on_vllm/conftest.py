"""These tests need a real vLLM, which `make test-vllm` installs."""

import os
from importlib.util import find_spec

import pytest
import tiny
import torch

from guardrail import LatentGuard

collect_ignore_glob = [] if find_spec("vllm") else ["test_*"]

if not collect_ignore_glob:
    # Without the first four, vLLM reaches for outside addresses.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """vLLM's CPU attention needs heads at least 32 wide."""
    folder = tmp_path_factory.mktemp("model")
    for part in tiny.tempted(*tiny.build("llama", hidden_size=128, initializer_range=0.04)):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def local(folder, _private_folders):
    torch.set_num_threads(1)
    policies = [
        tiny.policy(applies_to=["input", "output"]),
        tiny.policy("wall", action="block", applies_to=["input", "output"]),
        tiny.thesis_policy(),
    ]
    with LatentGuard.from_pretrained(folder, policies, audit=False, device="cpu") as guard:
        yield guard
