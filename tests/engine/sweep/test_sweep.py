import itertools
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import GridExecutor
from typer.testing import CliRunner

from ft.cli.app import app
from ft.engine.core.events import Notice
from ft.engine.core.plan import Route
from ft.engine.data.pack import micro_batches
from ft.engine.model import score as scoring
from ft.engine.model.load import load_model
from ft.engine.model.shared_pass import SharedPass
from ft.engine.store.folder import StartFlags
from ft.engine.store.run import StoredRun
from ft.engine.sweep import halving
from ft.engine.sweep import run as sweeping
from ft.engine.sweep.events import Standings
from ft.engine.sweep.lockstep import Lockstep
from ft.engine.train import job as jobs
from ft.engine.train import load as loading
from ft.engine.train.step import Stepper
from ft.errors import RunError, UserError
from ft.recipes.grid import load_grid
from ft.recipes.load import load_recipe, recipe_values
from tests.properties import given, st
from tests.support import (
    CHATS,
    DEVICE,
    Run,
    Stored,
    chat_tokens,
    example,
    job_for,
    method_blocks,
    needs_triton_loops,
    plain_loss,
    plain_model,
    plain_training,
    recipe_for,
    save_adapter,
    step_of,
    write_chats,
    write_jsonl,
)

RATES = "train.learning_rate=[1e-5,1e-4,3e-3,1e-2]"
ROOMY = {"micro_batch_tokens": 2048}


def write_recipe(base, **blocks):
    blocks = {"output": "sweep", **blocks, "engine": ROOMY | blocks.get("engine", {})}
    recipe = recipe_for(base, **blocks)
    recipe["data"] = {"eval": recipe["data"]["train"], **recipe["data"]}
    Path("r.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))


class Sweep:
    def __init__(self, *overrides, keep_all=False, overwrite=False, on=lambda event: None):
        self.events, grid = [], load_grid(Path("r.yaml"), overrides)
        report = lambda event: self.events.append(event) or on(event)  # noqa: E731
        sweeping.run_sweep(grid, StartFlags(overwrite), report, keep_all=keep_all)
        self.folder, self.grid = Path(grid[0].recipe.output), grid
        self.stored = json.loads((self.folder / "sweep.json").read_text())
        self.trials = self.stored["trials"]
        self.runs = [Stored(self.folder / each["folder"]) for each in self.trials]
        self.notices = " ".join(event.text for event in self.events if isinstance(event, Notice))

    def column(self, name):
        return [each[name] for each in self.trials]

    def alone(self, number):
        values = recipe_values(self.grid[number].recipe) | {"output": "alone"}
        if lora := self.grid[number].recipe.lora:
            values["lora"] = lora.model_dump(exclude_unset=True)
        return Run(values["model"]["name"], **values)

    def assert_equals_alone(self, number):
        own, alone = self.runs[number], self.alone(number)
        own.assert_equals(alone.history)
        assert [x["learning_rate"] for x in own.steps] == [x["learning_rate"] for x in alone.steps]
        for at in (0, -1):
            assert own.evaluations[at] == pytest.approx(alone.evaluations[at], rel=1e-3, abs=1e-5)
        ours, theirs = (load_file(next(each.model.glob("*.safetensors"))) for each in (own, alone))
        assert ours.keys() == theirs.keys()
        assert all((ours[name] - x).norm() <= 0.01 * x.norm() for name, x in theirs.items())


def counting(monkeypatch, holder, name):
    calls, own = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args, **kwargs: calls.append(args) or own(*args, **kwargs))
    return calls


def test_trials_side_by_side_equal_plain_pytorch(tiny):
    base, adapter = tiny("biased"), save_adapter(tiny("biased"))
    write_recipe(base, lora={"start_from": adapter})
    sweep = Sweep("train.learning_rate=[1e-3,1e-2]", "train.batch_size=[3,4]", keep_all=True)
    for trial, run in zip(sweep.trials, sweep.runs, strict=True):
        rate, size = trial["overrides"].values()
        assert run.plan["sweep"] == 4
        run.assert_equals(plain_training(plain_model(base, adapter), batch_size=size, rate=rate))
    assert sweep.stored["best"] == min(sweep.trials, key=lambda each: each["eval_loss"])["folder"]


