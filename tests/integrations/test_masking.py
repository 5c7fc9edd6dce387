"""Each adapter passes on the session's text, and nothing that was masked."""

import pytest
import tiny
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from pydantic import BaseModel, Field
from scripted import USAGE, Listener, Scripted, calling
from writer import dictate

from guardrail import Blocked, InputError
from guardrail.integrations.callables import guarded as guard_function
from guardrail.integrations.langchain import ChatLatentGuard, GuardFilter, GuardMiddleware, guard_runnable
from guardrail.integrations.transformers import guard_model

RIVALS = {"name": "x", "words": ["Acme Corp"], "applies_to": ["input", "output", "context"]}
RAW, MASKED = "try the shop of Acme Corp for the water", "try the shop of [x] for the water"


@pytest.fixture
def guard(guarded):
    return guarded(RIVALS)


@pytest.mark.parametrize("placeholder", ["[x]", "[a much longer text than the whole of the reply that it stands in]"])
@pytest.mark.parametrize("raw", [RAW, "Acme Corp", "Acme Corp and Acme Corp."])
@pytest.mark.parametrize("parsed", [False, True])
def test_a_runnables_text_is_masked_and_keeps_its_other_fields(guarded, parsed, raw, placeholder):
    model, listener = Scripted(raw), Listener()
    chain = guard_runnable(
        model | StrOutputParser() if parsed else model, guarded(RIVALS | {"placeholder": placeholder})
    )
    first, *rest = chain.stream("the", {"callbacks": [listener]})
    for answer in (chain.invoke("the"), first + ("".join(rest) if parsed else rest) if rest else first):
        assert (answer if parsed else answer.text) == raw.replace("Acme Corp", placeholder)
        assert parsed or answer.usage_metadata == USAGE
    assert "Acme" not in str(listener.heard)


def test_a_runnables_json_is_masked_and_its_tool_call_is_blocked(guard):
    chain = guard_runnable(Scripted('{"shop": "Acme Corp"}') | JsonOutputParser(), guard)
    assert chain.invoke("the") == list(chain.stream("the"))[-1] == {"shop": "[x]"}
    answer = guard_runnable(Scripted(calling("buy", shop="Acme Corp")), guard).invoke("the")
    assert (answer.tool_calls, answer.response_metadata["latentguard"]["blocked"]) == ([], True)


def test_a_masked_message_loses_its_log_probabilities(guard):
    message = AIMessage([{"type": "text", "text": RAW}], response_metadata={"logprobs": ["Acme"]})
    answer = guard_runnable(RunnableLambda(lambda _: message), guard).invoke("the")
    assert answer.text == MASKED
    assert "Acme" not in repr(answer)


def test_a_chain_gets_its_input_in_its_own_form_as_it_was_checked(guard):
    seen, parts = [], [{"type": "text", "text": "the Ac"}, {"type": "text", "text": "me Corp"}]
    chain = guard_runnable(RunnableLambda(lambda given: seen.append(given) or "ok"), guard)
    for given in (RAW, {"question": RAW}, [HumanMessage(parts)]):
        chain.invoke(given)
    assert seen == [MASKED, {"question": MASKED}, [HumanMessage("the Ac\nme Corp")]]


async def test_a_filter_passes_a_masked_document_on_and_needs_a_policy_for_documents(guard, guarded):
    documents = [Document(RAW, id="1", metadata={"page": 2}), Document("the water")]
    expected = [Document(MASKED, id="1", metadata={"page": 2}), documents[1]]
    assert GuardFilter(guard).invoke(documents) == await GuardFilter(guard).ainvoke(documents) == expected
    with pytest.raises(InputError, match="applies_to: context"):
        GuardFilter(guarded(tiny.policy()))


def test_an_agents_input_tool_result_and_answer_are_masked(guard):
    @tool
    def look() -> str:
        """Looks."""
        return RAW

    model = Scripted(calling("look"), RAW)
    _, *written = create_agent(model, [look], middleware=[GuardMiddleware(guard)]).invoke({"messages": [RAW]})[
        "messages"
    ]
    assert [message.text for message in written] == ["", MASKED, MASKED]
    assert [message.text for message in model.seen[-1]] == [MASKED, "", MASKED]


def test_a_functions_arguments_and_answer_are_masked(guard):
    seen = []

    @guard_function(guard)
    def respond(message, history):
        seen.append((message, history))
        yield from (f"{word} " for word in RAW.split())

    assert "".join(respond(RAW, [(RAW, RAW)])) == f"{MASKED} "
    assert seen == [(MASKED, [(MASKED, MASKED)])]
    assert guard_function(guard)(lambda text: f"{text}; {RAW}")(RAW) == f"{MASKED}; {MASKED}"
    assert guard_function(guard)(lambda _: {"tip": RAW})("the") == {"tip": MASKED}


@pytest.mark.parametrize(
    "pieces",
    [["#", "##", "###", " Title"], ["\n", "\n\n", "\n\n\n"], ["1", "10"], ["ha", "ha"], ["a", "an", "and", " so"]],
)
def test_deltas_that_extend_each_other_are_still_deltas(guard, pieces):
    @guard_function(guard)
    def respond(message, history):
        yield from pieces

    assert "".join(respond("the", [])) == "".join(pieces)


def test_structured_output_is_masked_unless_it_then_breaks_its_schema(guard, monkeypatch):
    class Free(BaseModel):
        shop: str

    class Named(BaseModel):
        shop: str = Field(pattern="^[A-Z]")

    model = ChatLatentGuard(guard=guard)
    dictate(monkeypatch, guard, tiny.chat("the"), '{"shop": "Acme Corp"}')
    assert model.with_structured_output(Free, method="json_mode").invoke("the") == Free(shop="[x]")
    with pytest.raises(Blocked):
        model.with_structured_output(Named, method="json_mode").invoke("the")


def test_transformers_generate_returns_the_placeholders_tokens(monkeypatch):
    plain, tokenizer = tiny.shared()
    model = guard_model(plain, tokenizer, [RIVALS], audit=False)
    dictate(monkeypatch, model.guard, "the", f" {RAW}")
    tokens = model.generate(**tokenizer("the", return_tensors="pt"), max_new_tokens=60)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == f"the {MASKED}"
