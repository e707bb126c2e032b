"""Each shape of row is detected, and supervises what the manual says."""

import json
import re

import pyarrow.parquet
import pytest
import yaml

from tests.engine.data.rows import CHATML, NO_TEMPLATE, Loaded, chatml, refusal, turns
from tests.properties import given, st

QA = chatml("U: Q", "A: A")
TOOL = {"name": "order", "description": "Orders.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]


def call(arguments, **message):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "order", "arguments": arguments}}], **message}


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("U: Q", "A: A")}, QA),
        ({"Messages": [{"Role": "USER", "Content": "Q"}, {"role": "Assistant", "content": "A"}]}, QA),
        ({"messages": json.dumps(turns("U: Q", "A: A"))}, QA),
        ({"id": 1, "conversations": sharegpt(("human", "Q"), ("GPT", "A"))}, QA),
        ({"prompt": "Q", "completion": "A"}, QA),
        ({"question": "Q", "answer": "A", "source": "x"}, QA),
        ({"input": "Q", "output": "A"}, QA),
        ({"instruction": "Q", "response": "A"}, QA),
        ({"instruction": "Q", "input": "", "output": "A"}, QA),
        ({"instruction": "Do", "input": "it", "output": "A"}, chatml("U: Do\n\nit", "A: A")),
        (
            {"instruction": "Q", "output": "A", "history": [["q", "b"]], "system": "S"},
            chatml("S: S", "U: q", "a: b", "U: Q", "A: A"),
        ),
        (
            {"prompt": turns("U: q", "A: b", "U: Q"), "completion": turns("A: A")},
            chatml("U: q", "a: b", "U: Q", "A: A"),
        ),
        ({"prompt": "Q", "completion": turns("A: A", "U: q", "A: B")}, chatml("U: Q", "A: A", "U: q", "A: B")),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, *turns("A: A")]}, QA),
        (
            {"messages": turns("U: q", {"role": "assistant", "content": "b", "weight": 0}, "U: Q", "A: A")},
            chatml("U: q", "a: b", "U: Q", "A: A"),
        ),
        ({"messages": turns({"role": "developer", "content": "S"}, "U: Q", "A: A")}, chatml("S: S", "U: Q", "A: A")),
        ({"text": "abc", "url": "x"}, "a«bc<|im_end|>»"),
        ({"text": "abc<|im_end|>"}, "a«bc<|im_end|>»"),
    ],
)
def test_shapes(row, expected):
    assert Loaded([row]).texts == [expected]


def test_each_row_is_read_on_its_own_and_the_mappings_are_reported():
    loaded = Loaded([{"question": "Q", "answer": "A", "id": 1}, {"messages": turns("U: Q", "A: A")}])
    assert loaded.texts == [QA, QA]
    assert loaded.report.mappings == {
        "prompt <- question, completion <- answer (unused: id)": 1,
        "messages <- messages": 1,
    }


def test_columns_by_name_or_as_text():
    row = {"Title": "T", "body": "{title}", "kind": 7}
    columns = {"prompt": "{title}: {body} {{x}}", "completion": '{"kind": {kind}}'}
    assert Loaded([row], columns=columns).texts == [chatml("U: T: {title} {x}", 'A: {"kind": 7}')]
    assert Loaded([{"body": "Q", "answer": "A"}], columns={"prompt": "body"}).texts == [QA]
    assert "did you mean `body`" in refusal([row], columns={"prompt": "{bdy}!", "completion": "kind"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Q", "category": "A"}, [QA]),
        ({"id": "1", "text": "Q", "label": "A", "lang": "en"}, [QA]),
        ({"prompt": "Q", "text": "A"}, [QA]),
        ({"english phrase": "Q", "no: french": "A"}, [QA]),
        ({"question": "Q", "answer": "A", "solution": "B"}, [QA]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "output": "C"}, [QA, chatml("U: Q", "A: B")]),
        ({"prompt": "Q", "completion": "A", "label": False}, [QA]),
    ],
)
def test_a_doubtful_table_stops_and_offers_lines_that_work(row, expected):
    message = refusal([row], bad_rows="skip")
    offered = yaml.safe_load(re.search(r"^ *((columns|method): .*)$", message, re.MULTILINE)[1])
    assert Loaded([row], **offered).texts == expected


