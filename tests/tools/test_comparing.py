"""Scores that can be believed: trained rows, `--against`, `--samples`, metrics, and what is saved."""

import json
import math
import re
import shutil
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

import ft
from ft.engine.store.run import StoredRun
from ft.engine.store.sweep import SweepFolder, SweepRecord, Trial
from ft.tools.evaluate import shown
from ft.tools.evaluate.figures import Outcome
from ft.tools.evaluate.intervals import share_interval
from ft.tools.evaluate.metric import load_metrics
from ft.tools.evaluate.sampled import by_question, pass_at, pass_marks
from tests.shipping import LEARNING, TICKETS, command, evaluation, refusal, run_in, ticket_data, write_csv
from tests.support import ROOT, Run, method_blocks, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore")
NEW = [{"ticket": f"{word} {n}", "team": team} for word, team in (("pay", "bills"), ("box", "post")) for n in (21, 22)]
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def rival(tiny, tmp_path_factory):
    """Has another system prompt and pattern, sends all to `post`, and has been trained on `pay 21`."""
    folder = tmp_path_factory.mktemp("rival")
    rows = write_csv(folder / "old.csv", ("ticket", "team"), [(f"pay {n}", "post") for n in (21, 40, 41, 42)])
    data = {"train": rows, "columns": {"prompt": "Is it {ticket}?", "completion": "team"}, "system": "Route."}
    return run_in(folder, tiny("wide"), data=data, train=LEARNING | {"max_steps": 20}, output="old").folder


def test_trained_rows_are_left_out_and_counted(moved):
    held_out = ft.evaluate(moved, **SHORT)
    assert (held_out["rows"], held_out["trained_rows"], held_out["is_held_out"]) == (8, 0, True)
    respelled = [{"ticket": f" {ticket.upper()}", "team": team} for ticket, team in TICKETS]
    mixed = ft.evaluate(moved, data=respelled + NEW, **SHORT)
    assert (mixed["rows"], mixed["trained_rows"], mixed["is_held_out"]) == (12, 32, True)

    scored = {json.loads(x)["prompt"][-1]["content"] for x in Path(held_out["saved"]).read_text().splitlines()}
    seen = write_csv("seen.csv", ("ticket", "team"), [row for row in TICKETS if row[0] not in scored][:3])
    warning = "not held out: the model was trained on all of them"
    assert warning in command("eval", moved, "--data", seen, "--max-new-tokens", 1).stdout
    stored = StoredRun.open(moved).evaluations()["seen"]
    assert (stored["rows"], stored["trained_rows"], stored["is_held_out"]) == (3, 3, False)
    command("report", moved)
    folder = ft.export(moved, check=False)
    assert warning in (moved / "report.html").read_text() and warning in (folder / "README.md").read_text()
    exported = ft.evaluate(folder, data=[{"prompt": x, "completion": y} for x, y in TICKETS], max_new_tokens=1)
    assert (exported["base"], exported["rows"], exported["trained_rows"]) == (None, 8, 32)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(texts)]}


def test_an_earlier_turn_of_a_trained_chat_is_not_asked_and_a_run_that_did_not_help_says_so(tiny):
    trained = [chat("Add 1", "2", "3 more", "5", "Stop", "Yes"), chat("Hi", "Hello", "Bye", "Bye")]
    trained[1]["messages"][1]["weight"] = 0
    seen = [chat("ADD  1", "7"), chat("Add 1", "2", "3 more", "6")]
    unseen = [chat("Add 1", "2", "4 more", "6"), chat("Hi", "Hello"), chat("Add 12", "3", "more", "No")]
    data = {"train": write_jsonl("a.jsonl", trained), "eval": write_jsonl("b.jsonl", seen + unseen), "system": "Go."}
    run = Run(tiny(), data=data, train={"max_steps": 1, "learning_rate": 0})
    assert StoredRun.open(run.folder).record["eval"]["trained_rows"] == 2
    summary = ft.evaluate(run.folder, max_new_tokens=1)
    assert (summary["rows"], summary["trained_rows"], summary["trained_turns"]) == (3, 2, 1)
    asked = [json.loads(x)["prompt"][-1]["content"] for x in Path(summary["saved"]).read_text().splitlines()]
    assert asked == ["4 more", "Hi", "Add 12", "more"]
    command("report", run.folder)
    assert "did not help" in (run.folder / "report.html").read_text()
    assert "did not help" in (ft.export(run.folder, check=False) / "README.md").read_text()


def test_two_preference_runs_are_compared_alike_from_either_side(tiny):
    blocks = method_blocks("dpo")
    runs = [Run(tiny(), **blocks, train={"max_steps": 1, "seed": x}, output=f"run{x}").folder for x in range(2)]
    rows = [{"prompt": f"New {n // 2}?", "chosen": "Yes" + "!" * n, "rejected": "No"} for n in range(16)]
    one, other = (ft.evaluate(x, against=y, data=rows, max_new_tokens=1) for x, y in (runs, runs[::-1]))
    there, back = (each["differences"]["tuned"] for each in (one, other))
    assert "loss" not in there and there["margin"]["difference"] == pytest.approx(one["tuned"]["margin"])
    assert there["margin"]["interval"] == pytest.approx([-x for x in back["margin"]["interval"][::-1]], abs=1e-5)
    assert one["intervals"]["tuned"]["exact_match"] == pytest.approx(share_interval(0, 8))


