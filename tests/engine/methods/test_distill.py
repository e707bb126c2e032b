import json
import math

import pytest
import torch
from trl import DistillationConfig, DistillationTrainer

from ft import UserError
from ft.engine.model.teacher import Teacher
from ft.kernels.dispatch import pick
from ft.kernels.divergence import Divergence, divergence_
from ft.kernels.logprobs import LogitTransform
from ft.tools.bench import peer
from ft.tools.bench.benchmark import _Benchmark
from ft.tools.tiny import save_tiny_model, tiny_tokenizer
from tests.engine.methods.peers import SAME_TRAINING, loss_and_norm, trl_history
from tests.engine.methods.test_reward import ft
from tests.properties import given, st
from tests.support import (
    CHATS,
    DEVICE,
    Run,
    chat_tokens,
    job_for,
    load_recipe,
    needs_triton_loops,
    plain_model,
    recipe_for,
    save_adapter,
    write_jsonl,
)

PROMPTS = [{"prompt": f"Say something about {index}:"} for index in range(6)]


def plain_divergence(student, teacher, beta):
    own, taught = student.log_softmax(dim=1), teacher.log_softmax(dim=1)

    def kl(one, other):
        return (one.exp() * (one - other)).sum(dim=1)

    if beta in (0, 1):
        return kl(own, taught) if beta else kl(taught, own)
    mixture = torch.logaddexp(own + math.log(1 - beta), taught + math.log(beta))
    return beta * kl(taught, mixture) + (1 - beta) * kl(own, mixture)


