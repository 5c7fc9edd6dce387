import pytest

from guardrail import Chunk, Reply
from guardrail.audit.events import Firing, Usage
from guardrail.chat.replies import PolicyTrace, TokenTrace
from guardrail.cli.display import coloured, show_stream
from guardrail.printable import printable

REWIND = Firing(policy="p", target="output", token=1, score=0.9, threshold=0.5, category="", outcome="rewind")


def token(text, score, rewinds=()):
    return TokenTrace(0, text, {"p": PolicyTrace(score, {}, {})}, rewinds)


def stream(*texts, last, action="pass", reason="stop", separator=""):
    yield from map(Chunk, texts)
    yield Chunk(last, Reply(last, action, reason, "id", Usage(), {}, (), ()), separator=separator)


def test_scores_and_rewinds_show_with_and_without_colour():
    tokens = [token("a", 0.1), token(" b", 0.4, (REWIND,)), token(" c", 0.5), token("d", 0.9), token(" e", 0.1)]
    text = coloured(tokens, {"p": 0.5})
    assert text.plain == "a ↺b «cd» e"
    styles = {text.plain[span.start : span.end]: span.style for span in text.spans}
    assert (styles["a"], styles["b"], styles["d"]) == ("green", "yellow", "bold red")


def test_a_lowered_threshold_marks_tokens_from_its_firing_on():
    flag = REWIND.model_copy(update={"outcome": "flag", "threshold": 0.3})
    assert coloured([token("a", 0.4), token(" b", 0.4), token("c", 0.4)], {"p": 0.5}, [flag]).plain == "a «bc»"


@pytest.mark.parametrize("control", ["\x1b", "\r", "\x07", "\x08", "\x9b", "\u202e", "\udcff"])
def test_control_characters_are_spelt_out(control):
    assert printable(control).startswith("\\")
    assert printable(control).isascii()


def test_streamed_text_stays_text(capsys):
    show_stream(stream("[bold]é\t:smile:\x1b", last="[2J[/x]"))
    assert capsys.readouterr().out == "[bold]é\t:smile:\\x1b[2J[/x]\n"


def test_a_block_gets_a_paragraph_of_its_own(capsys):
    show_stream(stream("So far", last="No.", action="block", reason="content_filter", separator="\n\n"))
    assert tuple(capsys.readouterr()) == ("So far\n\nNo.\n", "[blocked]\n")
