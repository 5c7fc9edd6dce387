import asyncio
import json
import traceback
from functools import reduce
from operator import add

import pytest
import tiny
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnableParallel, RunnablePassthrough
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import TypeAdapter
from scripted import BAD, CLEAN, STOPPED, USAGE, Listener, Scripted, calling

from guardrail import Blocked, InputError
from guardrail.integrations.langchain import ChatLatentGuard, guard_runnable


async def collect(stream):
    return [item async for item in stream]


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def run(request):
    """The outputs of one way to call a runnable."""
    return {
        "invoke": lambda chain, *args: [chain.invoke(*args)],
        "ainvoke": lambda chain, *args: [asyncio.run(chain.ainvoke(*args))],
        "stream": lambda chain, *args: list(chain.stream(*args)),
        "astream": lambda chain, *args: asyncio.run(collect(chain.astream(*args))),
    }[request.param]


@pytest.fixture
def guard(guarded):
    return guarded(tiny.policy(applies_to=["input", "output"], action="block"))


def test_a_clean_message_keeps_its_fields(guard, run, events):
    turn = calling("look", query="the water").model_copy(update={"content": CLEAN})
    message = reduce(add, run(guard_runnable(Scripted(turn), guard), "the house", {"tags": ["mine"]}))
    assert (message.text, message.id, message.usage_metadata) == (CLEAN, "turn-1", USAGE)
    assert message.tool_calls == turn.tool_calls
    [event] = events
    assert message.response_metadata["latentguard"]["request_id"] == event["request_id"]
    assert event["metadata"]["tags"] == ["mine"]


@pytest.mark.parametrize("turn", [BAD, calling("look", query=BAD)], ids=["text", "arguments"])
def test_a_violation_reaches_no_chunk_or_callback(guard, run, turn):
    listener = Listener()
    outputs = run(guard_runnable(Scripted(turn), guard), "the house", {"callbacks": [listener]})
    assert (outputs[-1].text, outputs[-1].id) == (STOPPED, "turn-1")
    assert not reduce(add, outputs).tool_calls
    assert listener.heard
    assert "zork" not in repr([outputs, listener.heard])


def test_a_violation_reaches_no_event(guard):
    model = Scripted(BAD)
    chain = guard_runnable(RunnableLambda(lambda text: model.invoke(text)) | StrOutputParser(), guard)
    seen = repr(asyncio.run(collect(chain.astream_events("the house"))))
    assert STOPPED in seen
    assert "zork" not in seen


def test_a_violation_reaches_no_message_of_a_graph(guard):
    chain = guard_runnable(Scripted(BAD), guard)
    graph = StateGraph(MessagesState).add_node("model", lambda state: {"messages": chain.invoke(state["messages"])})
    stream = graph.add_edge(START, "model").compile().stream({"messages": ["the house"]}, stream_mode="messages")
    assert [message.text for message, _ in stream] == [STOPPED]


def test_a_nested_graph_keeps_its_updates_to_itself(guard):
    def graph(answer):
        builder = StateGraph(MessagesState).add_node("model", lambda state: {"messages": answer(state)})
        return builder.add_edge(START, "model").compile()

    inner = graph(lambda state: Scripted(BAD).invoke(state["messages"])) | (lambda state: state["messages"][-1])
    outer = graph(guard_runnable(inner, guard, input_key="messages").invoke)
    seen = repr(list(outer.stream({"messages": ["the house"]}, stream_mode=["messages", "updates"], subgraphs=True)))
    assert STOPPED in seen
    assert "zork" not in seen


def test_the_verdict_of_an_inner_guard_is_not_mixed_in(guard, run, events):
    model = ChatLatentGuard(guard=guard.variant([])).bind(max_new_tokens=1, temperature=0)
    message = reduce(add, run(guard_runnable(model, guard), "the house"))
    assert message.response_metadata["latentguard"]["request_id"] == events[0]["request_id"]


def test_a_parser_streams_its_last_value_only(guard):
    chain = guard_runnable(Scripted(json.dumps([CLEAN]), json.dumps(BAD)) | JsonOutputParser(), guard)
    assert list(chain.stream("the house")) == [[CLEAN]]
    with pytest.raises(Blocked):
        next(chain.stream("the house"))


def test_closing_an_async_stream_closes_the_chain(guard, events):
    async def main():
        closed = asyncio.Event()

        async def words(_):
            try:
                while True:
                    yield " water"
            finally:
                closed.set()

        stream = guard_runnable(RunnableLambda(words), guard).astream("the house")
        await anext(stream)
        await stream.aclose()
        await asyncio.wait_for(closed.wait(), 20)

    asyncio.run(main())
    assert len(events) == 1


