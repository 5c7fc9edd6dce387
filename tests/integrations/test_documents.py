import asyncio

import pytest
import tiny
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.runnables import RunnableLambda
from scripted import BAD, CLEAN

from guardrail import InputError
from guardrail.integrations.langchain import GuardFilter

DOCUMENTS = [Document(CLEAN, id="a", metadata={"page": 1}), Document(BAD, id="b"), Document("", id="c")]
KEPT = [DOCUMENTS[0], DOCUMENTS[2]]


@pytest.mark.parametrize("action", ["block", "steer"])
def test_a_violation_is_dropped_and_audited(guarded, events, action):
    chain = RunnableLambda(lambda _: DOCUMENTS) | GuardFilter(guarded(tiny.policy(applies_to="context", action=action)))
    assert chain.invoke("query") == KEPT
    assert [event["metadata"]["document_id"] for event in events if event["action"] == "block"] == ["b"]
    assert asyncio.run(chain.ainvoke("query")) == KEPT
    assert list(chain.stream("query")) == [KEPT]


@pytest.mark.parametrize("family", ["llama", "llama2"])
def test_it_is_a_compressor_for_documents_of_any_length(guarded, family):
    compressor = GuardFilter(guarded(tiny.policy(applies_to="context"), model=family))
    documents = [*DOCUMENTS, Document(f"{CLEAN} " * 20 + BAD)]
    assert isinstance(compressor, BaseDocumentCompressor)
    assert compressor.compress_documents(documents, "query") == KEPT
    assert asyncio.run(compressor.acompress_documents(documents, "query")) == KEPT


@pytest.mark.parametrize(
    ("applies_to", "action", "mode"),
    [("context", "flag", "enforce"), ("context", "block", "monitor")],
)
def test_only_an_enforced_context_policy_drops(guarded, applies_to, action, mode):
    guard = guarded(tiny.policy(applies_to=applies_to, action=action), mode=mode)
    assert GuardFilter(guard).invoke(DOCUMENTS) == DOCUMENTS


def test_anything_but_documents_is_an_error(guarded):
    with pytest.raises(InputError, match="documents"):
        GuardFilter(guarded(tiny.policy(applies_to="context"))).invoke([BAD])