def test_the_system_prompt_goes_only_to_rows_without_one():
    rows = [{"messages": turns("S: Own", "U: Q", "A: A")}, {"prompt": "Q", "completion": "A", "system": ""}]
    assert Loaded(rows, system="Usual").texts == [chatml(f"S: {system}", "U: Q", "A: A") for system in ("Own", "Usual")]


def test_a_system_prompt_that_plain_text_cannot_take_is_said_to_be_unused():
    loaded = Loaded([{"text": "abc"}], system="Usual")
    assert loaded.texts == ["a«bc<|im_end|>»"]
    assert "`data.system` is not added" in loaded.notes


def test_each_source_has_its_own_settings():
    Loaded([{"a": "Q", "b": "A"}], columns={"text": "a"})
    sources = [
        {"path": "rows.jsonl", "system": "S"},
        {"path": "rows.jsonl", "columns": {"prompt": "b", "completion": "a"}, "chat": False},
    ]
    assert Loaded(sources, columns={"prompt": "a", "completion": "b"}).texts == [
        chatml("S: S", "U: Q", "A: A"),
        "A«Q<|im_end|>»",
    ]


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", chatml("U: q", "A: b", "U: Q", "A: A")),
        ("last_turn", chatml("U: q", "a: b", "U: Q", "A: A")),
        ("all", "<|im_start|>«" + chatml("U: q", "a: b", "U: Q", "a: A").removeprefix("<|im_start|>") + "»"),
    ],
)
def test_train_on(train_on, expected):
    assert Loaded([{"messages": turns("U: q", "A: b", "U: Q", "A: A")}], train_on=train_on).texts == [expected]


def test_without_a_template_strings_train_as_they_are_and_chats_are_refused():
    assert Loaded([{"prompt": "Q: ", "completion": "A"}], NO_TEMPLATE).texts == ["Q: «A<|im_end|>»"]
    assert "chat_template: chatml" in refusal([{"messages": turns("U: Q", "A: A")}], NO_TEMPLATE)
    assert "data.chat" in refusal([{"prompt": "Q", "completion": "A"}], NO_TEMPLATE, chat=True)


