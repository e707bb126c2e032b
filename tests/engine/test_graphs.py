import pytest
import torch

from ft.engine.device.graphs import BucketedGraphs
from tests.gpu.stand_in import any_card


@pytest.fixture(autouse=True)
def gpu():
    with any_card() as device:
        yield device


def attention_like(x, mask, gain):
    """The first output treats positions independently. The second sums over them, and the third counts padding."""
    return x * gain + 1, mask @ x, mask * 2, x.sum(0)


def inputs(size, device="cuda"):
    generator = torch.Generator().manual_seed(size)
    return [torch.randn(shape, generator=generator).to(device) for shape in ((size, 8), (size, size), (8,))]


def graphs_for(function=attention_like, **options):
    graphs = BucketedGraphs(function, [128, 32, 64], [(0,), (0, 1), ()], [(0,), (0,), (0, -1), ()], **options)
    graphs.warm_up(*inputs(5))
    return graphs


@pytest.mark.parametrize(("size", "computed"), [(1, 32), (32, 32), (33, 64), (128, 128), (129, 129)])
def test_the_smallest_bucket_that_holds_the_input_is_used(size, computed):
    def counting(x, mask, gain):
        return *attention_like(x, mask, gain)[:3], (x * 0 + 1).sum(0)

    outputs = graphs_for(counting)(*inputs(size))
    assert [x.shape for x in outputs] == [x.shape for x in attention_like(*inputs(size))]
    assert outputs[3][0] == computed


def test_exact_at_a_buckets_size_and_within_rounding_when_padded():
    graphs = graphs_for()
    assert graphs.problem is None
    assert all(map(torch.equal, graphs(*inputs(64)), attention_like(*inputs(64))))
    padded, eager = graphs(*inputs(40)), attention_like(*inputs(40))
    assert torch.equal(padded[0], eager[0])
    torch.testing.assert_close(padded, eager, atol=1e-4, rtol=1e-4)


def test_one_call_leaves_nothing_behind_for_the_next():
    graphs = graphs_for()
    first = graphs(*inputs(40))
    kept = [x.clone() for x in first]
    graphs(*(x * torch.nan for x in inputs(64)))
    assert all(map(torch.equal, first, kept))
    assert all(map(torch.equal, graphs(*inputs(40)), kept))


def test_it_is_eager_when_off_on_a_cpu_before_warm_up_or_for_another_kind_of_input():
    calls = []

    def counted(*tensors):
        calls.append(len(tensors[0]))
        return attention_like(*tensors)

    off = graphs_for(function=counted, enabled=False)
    cold, on_cpu = (BucketedGraphs(counted, [32], off.input_axes, off.output_axes) for _ in range(2))
    on_cpu.warm_up(*inputs(5, "cpu"))
    for graphs in (off, cold, on_cpu):
        graphs(*inputs(7))
    assert calls == [7] * 3
    graphs = graphs_for()
    assert graphs(*(x.double() for x in inputs(7)))[0].dtype == torch.float64


def test_after_a_failed_capture_it_is_eager_and_says_why():
    def waiting(x, mask, gain):
        return attention_like(x, mask, gain if x.sum() > -1e9 else -gain)

    graphs = graphs_for(waiting)
    assert "captur" in graphs.problem or "synchroniz" in graphs.problem
    assert all(map(torch.equal, graphs(*inputs(7)), attention_like(*inputs(7))))


def test_graphs_outlive_those_of_other_owners():
    """More owners come and go than PyTorch has streams."""
    kept = graphs_for()
    for _ in range(40):
        BucketedGraphs(attention_like, [32], kept.input_axes, kept.output_axes).warm_up(*inputs(5))
    assert all(map(torch.equal, kept(*inputs(64)), attention_like(*inputs(64))))