def plain_steps(student, teacher, beta=0.0, temperature=1.0):
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.AdamW(weights, 3e-3, weight_decay=0), []
    width = min(each.config.vocab_size for each in (student, teacher))

    def logits(model, rows):
        own = (model(torch.tensor([ids])).logits[0, :-1][torch.tensor(labels[1:]) >= 0] for ids, labels in rows)
        return torch.cat(list(own))[:, :width] / temperature

    for start in range(0, len(CHATS), 4):
        rows = list(map(chat_tokens, CHATS[start : start + 4]))
        loss = plain_divergence(logits(student, rows), logits(teacher, rows).detach(), beta).mean()
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def assert_kernel_equals_autograd(implementation, beta, width, cap, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    student, teacher = (4 * torch.randn(2, 3, width + 2, generator=generator)).to(DEVICE, dtype)[:, :, :width]
    kind, grad = (
        Divergence(beta, LogitTransform(0.7, cap), LogitTransform(1.3, 2 * cap)),
        torch.arange(1.0, 4).to(DEVICE),
    )
    exact = student.double().requires_grad_()
    expected = plain_divergence(kind.student(exact), kind.teacher(teacher.double()), beta)
    expected.backward(grad.double())
    kernel, before = pick(divergence_, implementation), student.clone()
    torch.testing.assert_close(kernel(student, teacher, kind, None), expected.float(), rtol=1e-4, atol=1e-5)
    assert student.equal(before)
    kernel(student, teacher, kind, grad)
    torch.testing.assert_close(student.float(), exact.grad.float(), rtol=1e-4 + torch.finfo(dtype).eps, atol=1e-5)


@given(st.sampled_from([0, 0.01, 0.5, 0.99, 1]), st.integers(1, 300), st.sampled_from([0.0, 3.0]), st.integers(0, 99))
def test_the_twin_equals_autograd(beta, width, cap, seed):
    assert_kernel_equals_autograd("torch", beta, width, cap, seed)


@needs_triton_loops
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(("width", "cap", "dtype"), [(4200, 0.0, torch.float32), (37, 3.0, torch.bfloat16)], ids=str)
def test_the_triton_kernel_equals_autograd(beta, width, cap, dtype):
    assert_kernel_equals_autograd("triton", beta, width, cap, dtype=dtype)


@pytest.mark.parametrize(
    ("student", "teacher", "adapter", "distill", "engine"),
    [
        ("llama", "wide", {}, {}, {}),
        ("gemma2", "granite", None, {"beta": 1.0, "temperature": 2.0}, {"micro_batch_tokens": 1}),
        ("qwen2", "bloom", {"target_modules": ["q_proj", "lm_head"]}, {"beta": 0.3}, {"packing": "packed"}),
        ("cohere", "gemma2", {}, {"beta": 0.5, "temperature": 0.7}, {"packing": "padded", "kernels": "off"}),
    ],
    ids=str,
)
def test_it_equals_plain_pytorch_across_families(tiny, student, teacher, adapter, distill, engine):
    start = None if adapter is None else save_adapter(tiny(student), **adapter)
    own = {"distill": {"teacher": tiny(teacher), **distill}, "lora": {"start_from": start} if start else False}
    run = Run(tiny(student), method="distill", engine=engine, **own)
    run.assert_equals(plain_steps(plain_model(tiny(student), start), plain_model(tiny(teacher)), **distill))


def test_vocabularies_may_differ_in_padding_and_in_nothing_else(tiny, tmp_path):
    padded = save_tiny_model(tmp_path / "padded", vocab_size=500)
    for student, teacher in ((padded, tiny()), (tiny(), padded)):
        run = Run(student, method="distill", distill={"teacher": teacher}, lora=False)
        run.assert_equals(plain_steps(plain_model(student), plain_model(teacher)))
    data = {"train": write_jsonl("prompts.jsonl", PROMPTS)}
    sampling = Run(
        padded, method="distill", distill={"teacher": tiny(), "on_policy": True, "max_new_tokens": 9}, data=data
    )
    assert sampling.steps[0]["supervised_tokens"] < 4 * 9
    (other := tiny_tokenizer()).add_tokens(["<new>"])
    with pytest.raises(UserError, match=r"(?s)distill.teacher.*another tokenizer.*'<new>', which is missing here"):
        job_for(tiny(), method="distill", distill={"teacher": save_tiny_model(tmp_path / "other", tokenizer=other)})


def test_a_teacher_on_the_same_base_shares_its_weights_and_eval_gives_the_divergence(tiny, monkeypatch):
    teacher, start, shared = Run(tiny(), output="teacher", train={"learning_rate": 0.05}), save_adapter(tiny()), []
    divergences = Teacher.divergences

    def watched(self, student, batch):
        own, theirs = (
            {x.data_ptr() for x in m.module.parameters() if x.ndim > 1 and not x.requires_grad}
            for m in (student, self.model)
        )
        shared.append(own == theirs)
        return divergences(self, student, batch)

    monkeypatch.setattr(Teacher, "divergences", watched)
    own = {"distill": {"teacher": "teacher"}, "lora": {"start_from": start}, "data": {"eval": "chats.jsonl"}}
    run = Run(tiny(), method="distill", **own)
    run.assert_equals(plain_steps(plain_model(tiny(), start), plain_model(tiny(), teacher.model)))
    assert set(shared) == {True}
    summary = json.loads(ft("eval", "run", "--json", "--max-new-tokens", 2))
    expected = [line["eval_loss"] for line in run.evaluations]
    assert [summary["base"]["loss"], summary["tuned"]["loss"]] == pytest.approx(expected, rel=1e-4)
    Run(tiny(), output="teacher")
    with pytest.raises(UserError, match="differs in the teacher"):
        Run(tiny(), overwrite=False, method="distill", **own)


def test_on_fixed_answers_it_equals_trls_gkd(tiny, tmp_path, monkeypatch):
    own = {"method": "distill", "distill": {"teacher": tiny("wide"), "beta": 0.4}, "train": {"max_steps": 2}}
    own["lora"], losses = {"start_from": save_adapter(tiny())}, []
    monkeypatch.setattr(peer, "tell_step", lambda device, loss: losses.append(loss))
    benchmark = _Benchmark(load_recipe(recipe_for(tiny(), **own)), 2, tmp_path, lambda event: None)
    peer.train(benchmark._peer_task({"micro_batch": 2, "recompute": False}))
    assert [loss for loss, _ in Run(tiny(), output="ours", **own).history] == pytest.approx(losses, rel=1e-4)


def test_on_its_own_answers_it_equals_trl(tiny, monkeypatch):
    answers, readable, start = [], Teacher.readable, save_adapter(tiny())
    monkeypatch.setattr(Teacher, "readable", lambda *given: answers.append(given[2]) or readable(*given))
    distill = {"teacher": tiny("wide"), "on_policy": True, "max_new_tokens": 6, "beta": 1.0, "temperature": 0.8}
    data = {"train": write_jsonl("prompts.jsonl", PROMPTS), "chat": False}
    run = Run(tiny(), method="distill", distill=distill, data=data, lora={"start_from": start}, train={"batch_size": 2})

    class Replaying(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *others, **options):
            return [answers.pop(0) for _ in prompt_ids]

    own = {"per_device_train_batch_size": 2, "max_steps": 3, "shuffle_dataset": False, "beta": 1.0, "temperature": 0.8}
    config, teacher = DistillationConfig(**SAME_TRAINING, **own), plain_model(tiny("wide"))
    logs = trl_history(Replaying, config, plain_model(tiny(), start), PROMPTS, teacher_model=teacher)
    run.assert_equals(loss_and_norm(logs))
    monkeypatch.undo()
    assert json.loads(ft("eval", run.folder, "--data", data["train"], "--json"))["tuned"]["loss"] > 0


def test_logits_exist_for_one_chunk_at_a_time(tiny, monkeypatch):
    sizes, own = [], Teacher._logits
    monkeypatch.setattr(Teacher, "_logits", lambda self, features: sizes.append(len(features)) or own(self, features))
    monkeypatch.setattr("ft.engine.plan.memory._HEAD_CHUNK_LOGITS", {DEVICE: 1})
    data = {"train": write_jsonl("long.jsonl", [{"text": "abc " * 100}])}
    run = Run(tiny(), method="distill", distill={"teacher": tiny("wide")}, data=data)
    assert (sum(sizes), max(sizes)) == (run.steps[0]["supervised_tokens"], 100)


def test_the_memory_plan_counts_the_teacher_unless_it_shares_the_base(tiny):
    def weights(**blocks):
        return job_for(tiny(), **blocks).provisional_plan.memory.weights

    size = 4 * sum(weight.numel() for weight in plain_model(tiny("wide")).parameters())
    assert weights(method="distill", distill={"teacher": tiny("wide")}) - weights() == size
    assert weights(method="distill", distill={"teacher": tiny()}) - weights() < size / 2