def test_tool_arguments_keep_their_types_in_json_and_in_parquet():
    sizes = ['"large"', "3", "2.5"]
    rows = [{"messages": turns("U: Q", call({"size": json.loads(size)}))} for size in sizes]
    assert [re.search(r'"size": (.*?)}', text)[1] for text in Loaded(rows, CHATML).texts] == sizes
    rows = [{"messages": turns("U: Q", call({name: 3}))} for name in ("size", "count")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert Loaded("rows.parquet", CHATML).texts == Loaded(rows, CHATML).texts


def test_every_spelling_of_a_tool_call_gives_the_same_tokens():
    arguments = {"size": "é"}
    written = {"name": "order", "arguments": arguments}
    rows = [
        {"messages": turns("U: Q", call(arguments, content=""), "T: done", "A: A"), "tools": TOOLS},
        {
            "messages": turns("U: Q", call(json.dumps(arguments), content=None), "T: done", "A: A"),
            "tools": json.dumps(TOOLS),
        },
        {
            "messages": turns(
                "U: Q", {"role": "assistant", "function_call": written}, {"role": "function", "content": "done"}, "A: A"
            ),
            "functions": [TOOL],
        },
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(written)), ("observation", "done"), ("gpt", "A")
            ),
            "tools": [TOOL],
        },
    ]
    first, *others = Loaded(rows, CHATML).texts
    assert others == [first] * 3
    assert "Orders." in first
    assert re.findall("«(.*?)»", first, re.DOTALL) == [
        '<tool_call>\n{"name": "order", "arguments": {"size": "é"}}\n</tool_call><|im_end|>',
        "A<|im_end|>",
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_supervised(key):
    row = {"messages": turns("U: Q", {"role": "assistant", "content": "A", key: "hm"})}
    assert Loaded([row], CHATML).texts == [chatml("U: Q", "A: <think>\nhm\n</think>\n\nA")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": turns("U: Q", "A: A"), "tools": TOOLS}, "drop the list of tools"),
        ({"messages": turns("U: Q", call({}))}, "drop the tool call of message 2"),
        ({"messages": turns("U: Q", {"role": "assistant", "content": "A", "reasoning": "hm"})}, "drop the reasoning"),
        ({"messages": turns("U: Q")}, "no assistant turn"),
        ({"messages": turns("U: Q", "A:  ")}, "turn is empty"),
        ({"messages": turns("U: Q", {"role": "asistant", "content": "A"})}, "did you mean `assistant`"),
        ({"messages": turns("U: Q", {"role": "assistant", "content": "A", "weight": 0.5})}, "weight is 0.5"),
        ({"messages": turns("U: Q", call("{size"))}, "in `arguments`, this is not valid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, *turns("A: A")]}, "has no picture"),
        ({"prompt": "Q", "completion": "A", "images": ["cat.png"]}, "the model takes only text"),
        ({"prompt": "Q", "completion": "A", "audio": "cat.wav"}, "holds media"),
        (
            {"messages": turns("U: Where?", "A: <bbox>"), "objects": {"bbox": [[1, 2, 3, 4]]}},
            "`<bbox>` is to be filled",
        ),
        ({"messages": turns("U: Q", "A: A"), "chat_template_kwargs": {"think": False}}, '{"think": false}'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not aligned"),
        ({"input_ids": [1, 9999]}, "ids from 0 to 257"),
        ({"input_ids": [1, 2], "seq_lengths": [3]}, "does not add up"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "nothing to learn"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "in the middle of the row"),
        ({"input_ids": [1, 2, 3], "other_mask": [1, 1, 0]}, "`other_mask` would be ignored"),
    ],
)
def test_a_row_that_would_be_trained_wrongly_is_refused(row, cause):
    assert cause in refusal([row])


def test_a_rejected_side_with_a_prompt_of_its_own_is_refused():
    row = {"messages": turns("U: Q", "A: A"), "rejected_response": "B"}
    assert "must share its prompt" in refusal([row | {"rejected_images": ["cat.png"]}], method="dpo")
    assert len(Loaded([row | {"rejected_images": [], "objects": {"ref": ["cat"]}}], method="dpo").texts) == 2


@given(st.text(min_size=1).filter(str.strip), st.sampled_from(["7", "007", "", "NaN", '[1, "a"]', 'a "b"']))
def test_a_cell_is_escaped_where_a_template_puts_it_in_json(name, value):
    template = 'Say "{name}" [{value}] ```{"name": "The {name}", "values": [{value}]}```'
    columns = {"prompt": "question", "completion": template}
    (text,) = Loaded([{"question": "Q", "name": name, "value": value}], columns=columns, json_as_text=True).texts
    before, _, written = text.rpartition('```{"name": "The ')
    assert before.endswith(f'Say "{name}" [{value}] ')
    wanted = {"7": 7, "": None, '[1, "a"]': [1, "a"]}.get(value, value)
    assert json.loads('{"name": "The ' + written.rpartition("```")[0]) == {"name": f"The {name}", "values": [wanted]}


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"attention_mask": [1, 1, 1, 0]}, [[-100, 6, 7]]),
        ({"attention_mask": [0, 1, 1, 1]}, [[-100, 7, 8]]),
        ({"attention_mask": [1, 1, 2, 2]}, [[-100, 6], [-100, 8]]),
        ({"position_ids": [0, 1, 0, 1]}, [[-100, 6], [-100, 8]]),
        ({"completion_mask": [0, 0, 1, 1]}, [[-100, -100, 7, 8]]),
        ({"assistant_masks": [0, 1, 1, 0], "labels": [5, -100, 7, 8]}, [[-100, -100, 7, -100]]),
    ],
)
def test_the_masks_and_positions_of_tokenized_rows_are_followed(columns, labels):
    assert [example.labels for example in Loaded([{"input_ids": [5, 6, 7, 8], **columns}]).examples] == labels