def test_against_has_the_figures_that_each_model_has_alone(moved, rival):
    summary = ft.evaluate(moved, data=NEW, against=rival, **SHORT)
    assert (summary["rows"], summary["trained_rows"], summary["against"]) == (3, 1, "old")
    for side, model in (("base", rival), ("tuned", moved)):
        alone = ft.evaluate(model, data=NEW[1:], **SHORT)["tuned"]
        assert {name: summary[side][name] for name in alone} == pytest.approx(alone, rel=1e-4)
    assert summary["changes"] == {"better": ["data, row 2"], "worse": []}
    assert summary["differences"]["tuned"]["exact_match"]["difference"] == pytest.approx(1 / 3)


def test_the_rows_that_got_worse_are_shown_and_reported(sorter, rival):
    new = Path(shutil.copytree(rival, "new"))
    rows = write_csv("june.csv", ("ticket", "team"), [(f"pay {n}", "bills") for n in range(22, 30)])
    printed = command("eval", new, "--data", rows, "--against", sorter.folder, "--max-new-tokens", 6).stdout
    assert "Against run, the tuned model is worse in loss, exact match" in printed
    assert "0 rows got better, and 8 got worse" in printed and printed.count("Worse: june.csv") == 3
    command("report", new)
    page = (new / "report.html").read_text()
    assert "against run" in page and page.count(">worse<") == 8 and str(Path.cwd()) not in page


