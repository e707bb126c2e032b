"""Pictures in distillation, reward models, rewards and episodes, each against plain transformers."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from ft import UserError
from ft.engine.methods.grpo import GrpoMethod
from ft.engine.methods.rewards.rollout import Rollout
from tests.engine.methods.test_episodes import CHATML
from tests.pictures import FAMILIES, Plain, picture_rows, save_vision_model, started_adapter, write_pictures
from tests.shipping import command, evaluation
from tests.support import Run, job_for, method_blocks, write_jsonl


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
        assert "suspicion" in command("audit", "run", "--out", "audit.jsonl").stdout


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
        assert_scores_prompts_with_their_pictures(base, partial(plain_score, plain, plain.model.head))


def assert_scores_prompts_with_their_pictures(base, expected):
    """As a reward of GRPO, from the run and from its export. The policy's system prompt is not the scorer's."""
    row = picture_rows()[8]
    data = {"train": write_jsonl("prompts.jsonl", [{"images": row["images"], "prompt": row["prompt"]}]), "system": "Hi"}
    for scorer in ("run", "out"):
        grpo = {"rewards": [{"name": "model", "args": {"run": str(Path(scorer).absolute())}}], "max_new_tokens": 2}
        job = job_for(base, method="grpo", grpo=grpo, data=data, output="policy")
        (reward,) = job.code.reward_models
        reward.model = reward.frozen.load("cpu", job.planner.hardware)
        rollout = replace(Rollout.blank("row", job.corpus.train.original(0)), text="Yes")
        assert reward([rollout]) == pytest.approx([expected(row, "Yes").item()], abs=2e-3)


TOOLS = '''
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number

def spread(completion_ids, pictures, images):
    assert [[each.size for each in own] for own in pictures] == [[(48, 32)] * len(own) for own in images]
    return [sum(ids) % 5 + sum(x.getpixel((0, 0))[0] for x in own) for ids, own in zip(completion_ids, pictures)]
'''


def test_episodes_with_tools_and_pictures_equal_plain_transformers(monkeypatch):
    kind = "qwen3_vl"
    base = save_vision_model(kind, calls=[{"name": "double", "arguments": {"number": x}} for x in range(64)])
    adapter = started_adapter(base)
    Path("tools.py").write_text(TOOLS)
    rows = [{"images": row["images"], "prompt": row["prompt"]} for row in picture_rows()[:4]]
    grpo = {"tools": ["tools.py:double"], "rewards": ["tools.py:spread"], "generations": 3, "max_new_tokens": 12}
    blocks = {"method": "grpo", "grpo": grpo, "model": {"chat_template": "chatml"}, "lora": {"start_from": adapter}}
    blocks["data"] = {"train": write_jsonl("asked.jsonl", rows * 2)}
    played = []
    play = GrpoMethod._play
    monkeypatch.setattr(GrpoMethod, "_play", lambda *arguments: played.append(play(*arguments)) or played[-1])
    run = Run(base, **blocks)
    assert run.plan["sampler"] == "ft"
    assert run.steps[0]["tools/call_frequency"] > 0

    plain = Plain(base, adapter)
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    steps = iter(played)

    def log_probs(row, episode):
        chat = [{"role": "user", "content": FAMILIES[kind]["place"] * len(row["images"]) + row["prompt"]}]
        options = {"chat_template": CHATML, "add_generation_prompt": True, "tokenize": False}
        text = tokenizer.apply_chat_template(chat, run.record["model"]["task"]["tools"], **options)
        images = {"images": [[Image.open(x) for x in row["images"]]]} if row["images"] else {}
        inputs = dict(plain.processor(text=[text], **images, return_tensors="pt"))
        written = torch.tensor(episode.tokens)
        types = torch.cat([inputs["mm_token_type_ids"], 0 * written[None]], dim=1)
        inputs |= {"input_ids": torch.cat([inputs["input_ids"], written[None]], dim=1), "mm_token_type_ids": types}
        del inputs["attention_mask"]
        logits = plain.model(**inputs, use_cache=False).logits[0, -len(written) - 1 : -1]
        return logits.log_softmax(dim=1)[range(len(written)), written][episode.is_own]

    def loss(step):
        episodes = next(steps)
        own = [log_probs(step[at // 3], episode) for at, episode in enumerate(episodes)]
        torch.testing.assert_close(
            torch.cat(own), torch.tensor([x for each in episodes for x in each.own.log_probs]), atol=1e-3, rtol=0
        )
        rewards = torch.tensor([float(sum(episode.tokens) % 5) for episode in episodes]).view(-1, 3)
        advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-4)
        ratios = ((x - x.detach()).exp().sum() for x in own)
        return -sum(map(torch.mul, ratios, advantages.flatten())) / sum(map(len, own))

    run.assert_equals(plain.training(rows * 2, loss))
    assert_resumes_exactly(run, base, **blocks)
    assert evaluation("run", "--data", "asked.jsonl")["tuned"]["reward"] > 5
    assert "logits differ" in command("export", "run", "--out", "out").stdout


def test_a_reward_model_that_cannot_see_the_pictures_is_refused_unless_the_recipe_hides_them(tiny):
    Run(tiny(), output="scorer", **method_blocks("reward"), train={"max_steps": 1})
    base, row = save_vision_model(), picture_rows()[8]
    data = {"train": write_jsonl("prompts.jsonl", [{"images": row["images"], "prompt": row["prompt"]}])}
    grpo = {"rewards": [{"name": "model", "args": {"run": str(Path("scorer").absolute())}}], "max_new_tokens": 2}
    with pytest.raises(UserError, match=r"(?s)takes only text.*show_media: false"):
        job_for(base, method="grpo", grpo=grpo, data=data)
    assert job_for(base, method="grpo", grpo=grpo | {"show_media": False}, data=data).code.reward_models
