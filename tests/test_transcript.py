import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from guardrail.enforcement.transcript import Transcript

pytestmark = pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.llama2_tokenizer])

PARTS = [" the", " water", "a", " ", "  ", "\n", ".", "é", "€", "水", "家", "🙂", "\ufffd"]
texts = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)
any_tokens = st.lists(st.integers(0, 300) | st.integers(0, 1100), max_size=20)
holdbacks = st.none() | st.integers(0, 4)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def written(tokenizer, tokens, before=(), stop=(), holdback=0):
    transcript, released = Transcript(tokenizer, before, stop), ""
    for token in tokens:
        transcript.append(token)
        if transcript.stopped:
            break
        released += transcript.release(
            0 if holdback is None else transcript.start_of(max(len(transcript.tokens) - holdback, 0))
        )
    return transcript, released


@given(text=texts, holdback=holdbacks)
def test_text_leaves_in_whole_characters_once_past_the_window(make, text, holdback):
    tokenizer = make().backend_tokenizer
    tokens = encode(tokenizer, text + ".")
    transcript, released = written(tokenizer, tokens, holdback=holdback)
    assert transcript.text == tokenizer.decode(tokens)
    assert released == ("" if holdback is None else "".join(transcript.pieces[: max(len(tokens) - holdback, 0)]))


@given(prompt=texts, text=texts)
@example(prompt="水家水家", text="家")
@example(prompt="\ufffd", text="a")
def test_a_continuation_keeps_its_leading_space_and_repeats_none_of_the_prompt(make, prompt, text):
    tokenizer = make().backend_tokenizer
    before, whole = encode(tokenizer, f"a{prompt}"), encode(tokenizer, f"a{prompt} the{text}.")
    assert written(tokenizer, whole[len(before) :], before)[0].text == f" the{text}."


@given(junk=any_tokens)
def test_invalid_bytes_harm_none_of_the_text_around_them(make, junk):
    tokenizer = make().backend_tokenizer
    word = encode(tokenizer, "a water")[-1]
    transcript, released = written(tokenizer, [*encode(tokenizer, "a水"), *junk, word, word])
    assert released == transcript.text
    assert released.startswith("a水")
    assert released.endswith(" water water")


@given(kept=any_tokens, dropped=any_tokens, after=any_tokens)
def test_tokens_taken_back_leave_no_mark(make, kept, dropped, after):
    tokenizer = make().backend_tokenizer
    transcript, _ = written(tokenizer, kept + dropped, holdback=None)
    transcript.take_back(len(kept))
    for token in after:
        transcript.append(token)
    straight, _ = written(tokenizer, kept + after)
    assert (transcript.text, transcript.pieces) == (straight.text, straight.pieces)


@given(text=texts, start=st.integers(0, 20), length=st.integers(1, 8), holdback=holdbacks)
def test_no_part_of_a_stop_string_leaves(make, text, start, length, holdback):
    tokenizer = make().backend_tokenizer
    text = f"a{text}."
    stop = text[start % len(text) :][:length]
    transcript, released = written(tokenizer, encode(tokenizer, text), stop=["never", stop], holdback=holdback)
    assert transcript.stopped
    assert transcript.text == text.partition(stop)[0]
    assert transcript.text.startswith(released)
