"""The task that a run finds in its training rows."""

import json

import pytest

from ft.engine.core.task import Task
from ft.engine.data.tasks import find_task
from tests.engine.data.rows import NO_TEMPLATE, Loaded, refusal, turns
from tests.support import write_jsonl

ADDRESSES = [f"{number} Elm Street" for number in range(60)]
LABELS = ["yes", "no"] * 20


def task_of(rows, notices=None, **options):
    loaded = Loaded(rows, **options)
    return find_task(Task(), loaded.recipe, loaded.corpus, (notices if notices is not None else []).append)


def answering(answers):
    return [{"prompt": f"Q{number}", "completion": answer} for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        (answering(LABELS), 2),
        (answering([*LABELS, "rare"]), 3),
        (answering(["yes", "no"]) * 2, 2),
        (answering(ADDRESSES[:30] * 2), 30),
        (answering([str(number % 256) for number in range(512)]), 256),
        (answering([str(number % 257) for number in range(514)]), 0),
        (answering(ADDRESSES + ["none"] * 40), 0),
        (answering(ADDRESSES) * 3, 0),
        (answering(["yes"] * 9), 0),
        (answering(["yes", "no"]), 0),
        (answering([json.dumps({"size": number % 3}) for number in range(30)]), 0),
        (answering([f'```json\n{{"size": {number % 3}}}\n```' for number in range(30)]), 0),
    ],
)
def test_answers_are_a_closed_set_only_where_an_unseen_one_is_unlikely(rows, count):
    assert len(task_of(rows).choices) == count


def test_a_prompt_with_several_pairs_counts_once():
    pairs = [{"prompt": f"Q{x}", "chosen": x, "rejected": str(other)} for x in ADDRESSES for other in range(5)]
    assert task_of(pairs, method="dpo").choices == []


def test_an_answer_of_held_out_rows_is_no_choice():
    held_out = Loaded(answering(LABELS), eval=0.2).corpus.eval.numbers
    rows = answering(["secret" if number in held_out else label for number, label in enumerate(LABELS)])
    assert task_of(rows, eval=0.2).choices == ["no", "yes"]
    assert task_of(answering(LABELS), eval=str(write_jsonl("test.jsonl", rows))).choices == ["no", "yes"]


def test_the_recipe_can_name_the_choices_or_turn_them_off():
    rows = answering([" good", " good", "good", " bad", " odd"])
    notices = []
    assert task_of(rows, notices, choices=["good", "bad", "unseen"]).choices == [" good", " bad", "unseen"]
    assert "such as 'odd'" in notices[0].text
    assert task_of(answering(LABELS), choices="off").choices == task_of(answering(LABELS), choices=False).choices == []
    assert "listed twice" in refusal(rows, choices=["a", "a "])
    assert "writes no answer" in refusal(rows, method="reward", choices=["a", "b"])


def test_a_system_prompt_counts_only_if_every_row_has_it():
    rows = [{"messages": turns("S: Sort.", "U: a", "A: b")}] * 2001
    assert task_of(rows).system == "Sort."
    assert task_of([*rows, {"messages": turns("S: Count.", "U: a", "A: b")}], system="Other.").system == "Other."
    plain = task_of([{"system": "Sort.", "prompt": "a", "completion": "b"}], tokenizer=NO_TEMPLATE)
    assert (plain.is_chat, plain.system) == (False, "Sort.")
    assert task_of([{"text": "Words."}], system="Unused.").system is None


def test_the_columns_are_those_that_rows_filled():
    rows = [{"Instruction": "a", "input": text, "output": "c", "system": "", "id": 1} for text in ("b", "")]
    plain = {"prompt": "Instruction", "completion": "output"}
    assert task_of(rows).columns == [plain | {"context": "input"}, plain]
