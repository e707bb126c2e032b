"""Pictures in distillation, reward models, rewards and episodes, each against plain transformers."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import logsigmoid

from ft import UserError
from tests.pictures import Plain, picture_rows, save_vision_model, started_adapter, write_pictures
from tests.shipping import command, evaluation
from tests.support import Run, job_for, write_jsonl


def assert_resumes_exactly(whole, base, **blocks):
    Run(base, output="parts", train={"max_steps": 1}, **blocks)
    assert Run(base, output="parts", overwrite=False, **blocks).outcome == whole.outcome


def other_teacher(kind):
    """Other weights, and a processor that cuts pictures into another number of tokens."""
    teacher = save_vision_model(kind, "teacher", seed=1)
    file = teacher / "preprocessor_config.json"
    size = {"longest_edge": 32} if kind == "idefics3" else {"shortest_edge": 4096, "longest_edge": 8192}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": size}))
    return teacher


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_a_teacher_sees_pictures_through_its_own_processor(kind):
    base = save_vision_model(kind)
    adapter = started_adapter(base)
    teacher = other_teacher(kind)
    student, taught = Plain(base, adapter), Plain(teacher)
    rows = picture_rows()
    assert student.inputs(rows[0])["input_ids"].shape != taught.inputs(rows[0])["input_ids"].shape

    def divergence(step):
        own, wanted = (torch.cat([x.logits(row, row["completion"]) for row in step]) for x in (student, taught))
        wanted = wanted.detach().log_softmax(dim=1)
        return (wanted.exp() * (wanted - own.log_softmax(dim=1))).sum(dim=1).mean()

    blocks = {"method": "distill", "distill": {"teacher": teacher, "beta": 0}, "lora": {"start_from": adapter}}
    blocks["data"] = {"train": write_pictures()}
    run = Run(base, **blocks)
    run.assert_equals(student.training(rows, divergence))
    if kind == "idefics3":
        assert_resumes_exactly(run, base, **blocks)
        found = evaluation("run", "--data", write_jsonl("four.jsonl", rows[:4]), "--max-new-tokens", 2)
        assert found["tuned"]["loss"] == pytest.approx(divergence(rows[:4]).item(), rel=2e-3)
        assert "logits differ" in command("export", "run", "--out", "out").stdout


def test_a_student_that_is_its_own_teacher_diverges_nowhere_on_its_own_answers():
    base = save_vision_model("gemma3")
    distill = {"teacher": base, "on_policy": True, "max_new_tokens": 3}
    run = Run(base, method="distill", distill=distill, data={"train": write_pictures()}, train={"max_steps": 1})
    assert run.steps[0]["loss"] == pytest.approx(0, abs=1e-6)


def test_a_teacher_without_a_tower_is_refused(tiny):
    with pytest.raises(UserError, match=r"distill\.teacher: .* takes only text"):
        job_for(save_vision_model(), method="distill", distill={"teacher": tiny()}, data={"train": write_pictures()})


def pair_rows():
    return [
        {"images": x["images"], "prompt": x["prompt"], "chosen": x["completion"], "rejected": "No"}
        for x in picture_rows()
    ]


def plain_score(plain, head, row, answer):
    inputs = plain.inputs(row, answer, closing="\n")
    return plain.model.base_model(**inputs, use_cache=False).last_hidden_state[0, -1] @ head


def card_code(folder):
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    return code.replace("FOLDER_OR_REPO", folder)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3", "mistral3"])
def test_a_reward_model_learns_from_pictures_and_its_export_scores_alike(kind):
    base = save_vision_model(kind)
    rows = pair_rows()
    plain = Plain(base)
    plain.model.requires_grad_(False).get_decoder().requires_grad_(True)
    plain.model.head = torch.nn.Parameter(torch.zeros(32))

    def margins(step):
        sides = [[plain_score(plain, plain.model.head, row, row[x]) for row in step] for x in ("chosen", "rejected")]
        return torch.stack(sides[0]) - torch.stack(sides[1])

    blocks = {"method": "reward", "lora": False, "data": {"train": write_jsonl("pairs.jsonl", rows)}}
    run = Run(base, **blocks)
    run.assert_equals(plain.training(rows, lambda step: -logsigmoid(margins(step)).mean()))
    command("export", "run", "--out", "out")
    loading = card_code("out").partition("reader =")[0]
    exec(loading, names := {})
    exported = names["model"](**plain.inputs(rows[0], "Yes", closing="\n")).logits.item()
    assert exported == pytest.approx(plain_score(plain, plain.model.head, rows[0], "Yes").item(), abs=2e-3)
    if kind == "idefics3":
        assert_resumes_exactly(run, base, **blocks)
        loss = evaluation("run", "--data", "pairs.jsonl")["tuned"]["loss"]
        assert loss == pytest.approx(-logsigmoid(margins(rows)).mean().item(), rel=2e-3)
