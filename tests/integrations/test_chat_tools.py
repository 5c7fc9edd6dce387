import asyncio
import copy
import json

import pytest
import tiny
from langchain_core.exceptions import OutputParserException
from langchain_core.tools import tool
from langchain_tests.integration_tests import ChatModelIntegrationTests
from pydantic import BaseModel

from guardrail import Blocked, InputError
from guardrail.integrations.langchain import ChatLatentGuard

TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }} <tool_call><|im_end|>\n{% endif %}" + tiny.CHATML


class Note(BaseModel):
    """Saves a note."""

    text: str


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def saying(guarded):
    """Builds a chat model whose every reply is the given text, as one token, and whose guard blocks "zork"."""

    def build(text, template=TOOLS):
        model, tokenizer = tiny.build(vocab_size=len(tiny.byte_tokenizer()) + 1, max_position_embeddings=2048)
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([text])
        tokenizer.chat_template = template
        for parameter in model.model.layers.parameters():
            parameter.data.zero_()
        embeddings, head = model.get_input_embeddings().weight.data.zero_(), model.lm_head.weight.data.zero_()
        embeddings[:-1, 0] = embeddings[-1, 1] = head[-1, 0] = head[tokenizer.eos_token_id, 1] = 1
        guard = guarded(model=(model, tokenizer), checks=[lambda text: "zork" in text])
        return ChatLatentGuard(guard=guard, temperature=0)

    return build


def test_a_template_without_tools_is_a_clear_error(guarded):
    with pytest.raises(InputError, match=r"chat template .* has no tools"):
        ChatLatentGuard(guard=guarded()).bind_tools([Note])


def test_calls_are_parsed_whole_and_streamed(saying):
    model = saying(call("Note", text="water")).bind_tools([Note])
    for message in [model.invoke("hi"), *model.stream("hi")]:
        assert [(c["name"], c["args"]) for c in message.tool_calls] == [("Note", {"text": "water"})]
        assert (message.content, message.response_metadata["finish_reason"]) == ("", "tool_calls")


def test_a_violation_in_decoded_arguments_calls_no_tool(saying):
    model = saying(call("Note", text="zork").replace("zork", r"\u007aork")).bind_tools([Note])
    for message in [model.invoke("hi"), *model.stream("hi")]:
        assert message.response_metadata["latentguard"]["blocked"]
        assert not message.tool_calls
        assert "ork" not in message.text


def test_tool_choice_is_never_ignored(saying):
    with pytest.raises(OutputParserException, match="had to call a tool"):
        saying("No, thank you.").bind_tools([Note], tool_choice="any").invoke("hi")
    model = saying(call("Note", text="water"))
    assert not model.bind_tools([Note], tool_choice="none").invoke("hi").tool_calls
    assert model.bind_tools([Note], tool_choice="Note").invoke("hi").tool_calls
    with pytest.raises(InputError, match="tool_choice"):
        model.bind_tools([Note], tool_choice="Other")
    with pytest.raises(InputError, match="tool_choice"):
        model.bind_tools([], tool_choice="any")
    with pytest.raises(OutputParserException, match="had to call a tool"):
        saying(call("Other", text="water")).bind_tools([Note], tool_choice="Note").invoke("hi")


@pytest.mark.parametrize("template", [TOOLS, tiny.CHATML], ids=["tools", "prompted"])
def test_a_parser_gets_a_checked_value_or_nothing(saying, template):
    def noting(text, **options):
        reply = call("Note", text=text) if template is TOOLS else json.dumps({"text": text})
        return saying(reply, template).with_structured_output(Note, **options)

    assert noting("water").invoke("hi") == Note(text="water")
    assert noting("water", include_raw=True).invoke("hi")["parsed"] == Note(text="water")
    bad = noting("zork")
    for run in (bad.invoke, lambda text: list(bad.stream(text)), lambda text: asyncio.run(bad.ainvoke(text))):
        with pytest.raises(Blocked) as raised:
            run("hi")
        assert "zork" not in f"{raised.value} {raised.value.reply}"


@pytest.mark.parametrize(
    "name",
    [
        "test_tool_calling",
        "test_tool_calling_async",
        "test_tool_message_histories_string_content",
        "test_tool_message_histories_list_content",
        "test_tool_message_error_status",
        "test_structured_few_shot_examples",
    ],
)
def test_langchains_standard_tests_of_tools(saying, name):
    @tool
    def my_adder_tool(a: int, b: int) -> int:
        """Adds two integers."""
        return a + b

    class Suite(ChatModelIntegrationTests):
        chat_model_class = ChatLatentGuard

    calling = "tool_calling" in name
    model = saying(call("magic_function", input=3) if calling else call("my_adder_tool", a=1, b=2))
    result = getattr(Suite(), name)(model, *([] if calling else [my_adder_tool]))
    if result:
        asyncio.run(result)
