"""Runs and sweeps that earlier releases wrote. Never make these files again: a later ft has to open them as they are.

All ran `recipe.yaml` on the base of `format-1`: d616b58, unless their name says a7e4229. The stopped ones got Ctrl-C
after two of four steps. The chats hold their system prompt themselves, and some spell `<|im_end|>`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import ft
from ft.engine.train.job import prepare
from ft.recipes.load import load_recipe
from tests.checkpoints import tensors_of
from tests.shipping import SYSTEM, asking, command, evaluation, plain_answer, write_csv
from tests.support import ROOT, Stored

RATES = "train.learning_rate=[0.002,0.02]"


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(ROOT / "tests" / "fixtures" / "labels", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "base", "base")
    for stored in Path().glob("*/**/recipe.yaml"):  # as if it had been trained here
        stored.write_text(stored.read_text().replace("/srv/example", str(Path.cwd())))


def assert_ends_like(resumed, finished):
    Stored(resumed).assert_equals(Stored(finished).history)
    assert Stored(resumed).evaluations[-1] == pytest.approx(Stored(finished).evaluations[-1], rel=1e-3)
    torch.testing.assert_close(tensors_of(f"{resumed}/model"), tensors_of(f"{finished}/model"), rtol=0, atol=1e-3)


def default_system(export):
    template = Path(export, "chat_template.jinja").read_text()
    return [system for system in (SYSTEM, "Be rude.") if system in template]


@pytest.mark.parametrize("name", ["stopped", "a7e4229-stopped"])
def test_a_stopped_run_resumes_with_its_own_rows_and_settings(name):
    command("run", "recipe.yaml", f"output={name}")
    assert_ends_like(name, "finished")
    kept = yaml.safe_load(Path(name, "recipe.yaml").read_text())
    assert (kept["data"]["control_tokens"], kept["data"]["marked_rows"]) == ("note", "train")
    reading = [kept["data"][key] for key in ("documents", "code_page", "row_weights")]
    assert reading == ["text_files", "cp1252", "ignore"]
    assert (kept["train"]["eval_every"], kept["train"]["ship"]) == (None, "last")
    task = Stored(name).record["model"]["task"]
    assert (task["system"], task["choices"]) == (SYSTEM, ["bills", "post"])


@pytest.mark.filterwarnings("ignore")
def test_the_processes_of_a_resumed_run_get_its_own_settings(monkeypatch):
    launched = []
    monkeypatch.setattr("ft.engine.parallel.launch.launch", lambda worker, recipe, *rest: launched.append(recipe))
    ft.run(load_recipe("recipe.yaml", ["output=stopped", "engine.processes=2", "engine.device=cpu"]))
    assert launched[0].data.control_tokens == "note"


def test_a_stopped_sweep_resumes_and_a_finished_one_stays():
    before = Stored("finished-sweep/trial-2").outcome
    for name in ("stopped-sweep", "finished-sweep"):
        command("sweep", "recipe.yaml", RATES, f"output={name}", "--keep-all")
    assert Stored("finished-sweep/trial-2").outcome == before
    for trial in ("trial-1", "trial-2"):
        assert_ends_like(f"stopped-sweep/{trial}", f"finished-sweep/{trial}")
    assert load_recipe("stopped-sweep/best.yaml").data.control_tokens == "note"


def test_without_a_digest_the_logged_counts_show_whether_the_rows_read_the_same():
    with pytest.raises(ft.UserError, match=r"(?s)other tokens or masks.*accept.changes"):
        command("run", "a7e4229-marked/recipe.yaml")  # it did not follow the rows' `only_last`
    command("run", "a7e4229-marked/recipe.yaml", "--accept-changes")
    command("run", "a7e4229-grpo/recipe.yaml")
    assert len(Stored("a7e4229-marked").steps) == len(Stored("a7e4229-grpo").steps) == 4


@pytest.mark.parametrize(("name", "run"), [("finished", "finished"), ("finished-sweep", "finished-sweep/trial-2")])
def test_a_finished_run_answers_and_exports_with_the_task_of_its_rows(name, run):
    record = Path(run, "run.json").read_text()
    command("export", name, "--out", "out")
    assert default_system("out") == [SYSTEM]
    answer = command("chat", name, "--prompt", "pay 1", "--max-new-tokens", 4).stdout
    assert answer.strip() == plain_answer("out", asking("pay 1"), limit=4).strip() != ""
    summary = evaluation(name, "--max-new-tokens", 1)
    assert summary["tuned"]["loss"] == pytest.approx(Stored(run).evaluations[-1]["eval_loss"], rel=1e-4)
    assert "label_accuracy" in summary["tuned"]
    assert Path(run, "run.json").read_text() == record


def test_the_task_is_not_guessed_from_changed_data():
    chats = Path("chats.jsonl")
    chats.write_text(chats.read_text().replace(SYSTEM, "Be rude.").replace("bills", "money"))
    assert "has changed" in command("export", "finished", "--out", "out").output
    assert default_system("out") == []
    command("predict", "finished", "--data", write_csv("new.csv", ["prompt"], [["pay 1"]]), "--out", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["prediction"] in ("bills", "post")


def test_a_run_on_a_released_one_holds_out_no_row_that_it_trained():
    chats = Path("chats.jsonl")
    appended = chats.read_text().replace("pay", "owe").replace("box", "bag")
    chats.write_text(chats.read_text() + appended)
    share = load_recipe("finished/recipe.yaml").data.eval
    held_out = np.flatnonzero(np.random.RandomState(0).permutation(12) < round(share * 12)).tolist()
    corpus = prepare(load_recipe("recipe.yaml", ["lora.start_from=finished", "output=next"]), lambda event: None).corpus
    assert [number for number in corpus.eval.numbers.tolist() if number < 12] == held_out
    assert corpus.prompts.is_complete


def test_a_trial_that_a_released_sweep_had_not_begun_gets_the_rows_of_the_others():
    shutil.rmtree("stopped-sweep/trial-2")
    command("sweep", "recipe.yaml", RATES, "output=stopped-sweep", "--keep-all")
    assert_ends_like("stopped-sweep/trial-2", "finished-sweep/trial-2")
