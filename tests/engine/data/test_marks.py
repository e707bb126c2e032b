"""No key that says what to learn is ignored."""

import re

import pytest

from tests.engine.data.rows import CHATML, Loaded, chatml, refusal, tokenizer_with, turns
from tests.properties import given, st

TRIMMING = tokenizer_with(CHATML.chat_template.replace("message.content", "(message.content | trim)"))


def learned(*messages, tokenizer=CHATML, **data):
    return re.findall("«(.*?)»", "".join(Loaded([{"messages": turns(*messages)}], tokenizer, **data).texts), re.DOTALL)


def part(text, **mark):
    return {"type": "text", "text": text, **mark}


@pytest.mark.parametrize("key", ["weight", "train", "Training", "loss", "lossWeight", "loss_scale"])
@pytest.mark.parametrize("value", [0, False, "false", 0.0])
def test_a_turn_that_is_marked_off_is_context(key, value):
    assert learned("U: q", {"role": "assistant", "content": "b", key: value}, "U: Q", "A: A") == ["A<|im_end|>"]


def test_a_user_turn_that_is_marked_on_is_trained_with_a_note():
    loaded = Loaded([{"messages": turns("S: S", {"role": "user", "content": "Q", "train": True}, "A: A")}])
    assert loaded.texts == [chatml("S: S", "U: Q", "A: A").replace("Q<|im_end|>", "«Q<|im_end|>»")]
    assert "not the assistant's is marked as trained" in loaded.notes


def test_marks_hold_under_train_on_all():
    messages = "S: S", {"role": "user", "content": "q", "weight": 0}, {"role": "assistant", "content": "b", "weight": 0}
    assert learned(*messages, "U: Q", "A: A", train_on="all") == [f"{text}<|im_end|>" for text in "SQA"]


def test_offsets_include_their_end():
    detail = [{"begin_offset": 0, "end_offset": 2, "train": False}, {"begin_offset": 3, "end_offset": 5, "train": True}]
    answer = {"from": "gpt", "value": "no yes no", "train_detail": detail}
    assert learned("U: Q", answer) == ["yes", "<|im_end|>"]


@given(
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=3), st.booleans()), min_size=1, max_size=5), st.booleans()
)
def test_exactly_the_marked_parts_are_trained(pieces, is_users):
    parts = [part(text, train=mark) for text, mark in pieces]
    turn = {"role": "user" if is_users else "assistant", "content": parts}
    found = learned(*([turn] if is_users else ["U: Q", turn, "U: Q"]), "A: Z")
    assert "".join(found).replace("<|im_end|>", "") == "".join(text for text, mark in pieces if mark) + "Z"


def test_pieces_are_found_under_a_template_that_trims():
    assert TRIMMING.chat_template != CHATML.chat_template
    answer = {"role": "assistant", "content": [part("  no ", loss=False), part("yes\n")]}
    assert learned("U: Q", answer, tokenizer=TRIMMING) == ["yes<|im_end|>"]


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        ({"loss_scale": 2}, "its loss_scale is 2"),
        ({"weight": 1, "masked": True}, "contradict"),
        ({"train_detail": [{"begin_offset": 5, "end_offset": 9, "train": True}]}, "pieces of the 1 characters"),
        ({"content": [{"type": "thinking", "thinking": "hm", "train": False}, part("A")]}, "mark the whole turn"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(mark, cause):
    assert cause in refusal([{"messages": turns("U: Q", {"role": "assistant", "content": "A", **mark})}], CHATML)


@pytest.mark.parametrize(
    ("method", "name", "values", "is_refused"),
    [
        ("sft", "weight", [1, 2.5], True),
        ("sft", "Sample Weight", ["0,5", None], True),
        ("dpo", "loss_scale", [2, 3], True),
        ("reward", "margin", [0, 1], True),
        ("sft", "weight", [2, 0, "2.0"], False),
        ("sft", "weight", [1, None, True], False),
        ("sft", "weight", ["2 kg", "3 kg"], False),
        ("sft", "margin", [1, 2], False),
        ("reward", "margin", [3, 3], False),
    ],
)
def test_rows_that_differ_in_a_weight_or_a_margin_are_refused(method, name, values, is_refused):
    answers = {"completion": "A"} if method == "sft" else {"chosen": "A", "rejected": "B"}
    rows = [{"prompt": f"Q{at}", **answers, name: value} for at, value in enumerate(values)]
    if is_refused:
        found = refusal(rows, method=method, bad_rows="skip")
        assert "rows.jsonl:2" in found and "data.row_weights: ignore" in found
    loaded = Loaded(rows, method=method, row_weights="ignore" if is_refused else "error")
    assert len(loaded.rows) == 2 + (values[-1] is True)


def test_a_rows_weight_leaves_it_out_or_is_said_not_to_count():
    rows = [{"messages": turns("U: Q", f"A: {weight}"), "weight": weight} for weight in (1, 0, 2.5)]
    loaded = Loaded(rows, row_weights="ignore")
    assert loaded.texts == [chatml("U: Q", "A: 1"), chatml("U: Q", "A: 2.5")]
    assert "1 of 3 rows were left out because they are marked" in loaded.notes
    assert "In 1 of 3 rows the column `weight` is not followed" in loaded.notes


def test_unknown_keys_are_counted():
    rows = [{"messages": turns("U: Q", {"role": "assistant", "content": [part("A", tone="dry")], "skip": True})}] * 2
    notes = Loaded([*rows, {"messages": turns("U: Q", "A: A")}]).notes
    assert "In 2 of 3 rows a message has the key `skip`, which is not used (first: " in notes
    assert "In 2 of 3 rows a part has the key `tone`" in notes


def test_a_mark_in_the_prompt_is_said_not_to_count():
    loaded = Loaded([{"prompt": [{"role": "user", "content": "Q", "weight": 1}], "completion": "A"}])
    assert loaded.texts == [chatml("U: Q", "A: A")] and "a prompt is only context" in loaded.notes
