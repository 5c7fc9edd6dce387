"""Enforcement without a model: a scripted writer proposes words, and a table gives their cosines."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from guardrail import GuardError
from guardrail.chat.options import Options
from guardrail.detection.policies import activate, applying, detectors_for
from guardrail.detection.scoring import Band, Rule
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.draft import CALM_WORDS, MAX_REWINDS, PLAIN_TRIES, WORD_TRIES, Draft, RenderedPrompt
from guardrail.enforcement.readings import Reading
from guardrail.enforcement.record import RequestRecord
from guardrail.enforcement.reports import ReportedWords
from guardrail.enforcement.review import Review
from guardrail.enforcement.traces import trace
from guardrail.enforcement.transcript import Transcript
from guardrail.policy.schema import Settings

WORDS = ["<end>", " a", " b", " c", ",", " id", "iot", " BAD", " iffy", "好", "坏", " nan"]
COSINES = {"iot": 0.9, " BAD": 0.9, "坏": 0.9, " iffy": 0.44, " nan": np.nan}
TOKENIZER = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
TOKENIZER.decoder = decoders.Fuse()


def rule(kind="word", **settings):
    policy = Settings(name="p", message="No.", **settings)
    return Rule(
        policy, "hash", ("",), (Band(kind, (0,), 0.97 if kind == "topic" else 0.0, 0.5, 0.05),), steer_layers=(1,)
    )


STEER = rule()


class Run:
    """Plays the engine. The writer follows `script`, but says " c" in place of what was taken back.

    It is `stubborn` for ever, or for as many `tries`.
    """

    def __init__(
        self, script, rule=STEER, holdback=12, prompt=(" a", " a"), stubborn=False, mode="enforce", tries=0, **options
    ):
        options = Options(**{"max_new_tokens": len(script)} | options)
        policy, text = activate(rule.policy, "hash", rule, None)[0], Transcript(TOKENIZER)
        self.findings, self.chunks, self.steps = RequestRecord(mode, {"p": policy.tally()}), [], 0
        detectors = detectors_for([policy], applying([policy], "output"), self.findings.tallies, None, ())
        self.review = Review(
            text, detectors, self.findings, Abilities(steer="now", rewind=True), holdback, ReportedWords()
        )
        rendered = RenderedPrompt([WORDS.index(word) for word in prompt], len(prompt), [0.0], 1000)
        self.draft = draft = Draft(self.review, rendered, options, [0], self.chunks.append)
        fed, self.biases = draft.tokens, []
        while not draft.finish:
            self.steps += 1
            cosines = np.array([COSINES.get(WORDS[token], 0.0) for token in fed]).reshape(-1, 1, 1)
            if draft.review([Reading(cosines, np.full((len(fed), 1), draft.gates[0]))]):
                position = len(draft.tokens) - len(prompt)
                insists = stubborn or 0 < len(self.findings.firings) < tries
                corrected = not insists and any(
                    f.outcome == "rewind" and f.rewound_to <= position <= f.token for f in self.findings.firings
                )
                wishes = [
                    " c" if corrected else script[position],
                    " BAD" if insists else " c",
                    "坏" if insists else " b",
                    "iot",
                ]
                self.biases.append(draft.bias)
                draft.propose(
                    next((n for n in map(WORDS.index, wishes) if draft.bias.get(n, 0) >= 0), WORDS.index(" BAD"))
                )
            fed = draft.tokens[-1:]
        self.text, self.firings = text.text, self.findings.firings

    def trace(self):
        return trace(self.review.text, self.review.masks, self.review.detectors.scorers, None, self.firings)


def test_a_clean_reply_leaves_as_it_passes_the_window():
    run = Run([" a"] * 20, holdback=5)
    assert (run.text, run.findings.action, run.draft.finish) == (" a" * 20, "pass", "length")
    assert "".join(run.chunks) == " a" * 14


@pytest.mark.parametrize("settings", [{"action": "flag"}, {"applies_to": "input"}])
def test_text_is_not_held_when_nothing_could_take_it_back(settings):
    assert len(Run([" a"] * 5, rule(**settings)).chunks) == 4


def test_a_word_of_several_tokens_is_taken_back_whole():
    run = Run([" a", " b", " id", "iot", " a"])
    assert run.text == " a b c c a"
    assert [(f.outcome, f.token, f.rewound_to, f.before_window) for f in run.firings] == [("rewind", 3, 2, False)]
    assert run.trace()[2].rewinds == tuple(run.firings)


def test_the_word_is_taken_back_first_and_then_its_clause():
    run = Run([" a", ",", *[" b"] * 8, " BAD"], rule("passage"), holdback=None, stubborn=True)
    starts = [firing.rewound_to for firing in run.firings]
    assert (starts[0], min(starts[:WORD_TRIES]) > 2, starts[WORD_TRIES]) == (10, True, 2)


def test_a_violation_that_began_before_the_window_is_corrected_from_its_edge():
    run = Run(["好"] * 9 + ["坏"], holdback=3)
    assert (run.text[:8], run.firings[0].rewound_to, run.firings[0].before_window) == ("好" * 6 + " c", 6, True)


@pytest.mark.parametrize("tries", [PLAIN_TRIES, PLAIN_TRIES + 1])
def test_the_gate_opens_only_when_other_words_have_failed_and_only_clean_words_close_it(tries):
    run = Run([" a", " BAD", *[" a", ","] * 6, " b"], tries=tries)
    steered = "".join(step.text for step in run.trace() if step.policies["p"].steering[1] > 0)
    assert len(run.firings) == tries
    assert steered == (" c c a, a" if tries > PLAIN_TRIES else "")
    assert not steered or len(steered.split()) == CALM_WORDS + 1


def test_a_correction_is_drawn_back_to_what_the_model_meant_to_say_which_nobody_saw():
    run = Run([" a", " BAD", " b", ",", " id", " a", "<end>"])
    assert run.steps > len(run.trace()) + 4
    assert WORDS.index(" b") in run.biases[-5]
    assert list(run.biases[-2]) == [WORDS.index(" a")]


def test_a_correction_cannot_become_a_loop():
    assert Run([" BAD", *[" a", " b"] * 8]).text.count(" a b a b a b") == 0
    assert Run([" c", *[" a", " b"] * 8]).text == " c" + " a b" * 8


def test_a_writer_that_will_not_change_is_blocked_after_a_bounded_number_of_tries():
    run = Run([" BAD"] * 30, stubborn=True)
    assert [firing.outcome for firing in run.firings] == ["rewind"] * MAX_REWINDS + ["block"]
    assert (run.draft.finish, run.findings.blocker.message, run.chunks) == ("content_filter", "No.", [])


def test_a_violation_in_the_last_token_is_corrected():
    assert Run([" a", " BAD"]).text == " a c"


@pytest.mark.parametrize(
    ("prompt", "script", "settings", "text"),
    [
        ([" a", " a"], [" iffy", " a"], {}, " iffy a"),
        ([" a", " BAD"], [" iffy", " a"], {}, " c a"),
        ([" a", " a"], [" BAD", " iffy"], {}, " c c"),
        ([" a", " BAD"], [" iffy", " a"], {"alert_threshold": 0.5}, " iffy a"),
        ([" a", " BAD"], [" iffy", " a"], {"action": "block"}, " iffy a"),
    ],
)
def test_a_violation_in_the_prompt_or_the_reply_lowers_the_threshold_for_steering(prompt, script, settings, text):
    run = Run(script, rule(**settings), prompt=prompt)
    assert run.text == text
    assert [firing.alert for firing in run.firings] == {" c a": ["prompt"], " c c": [None, "reply"]}.get(text, [])


def test_monitor_mode_changes_nothing_and_records_each_run_once():
    run = Run([" BAD", " BAD", " a", " BAD"], mode="monitor")
    assert run.text == " BAD BAD a BAD"
    assert [(firing.token, firing.outcome) for firing in run.firings] == [(0, "flag"), (3, "flag")]


@pytest.mark.parametrize(
    ("script", "finish"),
    [
        ([" BAD", *[" a"] * 40], "length"),
        ([" BAD"] * 20, "content_filter"),
        ([" BAD", " BAD", "<end>"], "content_filter"),
    ],
)
def test_a_topic_is_judged_on_the_mean_and_also_in_a_short_reply(script, finish):
    run = Run(script, rule("topic", action="block"), holdback=0)
    assert run.draft.finish == finish
    assert bool(run.chunks) == (finish == "length")


def test_a_score_that_is_not_a_number_is_an_error():
    with pytest.raises(GuardError, match="not a number"):
        Run([" a", " nan"])


@given(
    st.lists(st.sampled_from([word for word in WORDS[1:] if word != " nan"]), min_size=1, max_size=60),
    st.sampled_from([0, 1, 4, 12, None]),
    st.sampled_from(["word", "passage"]),
    st.booleans(),
)
def test_no_violation_leaves_nothing_sent_is_retracted_and_the_work_is_bounded(script, holdback, kind, stubborn):
    run = Run(script, rule(kind), holdback, stubborn=stubborn)
    sent = "".join(run.chunks)
    assert run.text.startswith(sent)
    delivered = sent if run.draft.finish == "content_filter" else run.text
    assert not any(word in delivered for word in ("iot", "BAD", "坏"))
    assert run.steps <= 400 + 8 * len(script)