@pytest.mark.parametrize(
    ("family", "method", "grid"),
    [
        ("gemma2", "sft", ["lora=[{r: 3, alpha: 9, targets: [v_proj, down_proj]}, {r: 12, rslora: true}]"]),
        ("llama", "sft", ["train=[{optimizer: sgd, max_grad_norm: 0.01, batch_size: 4}, {seed: 5, batch_size: 3}]"]),
        ("llama", "dpo", ["dpo.beta=[0.1,0.5]"]),
        ("llama", "kto", ["kto.beta=[0.1,0.5]"]),
    ],
)
def test_each_trial_takes_the_steps_that_it_would_alone(tiny, family, method, grid):
    write_recipe(tiny(family), **method_blocks(method))
    sweep = Sweep(*grid, keep_all=True)
    assert [run.plan["sweep"] for run in sweep.runs] == [2, 2]
    assert sweep.stored["measure"] == ("eval loss" if method == "sft" else "eval accuracy")
    for number in range(2):
        sweep.assert_equals_alone(number)


def test_the_best_recipe_of_a_sweep_on_a_run_can_be_run(tiny):
    first = Run(tiny(), lora={"r": 2}, output="first", train={"max_steps": 1})
    write_recipe(first.folder)
    sweep = Sweep("train.learning_rate=[1e-3,1e-2]", "train.max_steps=1")
    best = jobs.prepare(load_recipe(sweep.folder / "best.yaml"), lambda event: None).recipe
    assert (best.lora.r, Path(best.lora.start_from)) == (2, first.model.absolute())


def test_a_shared_reference_is_each_trials_own_start(tiny):
    write_recipe(tiny(), **method_blocks("dpo"))
    adapters = [save_adapter(tiny(), "one"), save_adapter(tiny(), "two", r=2)]
    sweep = Sweep(f"lora.start_from=[{adapters[0]},{adapters[1]}]", keep_all=True)
    assert sweep.runs[0].plan["sweep"] == 2
    sweep.assert_equals_alone(0)


@pytest.mark.parametrize(
    ("method", "blocks", "grid"),
    [
        ("sft", {}, "lora=[{dora: true, dropout: 0.1}, false, {modules_to_save: [norm]}]"),
        ("sft", {"model": {"add_tokens": ["<new>"]}}, "lora.r=[2,4]"),
        ("grpo", {"train": {"max_steps": 2}}, "grpo.temperature=[1,0.7]"),
        ("distill", {}, "lora.r=[2,4]"),
        ("reward", {}, "lora.r=[2,4]"),
    ],
)
def test_trials_that_cannot_share_a_pass_take_turns_and_leave_the_base_alone(tiny, method, blocks, grid):
    write_recipe(tiny(), **method_blocks(method, tiny("wide")), **blocks)
    sweep = Sweep(grid, keep_all=True)
    assert not any("sweep" in run.plan for run in sweep.runs)
    sweep.assert_equals_alone(-1)


def test_quantized_trials_share_their_base(tiny):
    write_recipe(tiny("wide"))
    sweep = Sweep("model.quantize=[4bit,8bit]", "lora.r=[2,4]", keep_all=True)
    assert [run.plan["sweep"] for run in sweep.runs] == [2] * 4
    for number in (0, 3):
        sweep.assert_equals_alone(number)


