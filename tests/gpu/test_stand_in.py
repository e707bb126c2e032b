"""The stand-in catches what a card would show, and leaves nothing behind."""

import pytest
import torch

from ft.engine.device import graphs
from ft.engine.device.detect import detect
from ft.engine.device.graphs import Capture
from ft.engine.methods import sft
from ft.engine.model import replay
from ft.kernels.dispatch import pick
from ft.kernels.gated import forward as gated_forward
from tests.gpu.stand_in import CardRun, stand_in


def on_card(*shape):
    return torch.ones(shape, device="cuda")


def test_results_and_gradients_lie_where_their_inputs_do():
    with stand_in():
        weight = on_card(3).requires_grad_()
        total = (torch.nn.functional.pad(weight, (0, 1)) * torch.tensor(2.0)).sum()
        total.backward()
        assert [x.device.type for x in (total, weight.grad, total.cpu(), torch.ones(1))] == ["cuda"] * 2 + ["cpu"] * 2
        assert weight.new_empty(2).isnan().all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_card(3) + torch.ones(3), "device mismatch: add"),
        (lambda: torch.ones(3)[on_card(1).long()], "device mismatch: indexing"),
        (lambda: on_card(3).numpy(), "device mismatch: NumPy"),
        (lambda: pick(gated_forward, "triton")(on_card(1, 4), torch.ones(1, 4), "silu"), "device mismatch: the kernel"),
        (lambda: on_card(3).to("cpu", non_blocking=True).tolist(), "read before the host has waited"),
    ],
)
def test_a_mistake_fails_the_test_even_if_its_error_is_caught(mistake, message):
    with pytest.raises(AssertionError, match=message), stand_in(), pytest.raises(RuntimeError):
        mistake()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x.new_tensor([1.0]),
        lambda x: x.repeat_interleave(x.long()),
    ],
)
def test_a_wait_is_counted_and_cannot_be_captured(wait):
    with stand_in() as gpu:
        wait(on_card(3))
        assert len(gpu.activity.waits) == 1
        with pytest.raises(RuntimeError, match="cannot be captured"):
            Capture()(lambda: wait(on_card(3)))


def test_a_capture_computes_nothing_and_a_replay_runs_no_python():
    with stand_in():
        count = on_card(1)
        factors = [2.0]
        (doubled,), replay = Capture()(lambda: (count.add_(1) * factors[0],))
        assert count.item() == 1 and doubled.isnan().all()
        factors[0] = 10.0
        replay()
        assert (count.item(), doubled.item()) == (2, 4)


def test_a_graph_is_stale_once_a_tensor_that_it_reads_is_freed():
    with pytest.raises(AssertionError, match="stale graph: it reads a tensor"), stand_in():
        weight = on_card(3)
        _, replay = Capture()(lambda: (weight * 2,))
        weight.data = on_card(3)
        with pytest.raises(RuntimeError):
            replay()


def test_a_graph_is_stale_once_another_of_its_stream_is_destroyed(monkeypatch):
    with pytest.raises(AssertionError, match="stale graph: its cuBLAS workspace"), stand_in():
        with monkeypatch.context() as patch:
            only = torch.cuda.Stream()
            patch.setattr(graphs, "_stream", lambda device, number: only)
            matrix = on_card(2, 2)
            _, replay = Capture()(lambda: (matrix @ matrix,))
            Capture()(lambda: (matrix @ matrix,))
        with pytest.raises(RuntimeError):
            replay()


def test_a_run_fails_if_it_loses_its_graphs_or_waits_twice_in_a_step(tiny, monkeypatch):
    states = replay.flat_states
    loss = sft.sft_loss
    monkeypatch.setattr(replay, "flat_states", lambda model, ids, *rest: states(model, ids.cpu().cuda(), *rest))
    monkeypatch.setattr(sft, "sft_loss", lambda log_probs, tokens: loss(log_probs, tokens) + 0 * log_probs[0].item())
    run = CardRun(tiny(), model={"dtype": "float32"})
    with pytest.raises(AssertionError, match=r"lost a fast path.*a download waits for the device"):
        run.assert_fast()
    with pytest.raises(AssertionError, match="waits more than once"):
        run.assert_fast(graphs=False)


def test_every_patch_is_undone():
    before = dict(vars(torch.cuda)), torch.autocast.__init__, pick(gated_forward, "triton")
    with stand_in():
        assert detect().device == "cuda"
    assert (dict(vars(torch.cuda)), torch.autocast.__init__, pick(gated_forward, "triton")) == before
    assert detect().device == "cpu"