def test_tokenized_rows_with_labels_and_documents():
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, -100, 9], "seq_lengths": [2, 3]}
    loaded = Loaded([row, {"input_ids": [1, 2]}])
    assert len(loaded.rows) == 2
    assert [example.labels for example in loaded.examples] == [[-100, 6], [-100, -100, 9], [-100, 2]]


def test_a_long_document_is_split_with_one_token_of_overlap():
    assert Loaded([{"text": "abcdefgh"}], max_length=4).texts == ["a«bcd»", "d«efg»", "g«h<|im_end|>»"]
    assert Loaded([{"text": "abcdef"}], max_length=4).texts == ["a«bcd»", "d«ef<|im_end|>»"]


def test_overflow():
    rows = [
        {"prompt": prompt, "completion": answer} for prompt, answer in (("ab", "c"), ("ab", "cdefg"), ("abcdefg", "h"))
    ]
    message = refusal(rows, NO_TEMPLATE, max_length=5, bad_rows="skip")
    assert all(part in message for part in ("rows.jsonl:2: the row has 8 tokens", "data.overflow", "2 of 3 rows"))
    dropped, cut = (Loaded(rows, NO_TEMPLATE, max_length=5, overflow=overflow) for overflow in ("drop", "truncate"))
    assert (dropped.texts, dropped.report.left_out) == (["ab«c<|im_end|>»"], 2)
    assert (cut.texts[1:], cut.report.cut, cut.report.left_out) == (["ab«cde»"], 1, 1)
    assert "cuts off their whole answer" in cut.notes
    assert "cuts off their whole answer" in refusal(rows[2:], NO_TEMPLATE, max_length=5, overflow="truncate")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": turns("U: Q"), "chosen": turns("A: A"), "rejected": turns("A: B")},
        {"chosen": turns("U: Q", "A: A"), "rejected": turns("U: Q", "A: B")},
        {"prompt": "Q", "chosen": turns("U: Q", "A: A"), "rejected": turns("U: Q", "A: B")},
        {
            "conversations": sharegpt(("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_preference_pairs(row):
    loaded = Loaded([row], method="dpo")
    assert (len(loaded.rows), loaded.texts) == (1, [QA, chatml("U: Q", "A: B")])


def test_pairs_that_do_not_differ_are_left_out_and_counted():
    rows = [
        {"prompt": "Q", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in ("AB", "AA", ("longer A", "longer B"))
    ]
    loaded = Loaded(rows, NO_TEMPLATE, "dpo", max_length=5, overflow="truncate")
    assert (len(loaded.rows), loaded.report.left_out) == (1, 2)
    assert "1 of 3 rows were left out because their chosen and rejected sides are equal" in loaded.notes
    assert "first differ beyond 5 tokens" in loaded.notes


def test_labelled_completions():
    rows = [{"prompt": "Q", "completion": "A", "label": label} for label in ("true", "FALSE", "0", 1, "maybe")]
    assert "rows.jsonl:5: the label 'maybe'" in refusal(rows, method="kto")
    assert Loaded(rows[:4], method="kto").rows.column("labels").tolist() == [1, 0, 0, 1]


def test_a_grpo_row_needs_only_a_prompt():
    rows = [{"question": "Q", "answer": "A"}, {"messages": turns("U: Q")}]
    assert Loaded(rows, method="grpo").texts == [chatml("U: Q") + "<|im_start|>assistant\n"] * 2