def test_either_side_may_be_a_plain_model_with_another_tokenizer(moved, tiny):
    other = shutil.copytree(tiny("wide"), "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("ll", "l")
    tokenizer.save_pretrained(other)
    usual = evaluation(moved, "--max-new-tokens", 6)
    assert ft.evaluate(moved, against=tiny("wide"), **SHORT)["base"] == pytest.approx(usual["base"], rel=1e-4)
    turned = ft.evaluate("other", against=moved, **SHORT)
    assert turned["base"]["loss"] == pytest.approx(usual["tuned"]["loss"], rel=1e-4)
    assert (turned["rows"], turned["saved"]) == (8, None)
    assert "loss" not in turned["differences"]["tuned"] and turned["differences"]["tuned"]["row_loss"]["is_clear"]


def test_pairs_that_turn_round_are_rows_that_got_worse(sorter, rival):
    pairs = write_jsonl(
        "pairs.jsonl", [{"prompt": f"pay {n}", "chosen": "bills", "rejected": "post"} for n in (25, 26)]
    )
    data = {"train": write_jsonl("one.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}]), "eval": pairs}
    Run(rival, method="dpo", data=data, train={"max_steps": 1})
    summary = ft.evaluate("run", against=sorter.folder, max_new_tokens=1)
    assert (summary["base"]["preference_accuracy"], summary["tuned"]["preference_accuracy"]) == (1, 0)
    assert summary["intervals"]["base"]["preference_accuracy"] == pytest.approx([0.342, 1], abs=1e-3)
    assert summary["changes"]["worse"] == [f"{pairs}:1", f"{pairs}:2"]


def test_a_sweeps_figure_says_that_its_rows_chose_it(sorter):
    shutil.copytree(sorter.folder, "sweep/trial-1")
    record = SweepRecord(measure="loss", trials=[Trial(folder="trial-1", overrides={})], best="trial-1")
    SweepFolder(Path("sweep")).write(record)
    assert "These rows chose this model among the sweep's trials" in command("eval", "sweep", "--limit", 1).stdout
    rows = [{"ticket": ticket, "team": team} for ticket, team in TICKETS] + NEW
    assert ft.evaluate("sweep", data=rows, max_new_tokens=1)["chosen_by"] == {"rows": 8, "among": "trials"}


def test_evaluations_of_other_files_are_all_kept(moved):
    names = ("test.v1.jsonl", "test.v2.jsonl", "de/test.jsonl", "en/test.jsonl", "en/test.jsonl")
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        ft.evaluate(moved, data=write_jsonl(name, NEW[:1]), max_new_tokens=1)
    assert StoredRun.open(moved).evaluations().keys() == {"test.v1", "test.v2", "test", "en-test"}


@pytest.mark.parametrize(("samples", "chance"), [(1, 0.3), (5, 0.2), (8, 0.6)])
def test_pass_at_k_is_unbiased(samples, chance):
    odds = [math.comb(samples, x) * chance**x * (1 - chance) ** (samples - x) for x in range(samples + 1)]
    for k in range(1, samples + 1):
        mean = sum(odd * pass_at(k, samples, passed) for passed, odd in enumerate(odds))
        assert mean == pytest.approx(1 - (1 - chance) ** k)
    assert pass_at(2, 5, 2) == pytest.approx(np.mean([any(x) for x in combinations([1, 1, 0, 0, 0], 2)]))


def test_what_a_sample_passes_by():
    rewards = SimpleNamespace(names=["form", "right", "short"], weights=np.array([1, 2, 0.5]))
    parts = [(1, 1, 0.3), (1, 0, 0.4), (0, 1, 0.2), (0, 0, 0.9)]
    marks = [
        {"exact_match": False, "reward": 0, **{f"rewards/{n}": x for n, x in zip(rewards.names, own, strict=True)}}
        for own in parts
    ]
    outcome = Outcome(answers=[None] * 4, marks=marks)
    needed = pass_marks([outcome], rewards)
    assert list(needed) == ["rewards/form", "rewards/right"] and list(pass_marks([outcome], None)) == ["exact_match"]
    found = by_question(outcome, 2, needed).marks
    assert [(each["pass_at_1"], each["pass_at_k"], each["rewards/right"]) for each in found] == [
        (0.5, 1, 0.5),
        (0, 0, 0.5),
    ]


def test_samples_give_pass_at_k_and_mean_scores(moved):
    options = {"samples": 6, "temperature": 0.55, **SHORT}
    summary = ft.evaluate(moved, **options)
    lines = [json.loads(line)["tuned"]["samples"] for line in Path(summary["saved"]).read_text().splitlines()]
    hits = np.array([[each["exact_match"] for each in samples] for samples in lines])
    tuned = summary["tuned"]
    assert hits.shape == (8, 6) and 0 < hits.mean() < 1 and summary["base"]["pass_at_k"] == 0
    assert [tuned["exact_match"], tuned["pass_at_1"], tuned["pass_at_k"]] == pytest.approx(
        [hits.mean(), hits.mean(), hits.any(axis=1).mean()]
    )
    low, high = summary["intervals"]["tuned"]["pass_at_k"]
    assert low <= tuned["pass_at_k"] <= high and low < high
    assert "6 sampled answers for each, at temperature 0.55" in shown.heading(summary)
    assert "pass@6" in [row[0] for row in shown.figure_rows(summary)]
    assert ft.evaluate(moved, **options) == summary
    assert "add `--samples K`" in refusal("eval", moved, "--temperature", 1)


def test_metrics_of_one_name_and_with_several_figures(moved):
    Path("a.py").write_text("def score(answer, expected):\n    return {'same': answer == expected, 'none': None}\n")
    Path("b.py").write_text("def score(completions):\n    return {'each': [2] * len(completions), 'whole': 7}\n")
    metrics = [
        "a.py:score",
        "b.py:score",
        "a.py:score",
        lambda answer, expected: 1,
        lambda answer, expected: np.int8(3),
    ]
    tuned = ft.evaluate(moved, limit=2, metric=metrics, **SHORT)["tuned"]
    assert {name[8:]: value for name, value in tuned.items() if name.startswith("metrics/")} == {
        "a:score/same": 1,
        "b:score/each": 2,
        "b:score/whole": 7,
        "lambda": 1,
        "lambda_4": 3,
    }
    with pytest.raises(ft.UserError, match=r"cannot be called.*'currency'; the columns are: ticket, team"):
        ft.evaluate(moved, metric=lambda answer, expected, currency: 1)


@pytest.mark.parametrize(
    "score", [10**400, -math.inf, 1e308, {"a": {"b": 1}}, np.ones(2), "1"], ids=lambda x: str(x)[:9]
)
def test_a_score_that_has_no_mean_is_refused(score):
    (metric,) = load_metrics([lambda answer, expected: score])
    question = SimpleNamespace(where="rows.csv:2", expected_text="a", columns={}, prompt="b")
    with pytest.raises(ft.UserError, match=r"rows.csv:2: the metric `lambda` returned"):
        metric([question], ["a"])


def test_a_months_retraining_goes_as_the_manual_says(tiny):
    page = (ROOT / "docs/evaluating.md").read_text()
    lines = re.findall(r"^ +ft (.*)", page[page.index("## A month's") : page.index("## `ft chat`")], re.MULTILINE)
    recipe = {"model": str(tiny()), "data": ticket_data(".", eval=0.1), "train": {"max_steps": 1}}
    Path("tickets.yaml").write_text(json.dumps(recipe, default=str))
    command("run", "tickets.yaml", "output=runs/may")
    write_csv("tickets.csv", ("ticket", "team"), TICKETS + [(f"June's {ticket}", team) for ticket, team in TICKETS])
    write_csv("last-week.csv", ("ticket", "team"), [row.values() for row in NEW])
    printed = [command(*line.split(), *["--max-new-tokens", 1] * line.startswith("eval")).stdout for line in lines]
    assert printed[1].startswith("8 rows of tickets.csv (held out), against may")
    assert Path("runs/june/report.html").read_text().count(", against may,") == 2
    assert ft.evaluate("runs/may", data="tickets.csv", against="june-merged", max_new_tokens=1)["trained_rows"] == 72
