"""A stand-in CUDA device. ft takes its real CUDA branches on it, and the CPU does the arithmetic.

    run = CardRun(tiny("qwen3"), lora={"r": 4})  # a whole run, like `support.Run`
    run.assert_fast()

    with stand_in() as gpu:  # or any code, with "cuda" for its device
        model = load_model(base, "cuda", "bfloat16")
        with gpu.logging() as activity:
            ...

A device mismatch, a stale graph or a race between streams fails the test as the block ends, even if ft caught it.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch

from ft.engine.device import detect, graphs
from ft.engine.generation.engine import CachedEngine
from ft.engine.model.comparison_inputs import SHORT
from ft.engine.plan import sampler, verify
from ft.engine.plan.probe import ChildProbe
from ft.engine.train.pipeline import StepPipeline
from ft.engine.train.supervisor import Supervisor
from ft.kernels import dispatch
from tests import machines
from tests.gpu import kernels, libraries
from tests.gpu.device import Activity, Device
from tests.gpu.functions import Functions
from tests.gpu.operations import Operations
from tests.support import DEVICE, Run

_SHARED_MEMORY = {"H100": 227, "B200": 227, "T4": 64}  # KB; the others have 99


@contextmanager
def stand_in(card="H100", interpreted=(), long_rows=False):
    """Yields the `Device`. `interpreted` names modules of `ft.kernels.triton` that run in place of their twins.

    The comparison leaves out its long rows, which take a CPU seconds, unless `long_rows` is set.
    """
    if DEVICE != "cpu":
        pytest.skip("the stand-in is for machines without a GPU")
    device = Device()
    hardware = machines.card(card, "bitsandbytes", host_memory=10**11)
    with pytest.MonkeyPatch.context() as patch:
        libraries.install(device, patch, hardware)
        kernels.install(device, patch, interpreted)
        _show_the_card(patch, hardware)
        _log_by_step(device, patch)
        for module in () if long_rows else (verify, sampler):
            patch.setattr(module, "sizes_for", lambda model: (SHORT,))
        torch.backends.cuda.enable_cudnn_sdp(True)  # as a process begins
        _clear_caches()
        try:
            with Functions(device), Operations(device):
                yield device
        finally:
            _clear_caches()
    assert not device.faults, "\n".join(dict.fromkeys(device.faults))


def any_card(**options):
    """A real card if there is one, and else the stand-in."""
    return nullcontext() if DEVICE == "cuda" else stand_in(**options)


class CardRun(Run):
    """Trains on the stand-in, in the dtype that ft chooses for the card unless `model` names one."""

    def __init__(self, base, card="H100", interpreted=(), long_rows=False, **blocks):
        blocks["model"] = {"dtype": "auto", **blocks.get("model", {})}
        blocks["engine"] = {"device": "cuda", **blocks.get("engine", {})}
        with stand_in(card, interpreted, long_rows) as self.gpu:
            super().__init__(base, **blocks)

    def assert_fast(self, *, graphs=True, joined=True):
        """No fast path was lost, before training or in it, and no step waited more than once."""
        route = self.record["route"]
        wanted = {"attention": "triton", "kernels": "triton", "chunked_head": True, "graphs": graphs, "joined": joined}
        reasons = {key: each["reason"] for key, each in self.record["plan"].items()}
        assert {key: route[key] for key in wanted} == wanted, f"lost a fast path: {reasons}"
        if "sampler" in self.plan:
            assert self.plan["sampler"] == "ft" and self.gpu.sampling.replays, f"lost a fast path: {reasons}"
        for step in self.gpu.steps:
            assert step.replays or not graphs, "lost a fast path: a step replayed no graph"
        self.assert_waits_once()
        assert not self.gpu.unordered_sums, f"sums in no fixed order: {set(self.gpu.unordered_sums)}"
        assert not self.gpu.unpicked_cudnn, f"cuDNN was not picked, but may run: {set(self.gpu.unpicked_cudnn)}"

    def assert_waits_once(self):
        assert len(self.gpu.steps) == len(self.steps)
        waits = []
        for number, step in enumerate(self.gpu.steps[1:], 1):  # the first may check a kernel
            waits += step.waits  # an overlapped step's one wait comes during the next
            assert len(waits) <= number, f"a step waits more than once: {step.waits}"


def _clear_caches():
    dispatch.pick.cache_clear()
    graphs._stream.cache_clear()


def _show_the_card(patch, hardware):
    """Probes and timings run in child processes, which would not see the stand-in. Here they all pass."""
    describe = detect.describe
    patch.setattr(detect, "is_present", lambda device: device != "mps")
    patch.setattr(detect, "describe", lambda device: hardware if device == "cuda" else describe(device))
    patch.setattr(ChildProbe, "__call__", lambda self, name, dtype: None)
    patch.setattr(ChildProbe, "autotune", lambda self, *asked: machines.timed({"triton": 1.0})(*asked))
    shared_memory = _SHARED_MEMORY.get(hardware.name, 99) * 1024
    patch.setattr("ft.kernels.triton.tree_attention.shared_memory", lambda device: shared_memory)


def _log_by_step(device, patch):
    step = StepPipeline.step

    def logged_step(*args):
        device.activity = Activity()
        device.steps.append(device.activity)
        return step(*args)

    def log_apart(owner, name, activity_for):
        method = getattr(owner, name)

        def logged(*args, **kwargs):
            with device.logging(activity_for()):
                return method(*args, **kwargs)

        patch.setattr(owner, name, logged)

    patch.setattr(StepPipeline, "step", logged_step)
    log_apart(CachedEngine, "step", lambda: device.sampling if device.steps else device.activity)
    log_apart(Supervisor, "after_step", Activity)
    log_apart(Supervisor, "end", Activity)
