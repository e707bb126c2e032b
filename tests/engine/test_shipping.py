"""When a run evaluates, what it compares, and which weights it ships."""

import json
import shutil
import string

import numpy as np
import pytest
import torch

from ft.cli.run import _outcome
from ft.engine.train.criterion import Criterion
from tests.engine.test_resume import on_a_cpu, stop
from tests.support import Run, chat_tokens, job_for, method_blocks, plain_loss, plain_model, write_chats, write_jsonl

LABELS = ["no", "not so", "yes", "yet"]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def row_figures(run):
    lines = map(json.loads, (run.folder / "eval_rows.jsonl").read_text().splitlines())
    return {line["step"]: line["rows"] for line in lines}


@on_a_cpu
def test_a_run_that_overfits_ships_its_best_weights_also_after_a_stop(tiny):
    held = [chat(f"Note {number}?", "aafzyx") for number in range(8)]
    train = {"max_steps": 14, "eval_every": 2, "learning_rate": 0.03, "keep_checkpoints": 1}
    blocks = {"lora": False, "data": {"eval": write_chats("held.jsonl", held), "choices": "off"}, "train": train}
    stop(tiny(), 9, "ctrl-c", **blocks)
    run = Run(tiny(), overwrite=False, **blocks)
    best = min(run.evaluations, key=lambda line: line["eval_loss"])
    assert 0 < best["step"] == run.summary.model_step < 9
    assert run.checkpoints == [best["step"], 14]
    loss = plain_loss(plain_model(run.model), list(map(chat_tokens, held))).item()
    assert loss == pytest.approx(run.summary.eval_loss, rel=1e-4)
    assert loss == pytest.approx(sum(row_figures(run)[best["step"]]) / (8 * 7), rel=1e-4)
    assert (run.summary.loss, run.summary.has_helped) == (run.steps[best["step"] - 1]["loss"], True)
    assert f"kept step {best['step']}: loss {run.summary.loss:.4f}  eval loss {loss:.4f}" in _outcome(run.summary, "9")
    for folder in (run.model, run.folder / "checkpoints" / f"step-{best['step']:06d}"):
        shutil.rmtree(folder)
    again = Run(tiny(), overwrite=False, **blocks)
    assert (again.summary.model_step, "missing or damaged" in again.notices) == (14, True)


def test_step_0_is_never_shipped_and_the_summary_says_that_the_run_did_not_help(tiny):
    held = [chat(f"Note {number}?", string.ascii_uppercase + string.digits) for number in range(5)]
    train = {"max_steps": 6, "eval_every": 3, "learning_rate": 0.03}
    run = Run(tiny(), lora=False, data={"eval": write_chats("held.jsonl", held)}, train=train)
    assert min(run.evaluations, key=lambda line: line["eval_loss"])["step"] == 0
    assert (run.summary.has_helped, "did not help" in run.notices) == (False, True)
    assert run.summary.model_step > 0


def plain_choice(model, question):
    """The label that taking the likeliest token at each fork leads to."""
    ids, labels = chat_tokens(chat(question, "a"))
    start = next(place for place, label in enumerate(labels) if label != -100)
    left = {label: chat_tokens(chat(question, label))[0][start:] for label in LABELS}
    ids = ids[:start]
    while len(left) > 1:
        logits = model(input_ids=torch.tensor([ids])).logits[0, -1]
        ids.append(max({tokens[0] for tokens in left.values()}, key=lambda token: logits[token]))
        left = {label: tokens[1:] for label, tokens in left.items() if tokens[0] == ids[-1]}
    return next(iter(left))


@pytest.mark.parametrize(("method", "train_on"), [("sft", "assistant"), ("sft", "all"), ("distill", "assistant")])
def test_labels_are_judged_by_their_accuracy(tiny, method, train_on):
    rows = [chat(f"{LABELS[number % 4][-1] * 5} {number}", LABELS[number % 4]) for number in range(24)]
    held = [*rows[12:], chat("Other?", "unheard of")]
    data = {"train": write_chats("labels.jsonl", rows[:12]), "eval": write_chats("held.jsonl", held)}
    blocks = method_blocks(method, tiny("wide")) | {"data": data | {"train_on": train_on}}
    run = Run(tiny(), **blocks, train={"max_steps": 2})
    model = plain_model(tiny(), run.model)
    hits = [plain_choice(model, question["content"]) == answer["content"] for question, answer in held]
    assert 0 < sum(hits) < len(hits)
    assert (row_figures(run)[2], run.summary.eval_accuracy) == (hits, pytest.approx(np.mean(hits)))
    if (method, train_on) == ("sft", "assistant"):
        assert run.summary.eval_loss == pytest.approx(plain_loss(model, list(map(chat_tokens, held))).item(), rel=1e-4)


@pytest.mark.parametrize(("method", "figure"), [("dpo", "accuracy"), ("kto", "accuracy"), ("grpo", "reward")])
def test_pairs_go_by_accuracy_and_grpo_by_its_sampled_reward(tiny, method, figure):
    blocks = method_blocks(method)
    blocks["data"]["eval"] = 0.5
    run = Run(tiny(), **blocks, train={"max_steps": 1})
    assert job_for(tiny(), **blocks).criterion.figure == f"eval_{figure}"
    assert np.mean(row_figures(run)[1]) == pytest.approx(getattr(run.summary, f"eval_{figure}"), abs=1e-4)
    assert ("(sampled)" in _outcome(run.summary, "")) == (method == "grpo")


def test_a_climbing_loss_does_not_outweigh_a_rising_accuracy():
    figures = [(2, 0.2), (0.5, 0.7), (0.9, 0.8), (1.5, 0.8)]
    lines = [{"step": step, "eval_loss": x, "eval_accuracy": hits} for step, (x, hits) in enumerate(figures)]
    assert (Criterion("eval_accuracy").best(lines)["step"], Criterion().best(lines)["step"]) == (2, 1)
    assert not Criterion("eval_accuracy", chance=0.8).has_helped(lines[0], lines[2])


def test_only_a_clear_difference_counts():
    random = np.random.RandomState(0)
    prompts = np.arange(200)
    tries = [random.rand(2, 200) < 0.7 for _ in range(400)]
    assert sum(Criterion("eval_accuracy").is_clearly_better(*each.astype(float), prompts) for each in tries) < 20
    right, wrong = np.ones(200), (prompts >= 6).astype(float)
    assert Criterion("eval_accuracy").is_clearly_better(right, wrong, prompts)
    assert not Criterion("eval_accuracy").is_clearly_better(wrong, right, prompts)
    assert not Criterion("eval_accuracy").is_clearly_better(right, wrong, prompts // 3)  # only two prompts differ
    losses = 1 + random.rand(200)
    assert Criterion().is_clearly_better(losses, losses * 1.05, prompts)
    assert not Criterion().is_clearly_better(losses, losses * 1.001, prompts)


@pytest.mark.parametrize(("epochs", "every"), [(1, None), (3, None), (10, 50), (100, 200)])
def test_evaluations_take_at_most_a_tenth_of_the_tokens(tiny, epochs, every):
    rows = write_jsonl("rows.jsonl", [{"input_ids": [1, 2, number]} for number in range(100)])
    assert job_for(tiny(), data={"train": rows, "eval": 0.2}, train={"epochs": epochs}).eval_every == every
