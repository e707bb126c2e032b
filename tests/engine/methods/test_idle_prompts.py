"""What GRPO records and shows of its episodes, and `grpo.skip_idle`."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest

from ft.engine.data.schedule import Schedule
from ft.engine.data.skipping import SkippingSchedule
from ft.recipes.schema import Train
from tests.engine.data.rows import Loaded
from tests.engine.parallel.test_modes import assert_same_run
from tests.engine.test_resume import on_a_cpu, stop
from tests.processes import write_recipe
from tests.shipping import command
from tests.support import Run, Stored, recipe_for, write_jsonl
from tests.tools.test_report import MARKUP, Page

KINDS = ["easy", "open", "hard", "open"] * 3
REWARD = """
def by_kind(completion_ids, kind, **_):
    return [{"easy": 1, "hard": 0}.get(own, sum(ids) % 89 / 100) for ids, own in zip(completion_ids, kind)]
"""


def blocks(train, **grpo):
    Path("rewards.py").write_text(REWARD)
    rows = [{"prompt": f"{kind} {row}: {MARKUP[:18]}", "kind": kind} for row, kind in enumerate(KINDS)]
    grpo = {"rewards": ["rewards.py:by_kind"], "generations": 3, "max_new_tokens": 4, **grpo}
    return {"method": "grpo", "data": {"train": write_jsonl("kinds.jsonl", rows)}, "grpo": grpo, "train": train}


def episodes(folder="run"):
    return [json.loads(line) for line in Path(folder, "episodes.jsonl").read_text().splitlines()]


def test_every_completion_is_recorded_and_what_is_shown_leads_with_reward(tiny):
    own = blocks({"batch_size": 5, "epochs": 3})
    own["data"]["eval"] = 0.17
    output = command("run", write_recipe(recipe_for(tiny(), **own))).stdout
    run, lines = Stored(), episodes()
    for step in run.steps:
        of_step = [line for line in lines if line["step"] == step["step"]]
        assert len(of_step) == 15
        for name, metric in (("reward", "reward"), ("tokens", "completion_tokens"), ("cut_off", "cut_off_share")):
            assert fmean(line[name] for line in of_step) == pytest.approx(step[metric])
    assert len(lines) == 15 * len(run.steps)
    for first in lines[::3]:  # `row` counts the held-out rows too
        assert first["prompt"].startswith(f"{KINDS[first['row']]} {first['row']}:")
        assert first["where"].endswith(f"kinds.jsonl:{first['row'] + 1}")

    last = run.steps[-1]
    figures = f"reward {last['reward']:.3f}  idle {last['idle_group_share']:.0%}  cut off {last['cut_off_share']:.0%}"
    figures += f"  entropy {last['entropy']:.2f}"
    assert f"step 6/6  {figures}" in output
    assert f"Finished 6 steps: {figures}  eval reward" in output

    command("report", "run")
    page = Page("run/report.html")
    assert page.charts[0] == "Reward"
    assert {"Share of completions that are cut off", "Entropy of a sampled token"} <= set(page.charts)
    page.assert_is_inert()
    titles = ("Never solved", "Always solved", "The best episodes", "The worst episodes", "Samples from training")
    starts = [next(at for at, text in enumerate(page.texts) if text.startswith(title)) for title in titles]
    never, always, best, worst = (
        Counter(text.split()[0] for text in page.texts[start:end] if MARKUP[:18] in text)
        for start, end in pairwise(starts)
    )
    trained = Counter(KINDS[row] for row in {line["row"] for line in lines})
    assert (never["hard"], never["easy"]) == (trained["hard"], 0)
    assert (always["easy"], always["hard"]) == (trained["easy"], 0)
    assert (best["easy"], best["hard"], worst["hard"]) == (trained["easy"], 0, trained["hard"])

    Path("run/episodes.jsonl").unlink()  # as in a folder that an earlier release wrote
    command("report", "run")
    assert "Samples from training" in Page("run/report.html").texts


@on_a_cpu
def test_idle_prompts_rest_and_a_kill_changes_no_step_and_no_episode(tiny):
    own = blocks({"batch_size": 4, "max_steps": 12, "shuffle": True, "save_every": 5}, skip_idle=True)
    unbroken = Run(tiny(), **own, output="unbroken")
    groups = episodes("unbroken")[::3]
    assert all(len({line["row"] for line in groups if line["step"] == step}) == 4 for step in range(1, 13))
    visits = Counter(line["row"] for line in groups)
    assert {visits[row] for row, kind in enumerate(KINDS) if kind != "open"} == {2}
    assert min(visits[row] for row, kind in enumerate(KINDS) if kind == "open") >= 5
    assert unbroken.steps[-1]["idle_prompt_share"] == 0.5

    stop(tiny(), 7, **own)
    with Path("run/episodes.jsonl").open("a") as file:
        file.write('{"step": 8, "ro')
    stop(tiny(), 8, "ctrl-c", **own)
    resumed = Run(tiny(), overwrite=False, **own, engine={"recompute": "none"})
    assert resumed.outcome == unbroken.outcome
    assert episodes() == episodes("unbroken")
    Run(tiny(), train={"max_steps": 1})
    assert not Path("run/episodes.jsonl").exists()


def test_several_processes_skip_the_same_prompts(tiny):
    assert_same_run(tiny("sixes"), 2, "ddp", **blocks({"batch_size": 6, "max_steps": 3}, skip_idle=True))
    assert {KINDS[line["row"]] for line in episodes() if line["step"] == 3} == {"open"}


def skipped(train, is_idle, steps):
    """The schedule's rows for each step, and those that are taken instead."""
    rows = Loaded([{"prompt": "x" * (1 + 3 * row), "completion": "y"} for row in range(7)]).rows
    schedule = Schedule(rows, Train(max_steps=steps, **train))
    skipping, taken = SkippingSchedule(schedule), []
    for step in schedule:
        for _ in range(2):  # as after running out of memory
            own = [row.index for row in skipping.instead_of(step).rows]
            skipping.note(step.number, list(map(is_idle, own)))
        taken.append(own)
        stored, skipping = json.loads(json.dumps(skipping.state(step.number))), SkippingSchedule(schedule)
        skipping.restore(step.number, stored)
    return [indices.tolist() for indices in schedule.row_indices()], taken, rows


@pytest.mark.parametrize("size", [{"batch_size": 3}, {"batch_size": 9}, {"batch_tokens": 90}], ids=str)
def test_steps_keep_their_size_whatever_is_idle(size):
    planned, taken, _ = skipped(size, lambda row: False, 8)
    assert taken == planned
    for is_idle in (lambda row: True, lambda row: row > 0):
        planned, taken, rows = skipped(size, is_idle, 30)
        assert all(len(set(step)) == len(step) for step in taken)
        assert {row for step in taken[-15:] for row in step} == set(range(7))
        if "batch_size" in size:
            assert list(map(len, taken)) == list(map(len, planned))
        else:
            assert all(0 < rows.tokens[step].sum() <= 90 for step in taken)


def test_a_prompt_rests_longer_each_time_that_it_is_idle():
    _, taken, _ = skipped({"batch_size": 1, "shuffle": False}, lambda row: row == 6, 180)
    order = [row for (row,) in taken]
    assert [order[:at].count(0) for at, row in enumerate(order) if row == 6] == [1, 4, 9, 18, 27]