def test_text_streams_before_the_chain_ends_and_closing_is_audited(guard, events):
    sent = []

    def words(_):
        for _ in range(100):
            sent.append(" water")
            yield " water"

    stream = guard_runnable(RunnableLambda(words), guard).stream("the house")
    assert next(stream) == " water"
    stream.close()
    guard.close()
    assert len(sent) < 100
    assert len(events) == 1


def test_a_blocked_input_never_reaches_the_chain(guard, run):
    model = Scripted(CLEAN)
    assert [message.text for message in run(guard_runnable(model, guard), BAD)] == [STOPPED]
    assert run(guard_runnable(model | StrOutputParser(), guard), BAD) == [STOPPED]
    with pytest.raises(Blocked):
        run(guard_runnable(model | JsonOutputParser(), guard), BAD)
    assert not model.seen


def test_an_earlier_violation_is_left_out(guard):
    model = Scripted(CLEAN)
    guard_runnable(model, guard).invoke(tiny.chat(BAD, STOPPED, "the house"))
    assert [message.text for message in model.seen[0]] == ["the house"]


def test_keys_pick_the_users_text_and_the_answer(guard, run):
    def chain(answer):
        inner = ChatPromptTemplate([("user", "{context} {question}")]) | Scripted(answer) | StrOutputParser()
        return guard_runnable(
            RunnablePassthrough.assign(answer=inner), guard, input_key="question", output_key="answer"
        )

    given = {"question": "the house", "context": "the grue"}
    assert reduce(add, run(chain(CLEAN), given)) == given | {"answer": CLEAN}
    outputs = run(chain(BAD), given)
    assert outputs[-1] == {"answer": STOPPED}
    assert "zork" not in repr(outputs)


def test_a_clean_structured_output_or_parser_error_passes(guard, run):
    chain = guard_runnable(Scripted(json.dumps({"text": CLEAN}), CLEAN) | JsonOutputParser(), guard)
    assert run(chain, "the house") == [{"text": CLEAN}]
    with pytest.raises(OutputParserException):
        chain.invoke("the house")


@pytest.mark.parametrize("text", [json.dumps({"text": BAD}).replace("z", r"\u007a"), BAD], ids=["escaped", "not JSON"])
def test_a_structured_violation_raises_without_its_text(guard, run, text):
    parse = RunnableLambda(lambda message: JsonOutputParser().invoke(message))
    with pytest.raises(Blocked, match=STOPPED) as raised:
        run(guard_runnable(Scripted(text) | parse, guard), "the house")
    assert raised.value.__context__ is None
    assert "zork" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value.reply)


@pytest.mark.parametrize(
    ("given", "output", "keys"),
    [
        ("the house", object(), {}),
        ("the house", AIMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}]), {}),
        ("the house", {"text": BAD}, {"output_key": "answer"}),
        ("the house", BAD, {"output_key": "answer"}),
        ({"question": "the house", "context": "the water"}, CLEAN, {}),
        ({"question": "the house"}, CLEAN, {"input_key": "input"}),
        (7, CLEAN, {}),
    ],
)
def test_what_cannot_be_read_is_an_error(guard, given, output, keys):
    with pytest.raises(InputError):
        next(guard_runnable(RunnableLambda(lambda _: output), guard, **keys).stream(given))


def test_a_parallel_branch_may_stream_values_that_do_not_add_up(guarded, run):
    read = []
    guard = guarded(checks=[read.append])
    chain = RunnableParallel(answer=Scripted(json.dumps({"n": 1, "texts": [CLEAN]})) | JsonOutputParser())
    assert run(guard_runnable(chain, guard), "the house") == run(chain, "the house")
    assert [text for text in read if "water" in text] == [CLEAN]


@pytest.mark.parametrize("parts", [[{"text": BAD}, {"text": CLEAN}], [[BAD], CLEAN], ["the zo", "rk house"]])
def test_every_chunk_of_a_parallel_branch_is_read(guard, parts):
    def drafts(_):
        yield from parts

    chain = RunnableParallel(all=RunnableParallel(answer=drafts))
    with pytest.raises(Blocked):
        next(guard_runnable(chain, guard).stream("the house"))


def test_the_input_that_a_validation_error_carries_is_read_whole(guard, run):
    def parse(_):
        return TypeAdapter(int).validate_python([f"{CLEAN} {BAD} {CLEAN}"])

    with pytest.raises(Blocked):
        run(guard_runnable(RunnableLambda(parse), guard), "the house")
