"""LangChain's own suites. Its tests of tools that need no judgement from the model are in test_chat_tools.py."""

import pytest
import tiny
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from guardrail.integrations.langchain import ChatLatentGuard


class Declared:
    chat_model_class = ChatLatentGuard
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def _guard(self, guarded):
        self.guard = guarded(model=tiny.build(max_position_embeddings=1024))

    @property
    def chat_model_params(self):
        return {"guard": self.guard}


class TestUnit(Declared, ChatModelUnitTests):
    @pytest.fixture(autouse=True)
    def _tools(self, _guard):
        self.guard.supports_tools = True

    @pytest.mark.xfail(run=False, reason="a benchmark, not a test")
    def test_init_time(self):
        pass


class TestIntegration(Declared, ChatModelIntegrationTests):
    has_tool_calling = has_tool_choice = has_structured_output = False

    @property
    def standard_chat_model_params(self):
        return super().standard_chat_model_params | {"max_tokens": 8}