def test_what_trials_have_in_common_is_done_once(tiny, monkeypatch):
    write_recipe(tiny(), **method_blocks("dpo"), engine={"micro_batch_tokens": 256}, train={"max_steps": 2})
    loads, reads = counting(monkeypatch, loading, "load_weights"), counting(monkeypatch, jobs, "load_corpus")
    evaluations, references = counting(monkeypatch, Stepper, "evaluate"), []
    own = scoring.score
    monkeypatch.setattr(scoring, "score", lambda model, *rest: references.append(model) or own(model, *rest))
    Sweep("train.learning_rate=[1e-3,2e-3,3e-3]", keep_all=True)
    assert (len(loads), len(reads), len(evaluations)) == (1, 1, 1 + 3)
    assert len(set(map(id, references))) == 1


@pytest.mark.parametrize("engine", [ROOMY, {"micro_batch_tokens": 256}], ids=["side by side", "in turn"])
def test_a_trial_that_diverges_does_not_touch_the_others(tiny, engine):
    write_recipe(tiny(), engine=engine)
    sweep = Sweep("train.learning_rate=[1e30,3e-3]", keep_all=True)
    assert sweep.column("status") == ["failed", "finished"]
    assert ("sweep" in sweep.runs[1].plan) == (engine is ROOMY)
    assert "not finite" in sweep.trials[0]["error"]
    assert (sweep.runs[0].record["status"], sweep.stored["best"]) == ("failed", "trial-2")
    sweep.assert_equals_alone(1)


def test_if_all_fail_so_does_the_sweep(tiny):
    write_recipe(tiny())
    with pytest.raises(RunError, match="Every trial failed"):
        Sweep("train.learning_rate=[1e30,1e31]")
    with pytest.raises(UserError, match="no best trial"):
        StoredRun.open(Path("sweep"))


def test_a_shared_pass_that_leaks_is_not_used(tiny, monkeypatch):
    write_recipe(tiny())
    own = SharedPass.foreign
    monkeypatch.setattr(SharedPass, "foreign", lambda *args: own(*args) & False)
    sweep = Sweep("lora.r=[2,4]", keep_all=True)
    assert "a shared pass differs from plain PyTorch" in sweep.notices
    assert sweep.column("status") == ["finished"] * 2


def test_trials_go_on_in_turn_when_their_pass_runs_out_of_memory(tiny, monkeypatch):
    write_recipe(tiny())
    own, calls = Lockstep._shared_step, itertools.count(1)

    def second_fails(*args):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return own(*args)

    monkeypatch.setattr(Lockstep, "_shared_step", second_fails)
    sweep = Sweep("lora.r=[2,4]", keep_all=True)
    assert "OutOfMemoryError" in sweep.notices
    sweep.assert_equals_alone(0)


@needs_triton_loops
def test_a_layers_launches_hardly_grow_with_the_adapters(tiny, monkeypatch):
    """Through the Triton kernels, which must also give each trial its own gradient."""
    launch, counts = GridExecutor.__call__, []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1] += not func.is_view and "empty" not in func.__name__
            return func(*args, **kwargs or {})

    def as_one_launch(*args, **kwargs):
        counts[-1] += 1
        with _disable_current_modes():
            return launch(*args, **kwargs)

    job = job_for(tiny("sixes"), lora={"start_from": save_adapter(tiny("sixes"))})
    route = Route("padding_free", True, 1024, "triton", "triton", joined=True)
    batch, gradients = next(micro_batches(step_of(example(range(5, 9))), route)), []
    monkeypatch.setattr(GridExecutor, "__call__", as_one_launch)
    for size in (1, 8):
        counts.append(0)
        shared = SharedPass([load_model(job.base, DEVICE, "float32") for _ in range(size)], route)
        with shared.trials[-1].using(route):
            shared.refresh()
            shared.flat.clear()
            counts[-1] = 0
            with Counter():
                torch.cat(shared.scores([(trial, batch) for trial in shared.trials])).sum().backward()
        gradients.append(shared.trials[-1].flat.gradients)
    assert counts[1] <= counts[0] + 2
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_clearly_worse_trials_stop_early_and_the_winner_is_as_if_alone(tiny):
    write_recipe(tiny(), train={"max_steps": 12})
    sweep = Sweep(RATES)
    assert sweep.column("steps") == [3, 3, 6, 12]
    assert sweep.column("status") == ["stopped"] * 3 + ["finished"]
    assert sweep.column("eval_loss") == [run.evaluations[-1]["eval_loss"] for run in sweep.runs]
    assert sweep.stored["best"] == "trial-4"
    sweep.assert_equals_alone(3)
    best = load_recipe("sweep/best.yaml")
    assert (best.train.learning_rate, Path(best.output).name) == (1e-2, "sweep-best")

    Path("sweep/best.yaml").write_text("edited")
    assert Sweep(RATES, keep_all=True).column("steps") == [12] * 4
    assert Path("sweep/best.yaml").read_text() == "edited"
    with pytest.raises(UserError, match="other keys or values"):
        Sweep("train.learning_rate=[1e-5,1e-4]")
    with pytest.raises(UserError, match=r"differs in `lora\.r`"):
        Sweep(RATES, "lora.r=2")
    Path("sweep/trial-4/notes.txt").write_text("mine")
    assert Sweep("lora.r=[2,4]", "train.max_steps=1", overwrite=True).column("steps") == [1, 1]
    assert not Path("sweep/trial-3").exists()
    assert [each.name for each in Path("sweep/trial-4").iterdir()] == ["notes.txt"]


