"""The figures that a user decides by: labels, intervals, their own metric, other steps and prompts, and tasks."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from ft.engine.store.run import StoredRun
from ft.tools.evaluate.figures import Outcome, Repeats, all_figures, differences, score_outcome
from ft.tools.evaluate.intervals import differs_in_hits, share_interval
from ft.tools.evaluate.labels import describe_labels, macro_f1
from ft.tools.evaluate.shown import notable_answers, verdicts
from tests.shipping import asking, command, evaluation, plain_answer, refusal, ticket_data, write_csv
from tests.support import Run, write_jsonl

MISLABELLED = [("pay 31", "bills"), ("pay 32", "bills"), ("pay 33", "post"), ("box 31", "post")]


def test_wilsons_interval_and_mcnemars_test_give_the_textbook_values():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    splits = [(5, 0), (6, 0), (8, 1), (7, 1), (0, 0), (520, 480), (440, 560)]
    found = [differs_in_hits([True] * a + [False] * b, [False] * a + [True] * b, np.arange(a + b)) for a, b in splits]
    assert found == [False, True, True, False, False, False, True]


def test_each_labels_figures():
    found = describe_labels(list("aaabbc"), list("aabbba"), [0.99, 0.9, 0.6, 0.9, 0.95, 0.4])
    figures = {name: (x["rows"], x["precision"], x["recall"], x["f1"]) for name, x in found["classes"].items()}
    assert figures == {"a": (3, 2 / 3, 2 / 3, 2 / 3), "b": (2, 2 / 3, 1, 0.8), "c": (1, None, 0, 0)}
    assert found["confusions"] == [{"expected": x, "predicted": y, "rows": 1} for x, y in ("ab", "ca")]
    assert [(x["rows"], x["accuracy"]) for x in found["confidence"][:3]] == [(6, 4 / 6), (5, 0.8), (4, 1)]
    assert macro_f1(np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 1, 0])) == pytest.approx((2 / 3 + 0.8) / 3)


def test_an_interval_holds_the_truth_and_equal_models_are_seldom_told_apart(sorter):
    recipe, random, held, told = StoredRun.open(sorter.folder).recipe, np.random.RandomState(0), 0, 0
    for _ in range(40):
        outcomes = [Outcome(marks=[{"reward": x} for x in random.normal(1, 1, 60)]) for _ in range(2)]
        one, other = (score_outcome(recipe, each, each, []) for each in outcomes)
        held += one.intervals["reward"][0] < 1 < one.intervals["reward"][1]
        told += differences(one, other)["reward"]["is_clear"]
    assert held >= 35 and told <= 5


@pytest.mark.parametrize("prompts", [4, 12])
def test_repeating_the_rows_makes_no_figure_surer(prompts):
    random = np.random.RandomState(0)
    marks = [[{"reward": x, "label_accuracy": x > 0} for x in random.normal(mean, 1, prompts)] for mean in (0, 0.5)]
    truths = list("ab" * (prompts // 2))
    labels = [(x, 0.9) for x in random.permutation(truths)]

    def figures(times):
        repeats = Repeats(questions=np.tile(np.arange(prompts), times))
        outcomes = [Outcome(marks=each * times, labels=labels * times, repeats=repeats) for each in marks]
        return all_figures(None, dict(zip(("base", "tuned"), outcomes, strict=True)), truths * times)

    once = figures(1)
    often = figures(30)
    assert often["intervals"]["tuned"] == {name: pytest.approx(x) for name, x in once["intervals"]["tuned"].items()}
    for name, each in once["differences"]["tuned"].items():
        assert often["differences"]["tuned"][name]["is_clear"] == each["is_clear"]
    recalls = [each["labels"]["tuned"]["classes"]["a"]["intervals"]["recall"] for each in (once, often)]
    assert recalls[0] == pytest.approx(recalls[1])


def test_a_perfect_score_on_few_rows_is_not_called_certain(sorter):
    truths = list("ab" * 4)
    outcome = Outcome(marks=[{"label_accuracy": True, "metrics/own": 1.0}] * 8, labels=[(x, 0.9) for x in truths])
    intervals = score_outcome(StoredRun.open(sorter.folder).recipe, outcome, outcome, truths).intervals
    assert intervals["macro_f1"] == intervals["metrics/own"] == pytest.approx((0.676, 1), abs=1e-3)


def test_a_classification_gets_its_labels_figures_and_a_verdict(moved):
    tickets = [(ticket + digit, team) for digit in "234" for ticket, team in MISLABELLED]
    rows = write_csv("new.csv", ("ticket", "team"), tickets)
    Path("own.py").write_text(
        "def same_length(answer, expected, ticket):\n"
        "    return len(answer) == len(expected) if '1' in ticket else None\n"
        "def echo(completions, team, **_):\n    return [len(x) for x in team]\n"
    )
    summary = evaluation(moved, "--data", rows, "--metric", "own.py:same_length", "--metric", "own.py:echo")
    tuned, labels = summary["tuned"], summary["labels"]["tuned"]
    assert (tuned["label_accuracy"], tuned["metrics/same_length"], tuned["metrics/echo"]) == (0.75, 1, 4.5)
    assert labels["confusions"] == [{"expected": "post", "predicted": "bills", "rows": 3}]
    assert set(summary["intervals"]["tuned"]) == {name for name, value in tuned.items() if value is not None}
    assert all(low <= tuned[name] <= high for name, (low, high) in summary["intervals"]["tuned"].items())
    assert (
        "is better in loss, exact match" in verdicts(summary)[0]
        and "metrics/echo these rows cannot" in verdicts(summary)[0]
    )
    command("report", moved)
    page = (moved / "report.html").read_text()
    assert (
        all(part in page for part in ("commonest confusions", "75.0% (47 to 91)", "pay 33")) and ">changed<" not in page
    )
    shown = command("eval", moved, "--data", rows, "--limit", 2).output
    assert "cannot be told apart" in shown and "If only confident answers are kept" in shown


def test_a_faulty_metric_is_named_with_its_row(moved):
    Path("own.py").write_text("def odd(answer, expected):\n    return answer\n")
    assert (
        "tickets.csv:" in (message := refusal("eval", moved, "--metric", "own.py:odd")) and "`odd` returned" in message
    )
    assert "no function `even`" in refusal("eval", moved, "--metric", "own.py:even")
    assert "file.py:function" in refusal("eval", moved, "--metric", "odd")


def test_an_answer_that_stays_wrong_is_not_called_changed():
    def line(base, tuned, **more):
        return {"base": {"answer": "x", "exact_match": base}, "tuned": {"answer": "y", "exact_match": tuned, **more}}

    lines = [line(False, True), line(True, False), line(False, False, label="y"), line(False, False)]
    assert [kind for kind, _ in notable_answers(lines, 9)] == ["better", "worse", "wrong", "no match"]


def test_a_checkpoint_and_another_system_prompt_are_saved_beside_the_usual_evaluation(tiny):
    run = Run(tiny(), data=ticket_data("."), train={"max_steps": 2, "save_every": 1, "eval_every": 1})
    options = "run", "--max-new-tokens", 3
    early, bare = evaluation(*options, "--checkpoint", 1), evaluation(*options, "--system", "")
    assert early["tuned"]["loss"] == pytest.approx(run.evaluations[1]["eval_loss"], rel=1e-4)
    line = json.loads(Path(bare["saved"]).read_text().splitlines()[0])
    assert line["prompt"] == asking(line["prompt"][0]["content"], None)
    assert line["tuned"]["answer"] == plain_answer(run.model, line["prompt"], 3)
    assert bare["tuned"]["loss"] != pytest.approx(evaluation(*options)["tuned"]["loss"], rel=1e-4)
    assert len(StoredRun.open(run.folder).evaluations()) == 3
    assert "--checkpoint" in refusal("eval", "run", "--checkpoint", 7)


def test_a_merged_export_is_scored_by_plain_transformers_with_its_default_system_prompt(moved):
    command("export", moved, "--out", "merged", "--no-check")
    summary = evaluation(moved, "--export", "merged")
    assert summary["export"]["exact_match"] == summary["tuned"]["exact_match"] == 1
    assert summary["export"]["loss"] == pytest.approx(summary["tuned"]["loss"], abs=1e-4)
    assert plain_answer("merged", asking("pay 3", None)) == "bills"
    Path("merged/chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert "worse in exact match" in verdicts(evaluation(moved, "--export", "merged"))[1]
    assert "not one export" in refusal("eval", moved, "--export", ".")


def test_tasks_go_through_the_harness(moved):
    pytest.importorskip("lm_eval")
    prompt = "<|im_start|>system\nSort it.<|im_end|>\n<|im_start|>user\n{} 1<|im_end|>\n<|im_start|>assistant\n"
    rows = write_jsonl(
        "task.jsonl", [{"text": prompt.format(x), "label": at} for at, x in enumerate(("pay", "box"))] * 4
    )
    task = {
        "task": "sorting",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path(rows).absolute())}},
    }
    task |= {
        "test_split": "test",
        "output_type": "multiple_choice",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    task |= {"doc_to_text": "text", "doc_to_target": "label", "doc_to_choice": ["bills", "post"]}
    Path("sorting.yaml").write_text(yaml.safe_dump(task))
    summary = evaluation(moved, "--tasks", "sorting.yaml")
    assert (summary["base"]["tasks/sorting/acc"], summary["tuned"]["tasks/sorting/acc"]) == (0.5, 1)
    assert summary["differences"]["tuned"]["tasks/sorting/acc"]["is_clear"]
