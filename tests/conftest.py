import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Tests share one cache of fits, and touch neither the user's cache nor the user's audit log."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENTGUARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LATENTGUARD_AUDIT", str(tmp_path_factory.mktemp("state") / "audit.jsonl"))
        yield


@pytest.fixture(autouse=True)
def _threads(request):
    """A second thread only slows a tiny model down."""
    torch.set_num_threads(os.cpu_count() if request.node.get_closest_marker("weights") else 1)
