from collections import Counter

import pytest

from ft.engine.data.schedule import Schedule
from ft.recipes.schema import Train
from tests.engine.data.rows import Loaded
from tests.support import write_jsonl

ROWS = [{"input_ids": [index] * (2 + index)} for index in range(10)]


def steps(rows=None, **train):
    schedule = Schedule(rows or Loaded(ROWS).rows, Train(**train))
    found = [[int(example.tokens[0]) for example in step.examples] for step in schedule]
    assert len(found) == len(schedule)
    return found


def test_file_order_with_a_short_last_step_in_each_epoch():
    assert steps(batch_size=4, epochs=2, shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2


def test_shuffling_is_seeded_and_differs_by_epoch():
    first, second = steps(batch_size=10, epochs=2)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps(batch_size=10) == [first] != steps(batch_size=10, seed=1)


@pytest.mark.parametrize(
    ("train", "count"), [({"epochs": 1.5}, 8), ({"epochs": 0.01}, 1), ({"epochs": 1, "max_steps": 12}, 12)]
)
def test_the_number_of_steps(train, count):
    assert len(steps(batch_size=2, **train)) == count


def test_batch_tokens_fills_steps_with_whole_rows():
    assert steps(batch_tokens=10, shuffle=False) == [[0, 1, 2], [3], [4], [5], [6], [7], [8], [9]]


def test_weights_repeat_rows_and_fractions_take_turns():
    sources = [
        {"path": write_jsonl("a.jsonl", ROWS[:2]), "weight": 3},
        {"path": write_jsonl("b.jsonl", ROWS[2:]), "weight": 0.25},
    ]
    epochs = steps(Loaded(sources).rows, batch_size=100, epochs=4)
    assert [len(epoch) for epoch in epochs] == [8] * 4
    assert Counter(row for epoch in epochs for row in epoch) == {0: 12, 1: 12, **dict.fromkeys(range(2, 10), 1)}
