import asyncio

import pytest
import tiny
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.types import Command
from pydantic import BaseModel
from scripted import BAD, CLEAN, STOPPED, USAGE, Listener, Scripted, calling

from guardrail import Blocked
from guardrail.integrations.langchain import GuardMiddleware

ASKED = {"messages": ["the house"]}


class Answer(BaseModel):
    text: str


async def collect(stream):
    return [item async for item in stream]


@pytest.fixture(params=["sync", "async"])
def run(request):
    if request.param == "sync":
        return lambda agent, *args: agent.invoke(*args)
    return lambda agent, *args: asyncio.run(agent.ainvoke(*args))


@pytest.fixture
def queries():
    return []


@pytest.fixture
def agent(guarded, queries):
    guard = guarded(tiny.policy(applies_to=["input", "output", "context"], action="block"))

    def build(model, result=CLEAN, **options):
        @tool
        def look(query: str):
            """Looks something up."""
            queries.append(query)
            return result

        return create_agent(model, [look], middleware=[GuardMiddleware(guard)], **options)

    return build


def test_a_clean_run_keeps_its_fields(agent, run, queries):
    call = calling("look", query="the water")
    _, asked, result, answer = run(agent(Scripted(call, CLEAN)), ASKED)["messages"]
    assert (asked.tool_calls, queries, result.text) == (call.tool_calls, ["the water"], CLEAN)
    assert (answer.text, answer.id, answer.usage_metadata) == (CLEAN, "turn-2", USAGE)
    assert answer.response_metadata["latentguard"]["action"] == "pass"


def test_a_blocked_input_never_reaches_the_model_even_later(agent, run):
    model = Scripted(CLEAN)
    messages = run(agent(model), {"messages": [BAD]})["messages"]
    assert (messages[-1].text, model.seen) == (STOPPED, [])
    run(agent(model), {"messages": [*messages, "the house"]})
    assert [message.text for message in model.seen[0]] == ["the house"]


def test_blocked_arguments_run_no_tool(agent, run, queries):
    answer = run(agent(Scripted(calling("look", query=BAD))), ASKED)["messages"][-1]
    assert (answer.text, answer.tool_calls, answer.usage_metadata, queries) == (STOPPED, [], USAGE, [])


@pytest.mark.parametrize("result", [BAD, Command(update={"messages": [ToolMessage(BAD, tool_call_id="call-1")]})])
def test_a_blocked_tool_result_is_replaced(agent, run, result):
    model = Scripted(calling("look", query="the water"), CLEAN)
    messages = run(agent(model, result), ASKED)["messages"]
    assert [message.text for message in messages[2:]] == [STOPPED, CLEAN]
    assert messages[2].tool_call_id == "call-1"
    assert "zork" not in repr(model.seen)


@pytest.mark.parametrize(
    "script",
    [[BAD], [calling("look", query=BAD)], [calling("look", query="the water"), CLEAN]],
    ids=["text", "arguments", "result"],
)
def test_withheld_text_reaches_no_stream_event_or_callback(agent, script):
    listener, modes = Listener(), ["messages", "updates", "values", "debug"]
    views = [
        list(agent(Scripted(*script), BAD).stream(ASKED, {"callbacks": [listener]}, stream_mode="messages")),
        asyncio.run(collect(agent(Scripted(*script), BAD).astream(ASKED, stream_mode=modes))),
        asyncio.run(collect(agent(Scripted(*script), BAD).astream_events(ASKED))),
        listener.heard,
    ]
    for view in views:
        assert STOPPED in repr(view)
        assert "zork" not in repr(view)


def test_a_clean_structured_response_passes(agent, run):
    structured = agent(Scripted(calling("Answer", text=CLEAN)), response_format=ToolStrategy(Answer))
    assert run(structured, ASKED)["structured_response"] == Answer(text=CLEAN)


@pytest.mark.parametrize("field", ["text", "unknown"])
def test_a_structured_violation_raises_without_its_text(agent, run, field):
    strategy = ToolStrategy(Answer, handle_errors=False)
    with pytest.raises(Blocked, match=STOPPED) as raised:
        run(agent(Scripted(calling("Answer", **{field: BAD})), response_format=strategy), ASKED)
    assert raised.value.__context__ is None
    assert "zork" not in repr([raised.value, raised.value.reply])
