import os

import pytest
import tiny
import torch
from hypothesis import settings

from guardrail import LatentGuard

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


@pytest.fixture
def events():
    """The request events of this test's guards."""
    return []


@pytest.fixture
def guarded(events):
    """Builds guards that log to `events`, on a family's shared model or on a (model, tokenizer) pair."""
    guards = []

    def build(*policies, model="llama", **options):
        options.setdefault("audit", lambda event: event["event"] == "request" and events.append(event))
        guards.append(LatentGuard(*(tiny.shared(model) if isinstance(model, str) else model), policies, **options))
        return guards[-1]

    yield build
    for guard in guards:
        guard.close()
