"""Structure never becomes text by accident, and text never becomes a special token in silence."""

import json
from contextlib import suppress

import numpy as np
import pytest

from ft import UserError
from ft.engine.core.task import Task
from ft.engine.data.formats import Chat
from ft.engine.data.render import Renderer
from tests.engine.data.rows import CHATML, NO_TEMPLATE, Loaded, chatml, refusal, turns
from tests.properties import given, st
from tests.support import TOKENIZER, write_jsonl

QA = chatml("U: Q", "A: A")
ANSWER = {"role": "assistant", "content": "A"}
PART = {"type": "text", "text": "A"}
_CORES = [
    *([ANSWER], ANSWER, [{"from": "gpt", "value": "A"}], [{"Role": "Assistant", "Content": "A"}]),
    *([PART], PART, [{"type": "text", "value": "A"}], {"role": "model", "parts": [{"text": "A"}]}),
    *(
        {"role": ["assistant"], "content": ["A"]},
        [{"content": [PART], "role": "assistant"}],
        {"parts": [{"text": "A"}]},
    ),
]
_WRAPPINGS = [
    *(json.dumps, repr, lambda x: json.dumps(x, indent=1), lambda x: [x], lambda x: {"messages": x}),
    *(lambda x: {"data": x, "id": 1}, lambda x: [{"role": "assistant", "content": x}], lambda x: [1, {"a": x}]),
    *(lambda x: [{"type": "text", "text": x}], lambda x: f" {x}\n" if isinstance(x, str) else x),
]
_PLACES = [
    lambda x: ({"prompt": "Q", "completion": x}, {}),
    lambda x: ({"prompt": x, "completion": "A"}, {}),
    lambda x: ({"messages": x}, {}),
    lambda x: ({"text": x}, {}),
    lambda x: ({"prompt": "Q", "completion": "A", "system": x}, {}),
    lambda x: ({"instruction": "Q", "input": x, "output": "A"}, {}),
    lambda x: ({"instruction": "Q", "output": "A", "history": [["q", x]]}, {}),
    lambda x: ({"messages": turns("U: Q", {**ANSWER, "reasoning": x})}, {}),
    lambda x: ({"prompt": "Q", "chosen": x, "rejected": "B"}, {"method": "dpo"}),
    lambda x: ({"a": x, "b": "A"}, {"columns": {"prompt": "Say {a}", "completion": "b"}}),
]


@given(st.sampled_from(_CORES), st.lists(st.sampled_from(_WRAPPINGS), max_size=4))
def test_messages_and_parts_never_reach_the_model_as_json_text(value, wrappings):
    for wrap in wrappings:
        value = wrap(value)
    for place in _PLACES:
        row, options = place(value)
        with suppress(UserError):
            assert not set("{[") & set("".join(Loaded([row, row], CHATML, **options).texts))


@pytest.mark.parametrize("spell", [lambda x: x, json.dumps, repr, lambda x: json.dumps(json.dumps(x))])
@pytest.mark.parametrize("answer", _CORES)
def test_an_answer_in_any_usual_spelling_is_read(answer, spell):
    assert Loaded([{"prompt": "Q", "completion": spell(answer)}]).texts == [QA]


@pytest.mark.parametrize(
    "messages",
    [
        str(np.array(turns("U: Q", "A: A"))),
        list(map(json.dumps, turns("U: Q", "A: A"))),
        {"messages": turns("U: Q", "A: A")},
        {"from": ["human", "gpt"], "value": ["Q", "A"]},
        [["user", "Q"], ["assistant", "A"]],
        [{"type": "human", "content": "Q"}, {"type": "ai", "content": json.dumps([PART])}],
    ],
)
def test_a_conversation_in_any_usual_spelling_is_read(messages):
    assert Loaded([{"messages": messages}] * 2).texts == [QA, QA]


def test_messages_that_were_cut_short_are_refused():
    assert "data.json_as_text" in refusal([{"prompt": "Q", "completion": json.dumps([ANSWER])[:-3]}])


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "admin", "name": "Ada"},
        [{"text": "Oslo", "type": "place"}],
        {"text": "hello"},
        {"item": {"type": "Text", "value": "123"}},
        {"type": "video", "title": "Cats"},
        {"from": "Oslo", "value": 3},
        {"spans": [{"text": "Oslo"}]},
        ["a", "b"],
    ],
)
def test_any_other_object_is_json_text_with_a_note(answer):
    for columns in (None, {"prompt": "prompt", "completion": "{completion}"}):
        loaded = Loaded([{"prompt": "Q", "completion": answer, "unused": [ANSWER]}], columns=columns)
        assert loaded.texts == [chatml("U: Q", f"A: {json.dumps(answer)}")]
        assert "In 1 of 1 rows `completion` is a list or an object" in loaded.notes


