import math
from pathlib import Path

import numpy as np
import pytest
import torch

from ft import UserError
from ft.engine.methods.rewards.built_in import BUILT_IN
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.rollout import Rollout
from ft.recipes.methods import BUILT_IN_REWARDS, Reward
from tests.engine.data.test_round_trip import renderer_for, written_for

ATTEMPTS = [Rollout(f"rows.csv:{line}", "Q", {"answer": answer}, "7", [1]) for line, answer in ((2, "7"), (3, "none"))]


def scores(name, attempts=ATTEMPTS, **args):
    return Rewards([Reward(name=name, args=args)])(attempts, {})[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "args", "text", "row", "expected"),
    [
        ("exact_match", {}, " 007\n", {"Answer": "007"}, 1),
        ("exact_match", {}, "7", {"answer": "007"}, 0),
        ("exact_match", {"column": "gold"}, "7", {"gold": 7, "answer": "8"}, 1),
        ("final_number", {}, "3 boxes make $1,200.00.", {"answer": "3 * 400 = 1200\n#### 1200"}, 1),
        ("final_number", {}, "so 10-4", {"answer": "-4"}, 0),
        ("final_number", {}, "it is -4", {"answer": -4}, 1),
        ("final_number", {}, "about .5", {"answer": "0.50"}, 1),
        ("final_number", {}, "it is \u22124", {"answer": "4"}, 0),
        ("final_number", {}, "it is \u22124", {"answer": "-4"}, 1),
        ("final_number", {}, "pages 3\u20134", {"answer": "4"}, 1),
        ("final_number", {}, "উত্তর \u09ea\u09e8", {"answer": "42"}, 1),
        ("final_number", {}, "\u0663\u066b\u0665", {"answer": "3.5"}, 1),
        ("final_number", {}, "\uff0d\uff11\uff12", {"answer": "-12"}, 1),
        ("final_number", {}, "12,34,567", {"answer": "1{,}234{,}567"}, 1),
        ("final_number", {}, "no idea", {"answer": "4"}, 0),
        ("final_number", {}, "4", {"answer": "unknown"}, math.nan),
        ("regex", {"pattern": "<a>.*</a>$"}, "x <a>\n</a>", {}, 1),
        ("regex", {"pattern": "^a"}, "ba", {}, 0),
        ("valid_json", {}, ' {"a": [1]} ', {}, 1),
        ("valid_json", {}, '{"a": NaN}', {}, 0),
        ("valid_json", {}, "[" * 100_000, {}, 0),
        ("length", {"target": 50}, "x" * 20, {}, -0.3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_rewards(name, args, text, row, expected):
    assert scores(name, [Rollout("", "", row, text, [])], **args) == pytest.approx([expected], nan_ok=True)


def test_rewards_that_compare_get_the_answer_and_the_others_all_the_text():
    renderer = renderer_for("gptoss")
    prompt, written = written_for(renderer, {"content": "[4]", "reasoning_content": "Not 5."})
    rollout = Rollout.of(renderer, "", {"prompt": "Q", "columns": {"answer": "[4]"}}, prompt, [10**6, *written])
    assert rollout.text == rollout.completion == "analysisNot 5.assistantfinal[4]"
    assert [scores(name, [rollout]) for name in ("exact_match", "final_number", "valid_json")] == [[1]] * 3
    assert (scores("regex", [rollout], pattern="Not 5"), scores("length", [rollout])) == ([1], [-0.31])
    cut = Rollout.of(renderer, "", {"prompt": "Q", "columns": {"answer": "5"}}, prompt, written[:-16])
    assert "Not 5" in cut.text and scores("final_number", [cut]) == [0]


def test_the_schema_knows_every_built_in():
    assert (*BUILT_IN, "model", "judge") == BUILT_IN_REWARDS


@pytest.mark.parametrize("result", [[1, None], (True, math.nan), np.array([1, np.nan]), torch.tensor([1, torch.nan])])
def test_none_and_nan_leave_a_completion_unscored(result):
    rewards = Rewards([Reward(name=lambda: result, weight=2), Reward(name=lambda: [None, None])])
    assert rewards.total(rewards(ATTEMPTS, {})).tolist() == pytest.approx([2, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [int(each) for each in answer]", r"rows.csv:3: the reward `own` raised ValueError.*own.py:2"),
        ("return [1]", "`own` returned 1 values for 2 completions"),
        ("return 1.0", "`own` returned 1.0 for 2"),
        ("return [1, '1']", "rows.csv:3: the reward `own` returned '1'"),
        ("return [1, float('inf')]", "rows.csv:3: the reward `own` returned inf"),
        ("return [[1], 1]", r"rows.csv:2: the reward `own` returned \[1\]"),
        ("return [1,", r"own.py:2: this file does not load \(SyntaxError"),
    ],
)
def test_a_faulty_reward_is_named_with_the_row(body, message):
    Path("own.py").write_text(f"def own(answer, **others):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        scores(f"{Path('own.py').absolute()}:own")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("regex", {}, "its args are: pattern"),
        ("regex", {"pattern": "("}, "`args` of `regex`"),
        ("exact_match", {"column": "gold"}, "no column `gold`"),
        (lambda completions, solution: [], {}, "(?s)solution.*the columns are: answer"),
    ],
)
def test_what_can_be_known_early_is_refused_early(name, args, message):
    with pytest.raises(UserError, match=message):
        Rewards([Reward(name=name, args=args)]).check(ATTEMPTS)
