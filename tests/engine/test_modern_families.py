"""Hybrids, experts and latent attention: each method's steps equal those of a plain loop, one row at a time."""

from pathlib import Path

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from ft import UserError
from ft.tools.tiny import save_tiny_model
from tests.engine.methods.test_grpo import PROMPTS, Watched
from tests.engine.methods.test_preferences import PAIRS, SYSTEM, plain_dpo
from tests.engine.test_equality import assert_two_short_rows_train_as_plain
from tests.families import FAMILIES
from tests.support import (
    CHATS,
    TOKENIZER,
    Run,
    chat_tokens,
    job_for,
    needs_c,
    needs_triton_loops,
    plain_loss,
    plain_model,
    plain_training,
    save_own_adapter,
    write_jsonl,
)

MODERN = ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "gemma4", "gpt_oss", "deepseek_v3", "glm4_moe", "nemotron_h", "lfm2"]


def plain_steps(model, losses):
    """The loss and gradient norm of each step. `losses` is lazy, so that each sees the steps before it."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.AdamW(weights, 3e-3, weight_decay=0), []
    for loss in losses:
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def sft(base, adapter, **blocks):
    return Run(base, **blocks), plain_training(plain_model(base, adapter))


def dpo(base, adapter, **blocks):
    data = {"train": write_jsonl("pairs.jsonl", PAIRS), "system": SYSTEM}
    run = Run(base, method="dpo", data=data, train={"batch_size": 3}, **blocks)
    return run, plain_dpo(plain_model(base, adapter), plain_model(base, adapter))


def grpo(base, adapter, **blocks):
    reward, model = (
        Watched(lambda completion_ids, **_: [sum(x) % 7 for x in completion_ids]),
        plain_model(base, adapter),
    )
    data = {"train": write_jsonl("prompts.jsonl", PROMPTS[:3]), "chat": False}
    settings = {"rewards": [reward], "generations": 3, "max_new_tokens": 3}
    run = Run(base, method="grpo", data=data, grpo=settings, train={"batch_size": 1}, **blocks)
    assert run.plan["sampler"] == "ft"

    def loss(row, completions):
        rewards, prompt = torch.tensor([sum(x) % 7.0 for x in completions]), TOKENIZER.encode(row["prompt"])
        sums = torch.stack([-len(x) * plain_loss(model, [(prompt + x, [-100] * len(prompt) + x)]) for x in completions])
        ratios = sums - sums.detach() + torch.tensor(list(map(len, completions)))
        return -(ratios * (rewards - rewards.mean()) / (rewards.std() + 1e-4)).sum() / sum(map(len, completions))

    return run, plain_steps(model, map(loss, PROMPTS, reward.completions))


def assert_equals_plain(base, method, full, engine):
    adapter = None if full else save_own_adapter(base)
    run, history = method(base, adapter, engine=engine, lora=False if full else {"start_from": adapter})
    assert len(history) == 3
    for step, (own, expected) in enumerate(zip(run.history, history, strict=True)):
        assert own == pytest.approx(expected, rel=1e-3 if step else 1e-4, abs=1e-6)
    assert (run.plan["packing"] != "padded", run.plan["share_prefixes"]) == (True, True)
    assert all(line["computed_tokens"] < line["tokens"] for line in run.steps) or run.plan["packing"] == "packed"
    return run


# Each pair of family, method, and adapter or full training occurs.
@pytest.mark.parametrize(
    ("family", "method", "full"),
    [
        (family, method, (row + column) % 3 == 0)
        for row, family in enumerate(MODERN)
        for column, method in enumerate([sft, dpo, grpo])
    ],
)
def test_three_steps_of_each_method(tiny, family, method, full):
    run = assert_equals_plain(tiny(family), method, full, {})
    assert run.record["route"]["joined"]


@needs_c
@pytest.mark.parametrize(
    ("family", "full"), [("qwen3_5_moe", False), ("nemotron_h", True), ("gemma4", False), ("deepseek_v3", True)]
)
def test_the_c_kernels_with_recomputation(tiny, family, full):
    run = assert_equals_plain(tiny(family), sft, full, {"kernels": "c", "attention": "c", "recompute": "all"})
    assert (run.record["route"]["scan"] == "c") == (family in ("qwen3_5_moe", "nemotron_h"))


@pytest.mark.parametrize(("family", "full"), [("qwen3_next", False), ("gpt_oss", False), ("mamba2", True)])
def test_flat_rows_need_no_fused_layers(tiny, family, full):
    assert_equals_plain(tiny(family), sft, full, {"kernels": "off", "packing": "packed", "micro_batch_tokens": 150})


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_granite_4_without_experts_is_fused_whole_with_its_scaled_updates(full):
    kind, settings = FAMILIES["granitemoehybrid"]
    dense = {"num_local_experts": 0, "residual_multiplier": 0.6, "position_embedding_type": "rope" if full else "nope"}
    base = save_tiny_model(Path("granite"), kind, **settings | dense)
    assert all(layer.is_fused_whole for layer in job_for(base).planner.model.layers)
    assert assert_equals_plain(base, sft, full, {}).record["route"]["joined"]


@needs_triton_loops
def test_the_triton_kernels(tiny):
    assert_two_short_rows_train_as_plain(tiny("qwen3_5_moe"), {"kernels": "triton"})


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_bfloat16_keeps_the_fast_path(tiny, family, full):
    adapter = None if full else save_own_adapter(tiny(family))
    run = Run(tiny(family), model={"dtype": "bfloat16"}, lora=False if full else {"start_from": adapter})
    plain = plain_training(plain_model(tiny(family), adapter))
    assert [loss for loss, _ in run.history] == pytest.approx([loss for loss, _ in plain], rel=0.01)
    run.assert_equals(plain, first=0.2, later=0.2)  # rounding sends a few tokens to another of the four experts
    assert (run.plan["share_prefixes"], run.record["route"]["joined"]) == (True, True)


@pytest.mark.parametrize(
    ("family", "full", "engine"),
    [
        ("qwen3_moe", False, {}),
        ("qwen3_5_moe", True, {"packing": "packed", "micro_batch_tokens": 100, "recompute": "all"}),
        ("gpt_oss", True, {"packing": "padded", "kernels": "off"}),
    ],
    ids=str,
)
def test_the_router_loss_is_that_of_transformers_over_the_whole_step(tiny, family, full, engine):
    adapter = None if full else save_own_adapter(tiny(family))
    model, rows, balances = plain_model(tiny(family), adapter), list(map(chat_tokens, CHATS)), []

    def loss(start):
        own = rows[start : start + 4]
        by_row = [model(input_ids=torch.tensor([ids]), output_router_logits=True).router_logits for ids, _ in own]
        by_layer = tuple(map(torch.cat, zip(*by_row, strict=True)))
        balances.append(load_balancing_loss_func(by_layer, by_layer[0].shape[1], top_k=2))
        return plain_loss(model, own) + 5 * balances[-1]

    run = Run(tiny(family), train={"router_loss": 5}, engine=engine, lora=False if full else {"start_from": adapter})
    run.assert_equals(plain_steps(model, map(loss, (0, 4, 8))))
    assert [line["router_loss"] for line in run.steps] == pytest.approx([x.item() for x in balances], rel=1e-3)


@pytest.mark.parametrize(("family", "cause"), [("llama", "no experts"), ("deepseek_v3", "not balanced by a loss")])
def test_a_router_loss_that_would_do_nothing_is_refused_before_the_weights_load(tiny, family, cause):
    with pytest.raises(UserError, match=rf"(?s)train\.router_loss.*{cause}"):
        job_for(tiny(family), train={"router_loss": 0.01})
