"""What GRPO records and shows of its episodes, and `grpo.skip_idle`."""

import json
from collections import Counter
from itertools import compress, pairwise
from pathlib import Path
from statistics import fmean

import pytest

from ft import UserError
from ft.engine.core.batch import Step, StepRow
from ft.engine.methods.episodes.idle_prompts import IdlePrompts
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


def test_skipping_prompts_that_are_always_idle_changes_no_gradient(tiny):
    train = {"batch_size": 4, "epochs": 4}
    own = {"trl": {"loss_type": "dr_grpo"}}  # whose divisor does not depend on the lengths of what is skipped
    whole = Run(tiny(), **blocks(train), **own, output="whole")
    run = Run(tiny(), **blocks(train, skip_idle=True), **own)
    assert [line["grad_norm"] for line in run.steps] == pytest.approx([x["grad_norm"] for x in whole.steps], rel=1e-3)
    assert [line["skipped_share"] for line in run.steps] == [0] * 3 + [0.5] * 6 + [0] * 3
    is_sampled = [KINDS[line["row"]] == "open" or not 3 < line["step"] <= 9 for line in episodes("whole")]
    assert episodes() == list(compress(episodes("whole"), is_sampled))


@on_a_cpu
def test_a_kill_changes_no_step_and_no_episode(tiny):
    own = blocks({"batch_size": 6, "max_steps": 9, "shuffle": True, "save_every": 3}, skip_idle=True)
    unbroken = Run(tiny(), **own, output="unbroken")
    stop(tiny(), 5, **own)
    with Path("run/episodes.jsonl").open("a") as file:
        file.write('{"step": 6, "ro')
    stop(tiny(), 5, "ctrl-c", **own)
    assert Run(tiny(), overwrite=False, **own).outcome == unbroken.outcome
    assert episodes() == episodes("unbroken")
    Run(tiny(), train={"max_steps": 1})
    assert not Path("run/episodes.jsonl").exists()

    users_own = write_jsonl("run/episodes.jsonl", [{"step": 5}])
    Run(tiny(), train={"max_steps": 1})
    with pytest.raises(UserError, match="does not know it for its own"):
        Run(tiny(), **own)
    command("report", "run")
    assert users_own.read_text() == '{"step": 5}\n'


def test_several_processes_skip_the_same_prompts(tiny):
    assert_same_run(tiny("sixes"), 2, "ddp", **blocks({"batch_size": 6, "max_steps": 3}, skip_idle=True))
    assert {KINDS[line["row"]] for line in episodes() if line["step"] == 3} == {"open"}


def sampled_rows(rows, is_idle, steps):
    """For each step, when every step has these rows."""
    prompts, taken = IdlePrompts(), []
    for number in range(1, steps + 1):
        step = Step(number, tuple(StepRow(row, "", {}) for row in rows), ())
        for _ in range(2):  # as after running out of memory
            own = [rows[place] for place in prompts.places_to_sample(step)]
            prompts.note(step, [is_idle(number, row) for row in own])
        taken.append(own)
        stored, prompts = json.loads(json.dumps(prompts.state(number))), IdlePrompts()
        prompts.restore(number, stored)
    return taken


def test_a_prompt_rests_longer_each_time_that_it_is_idle_until_it_teaches_again():
    taken = sampled_rows([0, 1], lambda step, row: row == 1 and step != 27, 32)
    assert all(0 in rows for rows in taken)
    assert [step for step, rows in enumerate(taken, start=1) if 1 in rows] == [1, 4, 9, 18, 27, 28, 31]


def test_a_step_whose_prompts_all_rest_samples_one_and_none_is_forgotten():
    taken = sampled_rows([0, 1, 1, 2], lambda step, row: True, 30)
    assert all(taken)
    assert {row for rows in taken[-9:] for row in rows} == {0, 1, 2}