def test_a_pause_changes_neither_patience_nor_the_best_checkpoint(tiny):
    write_recipe(tiny(), train={"max_steps": 8, "eval_every": 3, "ship": "best"})
    sweep = Sweep("train.learning_rate=[1e-5,1e-2]")
    assert [line["step"] for line in sweep.runs[1].evaluations] == [0, 3, 6, 8]
    assert [list(each) for each in sweep.column("marks")] == [["4"], ["4"]]


def test_early_pauses_take_every_few_of_many_held_out_rows(tiny, monkeypatch):
    monkeypatch.setattr(halving, "_ENOUGH_ROWS", 5)
    write_recipe(tiny(), train={"max_steps": 8})
    sweep = Sweep(RATES)
    stopped = plain_model(tiny(), sweep.folder / "trial-1/checkpoints/step-000002")
    assert sweep.trials[0]["eval_loss"] == pytest.approx(plain_loss(stopped, list(map(chat_tokens, CHATS[::2]))).item())
    assert [line["step"] for line in sweep.runs[3].evaluations] == [0, 4, 8]


def test_short_trials_are_not_held_against_long_ones(tiny):
    write_recipe(tiny())
    assert Sweep("train.max_steps=[4,8]").column("status") == ["finished"] * 2


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=9))
def test_halving_keeps_the_better_half_and_all_near_the_best(costs):
    worse = halving.clearly_worse(dict(enumerate(costs)))
    kept = [cost for number, cost in enumerate(costs) if number not in worse]
    assert 2 * len(kept) >= len(costs)
    assert all(costs[number] > max(kept) and costs[number] > min(costs) + 0.02 * abs(min(costs)) for number in worse)


@pytest.mark.parametrize("at", [(0, 2), (3, 5)], ids=["side by side", "second round"])
def test_a_sweep_resumes_after_a_signal(tiny, at):
    write_recipe(tiny(), train={"max_steps": 12})
    sent = []

    def interrupt(event):
        if isinstance(event, Standings) and event.record.trials[at[0]].steps == at[1] and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        Sweep(RATES, on=interrupt)
    stored = json.loads(Path("sweep/sweep.json").read_text())
    assert (stored["best"], {each["status"] for each in stored["trials"]}) == (None, {"stopped"})
    sweep = Sweep(RATES)
    assert sweep.column("steps") == [3, 3, 6, 12]
    sweep.assert_equals_alone(3)