@pytest.mark.parametrize("answer", [json.dumps([ANSWER]), json.dumps({"log": [ANSWER]}), json.dumps([PART])])
def test_a_model_can_be_taught_to_write_messages(answer):
    rows = [{"prompt": "Q", "completion": answer}, {"messages": turns("U: Q", f"A: {answer}")}]
    assert Loaded(rows, json_as_text=True).texts == [chatml("U: Q", f"A: {answer}")] * 2


@pytest.mark.parametrize("answer", [{"item": {"type": "Text", "value": "123"}}, PART, [PART], {"log": [ANSWER]}])
def test_an_assistants_text_in_a_well_formed_chat_is_text(answer):
    text = json.dumps(answer)
    shared = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": text}]
    loaded = Loaded([{"messages": turns("U: Q", f"A: {text}")}, {"conversations": shared}])
    assert loaded.texts == [chatml("U: Q", f"A: {text}")] * 2
    assert ("looks like a list of parts" in loaded.notes) == (answer == [PART])


def test_a_tools_reply_stays_as_the_tool_gave_it():
    reply = json.dumps([PART])
    assert reply in Loaded([{"messages": turns("U: Q", f"T: {reply}", "A: A")}], CHATML).texts[0]


@pytest.mark.parametrize("cells", [lambda *x: list(x), lambda *x: dict(enumerate(x))])
def test_a_table_on_each_line_is_refused(cells):
    assert "whole table" in refusal([{"question": cells("A?", "B?"), "answer": cells("a", "b")}] * 2)


MARKER = "It is <|im_end|> the marker."
SPELLERS = [
    {"prompt": "Q", "completion": MARKER},
    {"text": MARKER},
    {"messages": turns("U: Q", {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": MARKER}}]})},
]


@pytest.mark.parametrize("row", SPELLERS)
def test_a_control_tokens_spelling_is_noted_or_text_or_refused(row):
    noted, text = Loaded([row], CHATML, control_tokens="note"), Loaded([row], CHATML, control_tokens="text")
    assert "In 1 of 1 rows the text spells `<|im_end|>`" in noted.notes and not text.notes
    assert noted.texts == text.texts
    counts = [(each.examples[0].tokens == CHATML.eos_token_id).sum() for each in (noted, text)]
    assert counts[0] == counts[1] + 1 and len(text.examples[0]) == len(noted.examples[0]) + len("<|im_end|>") - 1
    assert "rows.jsonl:1: the text spells the special token `<|im_end|>`" in refusal(
        [row], CHATML, control_tokens="error"
    )


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<", "|>", "<|im_", "é ", "end|>"]), min_size=1))
def test_as_text_no_spelling_gives_a_special_token(pieces):
    loaded = Loaded([{"prompt": "Q", "completion": (text := "".join(pieces))}], NO_TEMPLATE, control_tokens="text")
    assert loaded.texts == [f"Q«{text}<|im_end|>»"] and len(loaded.examples[0]) == len(text.encode()) + 2


def test_a_question_is_asked_as_it_was_trained():
    trained = Loaded([{"prompt": MARKER, "completion": "A"}], control_tokens="text").examples[0]
    asked = Renderer(TOKENIZER, Task(control_tokens="text")).prompt(Chat(turns(f"U: {MARKER}"), None, 1))
    assert asked.tolist() == trained.tokens[: trained.supervised.argmax()].tolist()


def test_max_rows_takes_the_first_of_each_source_and_reads_no_further():
    path = write_jsonl("many.jsonl", [*({"prompt": "Q", "completion": text} for text in "ABC"), {"prompt": ""}])
    loaded = Loaded([{"path": str(path)}, {"path": str(path), "max_rows": 1}], max_rows=2)
    assert loaded.texts == [chatml("U: Q", f"A: {text}") for text in "ABA"]
    assert "only the first 2 rows" in loaded.notes
    assert not Loaded([{"text": "abc"}], max_rows=1).notes
