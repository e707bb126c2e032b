"""The training pass through graphs. Whole runs on the stand-in are in `tests/gpu/test_runs.py`."""

from dataclasses import replace

import pytest
import torch

from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.data.pack import micro_batches
from ft.engine.device.graphs import Capture
from ft.engine.model.load import load_model
from ft.engine.model.replay import ReplayedPass
from ft.engine.train.method import build_method
from ft.engine.train.step import Stepper
from ft.kernels.dispatch import pick
from ft.kernels.grouped import multiply_groups
from tests.gpu.stand_in import any_card, stand_in
from tests.support import (
    Run,
    job_for,
    method_blocks,
    needs_triton_loops,
    plain_model,
    plain_training,
    save_adapter,
)


def loaded(base, device="cuda", **blocks):
    job = job_for(base, engine={"device": "cpu", "packing": "packed", "micro_batch_tokens": 128}, **blocks)
    return job, load_model(job.base, device, "float32")


def train(job, model, largest=128, **changes):
    """Each step's loss and gradient norm. On a card the passes are replayed."""
    with model.using(replace(job.provisional_plan.route, **changes)):
        if model.device.type == "cuda" and not model.replay:
            assert ReplayedPass(model).start(largest) is None
        stepper = Stepper(model, build_method(job, model, job.provisional_plan, [].append)[0], job.recipe.train)
        optimizer = torch.optim.SGD(model.trainable.values(), 0.5)
        history = []
        for step in job.schedule:
            result = stepper.backward(step)
            history += [result.loss, result.grad_norm]
            optimizer.step()
            optimizer.zero_grad()
    return history


@pytest.fixture
def eager(tiny):
    return pytest.approx(train(*loaded(tiny(), "cpu")), rel=2e-4)


def test_the_largest_size_is_captured_first_and_again_when_a_larger_one_comes(tiny, eager, monkeypatch):
    sizes = []
    captured = ReplayedPass._captured
    monkeypatch.setattr(ReplayedPass, "_captured", lambda *given: sizes.append(given[1].tokens) or captured(*given))
    with any_card():
        assert train(*loaded(tiny()), largest=64) == eager
    assert sizes[:3] == [64, 32, 128]
    assert len(sizes) - 3 <= len(set(sizes)) + 1


@pytest.mark.parametrize("backend", ["cudnn", "varlen"])
def test_a_library_that_is_picked_is_replayed_too(tiny, eager, backend):
    alone = {"packing": "padding_free", "micro_batch_tokens": 1, "share_prefixes": False}
    with stand_in():
        job, model = loaded(tiny())
        with model.using(job.provisional_plan.route):
            assert ReplayedPass(model).start(128) is None
        assert train(job, model, picks=dict.fromkeys(EXAMPLES, Pick(backend).as_json()), **alone) == eager
    assert any(shape.layout.pick.backend == backend for shape in model.replay._graphs)


def test_the_head_runs_only_where_it_is_supervised(tiny, monkeypatch):
    from ft.engine.model.heads import tokens

    seen = []
    head = tokens.head_log_probs
    monkeypatch.setattr(tokens, "head_log_probs", lambda x, *others: seen.append(len(x)) or head(x, *others))
    with any_card():
        job, model = loaded(tiny())
        monkeypatch.setattr(ReplayedPass, "_difference", lambda self: None)
        train(job, model)
    assert sum(seen) == sum(step.supervised_tokens for step in job.schedule)


def test_a_capture_that_fails_in_the_middle_of_a_step_costs_only_the_graphs(tiny, eager, monkeypatch):
    capture = Capture.__call__

    def failing(*given):
        if gpu.activity.captures == 5:
            raise RuntimeError("operation not permitted")
        return capture(*given)

    monkeypatch.setattr(Capture, "__call__", failing)
    problems = []
    with stand_in() as gpu:
        job, model = loaded(tiny())
        monkeypatch.setattr(ReplayedPass, "on_failure", problems.append)
        assert train(job, model) == eager
    assert model.replay is None
    assert len(problems) == 1


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_step_waits_for_the_device_once_and_lays_out_the_next_before_that(tiny, method, monkeypatch):
    job, model = loaded(tiny(), "cpu", **method_blocks(method))
    first, second, _ = job.schedule
    happened = []
    as_list = torch.Tensor.tolist
    monkeypatch.setattr(
        "ft.engine.methods.method.micro_batches", lambda *given: happened.append("lay") or micro_batches(*given)
    )
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: happened.append("wait") or as_list(x))
    with model.using(replace(job.provisional_plan.route, micro_batch_tokens=64)):
        stepper = Stepper(model, build_method(job, model, job.provisional_plan, None)[0], job.recipe.train)
        happened.clear()
        stepper.backward(first, second)
        stepper.backward(second)
    assert happened == ["lay", "lay", "wait", "wait"]


def test_a_replay_that_differs_is_not_used(tiny, monkeypatch):
    monkeypatch.setattr(Capture, "_replay", lambda self, index: None)
    with any_card():
        job, model = loaded(tiny())
        with model.using(job.provisional_plan.route):
            assert "differs" in ReplayedPass(model).start(128)
    assert model.replay is None


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("full", [False, True])
def test_real_graphs_train_as_plain_pytorch(tiny, full, recompute):
    adapter = None if full else save_adapter(tiny("wide"))
    engine = {"cuda_graphs": True, "micro_batch_tokens": 128, "recompute": recompute}
    run = Run(tiny("wide"), lora=False if full else {"start_from": adapter}, engine=engine)
    run.assert_equals(plain_training(plain_model(tiny("wide"), adapter)))
    assert run.plan["cuda_graphs"] is True


@needs_triton_loops
def test_the_grouped_kernels_read_their_groups_on_the_device():
    """So a replay follows another routing. The twins read them on the host."""
    rows = torch.randn(24, 16)
    matrices = torch.randn(3, 16, 16)
    ends = torch.tensor([3, 3, 24], dtype=torch.int32)
    with any_card(interpreted=["grouped"]):
        inputs = [rows.cuda(), matrices.cuda(), torch.tensor([8, 16, 24], dtype=torch.int32).cuda()]
        capture = Capture()
        capture.warm_up(lambda: pick(multiply_groups, "triton")(*inputs))
        (products,), replay = capture(lambda: (pick(multiply_groups, "triton")(*inputs),))
        inputs[2].copy_(ends)
        replay()
        products = products.cpu()
    torch.testing.assert_close(products, multiply_groups(rows, matrices, ends), atol=1e-4, rtol=1e-4)