def test_another_tokenizer_is_judged_by_whole_rows(tiny):
    write_recipe(tiny(), train={"max_steps": 1})
    sweep = Sweep("model.add_tokens=[[],[aa,bb,cc]]", keep_all=True)
    supervised = sum(label != -100 for chat in CHATS for label in chat_tokens(chat)[1])
    assert sweep.stored["measure"] == "eval loss per row"
    assert sweep.trials[0]["score"] == pytest.approx(sweep.trials[0]["eval_loss"] * supervised / len(CHATS))
    assert sweep.trials[1]["score"] < sweep.trials[1]["eval_loss"] * supervised / len(CHATS)


@pytest.mark.parametrize(
    ("method", "overrides", "words"),
    [
        ("sft", [RATES, "data.eval=null"], "held-out rows"),
        ("sft", ["train.seed=[1,2]", "data.eval=0.3"], "different rows"),
        ("sft", ["data.train_on=[assistant,all]"], "which text"),
        ("sft", ["lora.targets=[[q_proj],[nothing]]"], "matches no layer"),
        ("sft", [RATES, "report_to=wandb"], "mix the trials up"),
        ("dpo", ["method=[dpo,reward]"], "two methods"),
        ("distill", ["distill.temperature=[1,2]"], "what the loss measures"),
        ("grpo", ["grpo.rewards=[[valid_json],[rewards.py:odd]]"], "scored differently"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_anything_is_written(tiny, method, overrides, words):
    write_recipe(tiny(), **method_blocks(method, tiny()))
    with pytest.raises(UserError, match=words):
        Sweep(*overrides)
    assert not Path("sweep").exists()


def test_the_folder_stands_for_its_best_trial(tiny):
    write_recipe(tiny(), train={"max_steps": 2})
    result = CliRunner().invoke(app, ["sweep", "r.yaml", "train.learning_rate=[1e-2,1e-5]"])
    assert result.exit_code == 0, result.output
    assert "The best is trial-1, with train.learning_rate=0.01" in result.stdout
    assert all(
        name in Path("sweep/report.html").read_text() for name in ("trial-1 (0.01), the best", "trial-2 (1e-05)")
    )
    run = StoredRun.open(Path("sweep"))
    assert (run.name, run.path.name) == ("sweep", "trial-1")
    follower = Run(Path("sweep").absolute(), data={"eval": write_chats()}, train={"max_steps": 1})
    assert follower.evaluations[0]["eval_loss"] == pytest.approx(Stored(run.path).evaluations[-1]["eval_loss"])
    with pytest.raises(UserError, match="holds a sweep"):
        Run(tiny(), output="sweep")
    with pytest.raises(UserError, match="holds an ordinary run"):
        Sweep(RATES, "output=run", overwrite=True)


@pytest.mark.skipif(DEVICE != "cpu", reason="the fake GPUs are CPUs")
def test_each_gpu_gets_trials_of_its_own(tiny, monkeypatch):
    write_recipe(tiny(), train={"max_steps": 6})
    own = sweeping.detect
    monkeypatch.setattr(sweeping, "detect", lambda device: replace(own(device), count=2))
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the sweep's own process trains nothing"))
    sweep = Sweep("train.learning_rate=[1e-5,1e30,1e-2]")
    assert sweep.column("status") == ["stopped", "failed", "finished"]
    assert [run.plan["processes"] for run in sweep.runs] == [1] * 3


def test_all_trials_leave_out_the_rows_that_any_is_trained_on(tiny):
    rows = [{"prompt": f"Ticket {number}?", "completion": ["no", "yes"][number % 2]} for number in range(12)]
    data = {"train": write_jsonl("rows.jsonl", rows), "eval": write_jsonl("held.jsonl", rows[3:])}
    write_recipe(tiny(), data=data, train={"max_steps": 1})
    sweep = Sweep("data.max_rows=[4,6]", f"data.eval={{path: {data['eval']}, max_rows: 9}}")
    assert [run.record["eval"]["rows"] for run in sweep.runs] == [6, 6]
    assert all("eval_accuracy" in run.evaluations[-1] for run in sweep.runs)
