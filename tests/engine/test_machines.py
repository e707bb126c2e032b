"""Machines that the tests do not run on: each is held to what its own source says."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchgen
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ft import UserError
from ft.engine.attention.backends import sdpa
from ft.engine.device.detect import detect
from ft.engine.parallel import join
from ft.engine.parallel.environment import Launch
from ft.engine.store import cache as store
from ft.engine.train import requirements
from ft.tools.doctor import examine
from tests.machines import LAPTOP, FakeProbe, card
from tests.processes import Ft, free_port, wait_until, write_recipe
from tests.shipping import command
from tests.support import ROOT, Run, job_for, method_blocks, recipe_for


@cache
def runs_on_mps():
    """The operations that torch's own table gives a kernel for MPS, or builds from others."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        keys = " ".join(entry.get("dispatch", {})).replace(",", " ").split()
        if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
            return True
        return has_kernel(entries[entry["structured_delegate"]]) if "structured_delegate" in entry else not keys

    generated = {name.strip() for entry in entries.values() for name in entry.get("autogen", "").split(",")}
    return generated | {name for name, entry in entries.items() if has_kernel(entry)}


class AsOnMps(TorchDispatchMode):
    """Takes the weights, and all that is computed from them, to be on the device until `.cpu()` is called."""

    def __init__(self):
        super().__init__()
        self.on_device, self.faults, self.seen = WeakIdKeyDictionary(), set(), set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        given, made = ([x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in (arguments, result))
        if any(isinstance(x, torch.nn.Parameter) or x.untyped_storage() in self.on_device for x in given):
            self.on_device.update(dict.fromkeys((x.untyped_storage() for x in made), True))
            name = str(operation).removeprefix("aten.").removesuffix(".default")
            self.seen.add(name)
            if any(x.dtype == torch.float64 for x in given + made):
                self.faults.add(f"{name} in float64")
            if name not in runs_on_mps() and "_for_cpu" not in name:  # that is how sdpa is computed here
                self.faults.add(name)
        return result


class Copying(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is not torch.Tensor.cpu:
            return function(*arguments, **(options or {}))
        self.device.on_device.pop((copy := arguments[0].clone()).untyped_storage(), None)
        return copy


def test_the_stand_in_for_mps_finds_what_it_lacks():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with AsOnMps() as device, Copying(device):
        (weight * 2).cpu().double()
        assert not device.faults
        (weight * 2).to("cpu", torch.float64)
        torch.linalg.eig(weight)
    assert {"_to_copy in float64", "linalg_eig"} <= device.faults


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "dpo"), ("llama", "kto"), ("llama", "grpo"), ("qwen3_5_moe", "sft")]
)
def test_a_run_and_its_evaluation_use_nothing_that_mps_lacks(tiny, monkeypatch, family, method):
    monkeypatch.setattr(sdpa, "TiledAttention", sdpa.SdpaAttention)
    # This mask holds no values, and PyTorch cannot make it under a dispatch mode.
    monkeypatch.setattr(sdpa, "causal_lower_right", _disable_current_modes()(sdpa.causal_lower_right))
    base, blocks = tiny(family), method_blocks(method)
    blocks |= {"data": blocks.get("data", {}) | {"eval": 0.2}, "train": {"max_steps": 1, "batch_size": 2}}
    if method == "sft":
        blocks |= {"train": blocks["train"] | {"optimizer": "polora"}, "lora": {"train_tokens": ["a"]}}
    with AsOnMps() as device, Copying(device):
        run = Run(base, **blocks, engine={"device": "cpu", "attention": "sdpa", "kernels": "torch"})
        command("eval", run.folder, "--limit", 1, "--max-new-tokens", 2)
    assert not device.faults
    assert "_fused_adamw_" in device.seen and run.plan["share_prefixes"]


def test_a_mac_plans_within_what_its_gpu_may_take(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10**8)
    assert (detect("mps").total_memory, detect("mps").free_memory) == (10**8, 10**8)


@pytest.mark.parametrize(
    ("architecture", "capability", "bf16"),
    [("gfx942", (9, 4), True), ("gfx1201", (12, 0), True), ("gfx1030", (10, 3), False), ("gfx906", (9, 0), False)],
)
def test_rocm_is_known_by_its_own_names(monkeypatch, architecture, capability, bf16):
    properties = SimpleNamespace(gcnArchName=f"{architecture}:sramecc+:xnack-")
    answers = {"is_available": True, "mem_get_info": (9, 9), "get_device_capability": capability, "device_count": 1}
    answers |= {"get_device_properties": properties, "get_device_name": "Radeon", "get_arch_list": [architecture]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(store, "installed_version", {"triton-rocm": "3.6.0"}.get)
    hardware = replace(detect("cuda"), triton_interpreter=False, c_compiler=True, python_headers=True)
    findings = examine(hardware, FakeProbe())
    assert (hardware.fast_bf16, findings["triton"].ok, findings["torch"].ok) == (bf16, True, True)
    assert architecture in findings["torch"].detail and not any(each.fix for each in findings.values())
    assert "triton-rocm" in examine(replace(hardware, installed=()), FakeProbe())["triton"].fix
    assert not examine(replace(hardware, architectures=("gfx1100",)), FakeProbe())["torch"].ok


_FOR_AMD = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
torch.version.hip = "7.1"
from ft.kernels.triton.grouped import _sum_outer as kernel
sizes = dict.fromkeys(kernel.arg_names[6:], 16)
kinds = dict(zip(kernel.arg_names, ["*fp32"] * 3 + ["*i32", "i32", "i32"] + ["constexpr"] * 5))
assert triton.compile(ASTSource(kernel, kinds, sizes), GPUTarget("hip", "gfx942", 64)).asm["hsaco"]
"""


def test_a_product_in_float32_compiles_for_amd():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", _FOR_AMD], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def job_on(monkeypatch, hardware, base, **blocks):
    monkeypatch.setattr("ft.engine.train.job.detect", lambda wanted: hardware)
    monkeypatch.setattr("ft.engine.plan.probe.ChildProbe.for_use", lambda *_: None)
    return job_for(base, **blocks)


def test_two_gpus_without_nccl_take_one_process_and_say_why(tiny, monkeypatch):
    windows = card("RTX 4090", count=2, has_nccl=False)
    choice = job_on(monkeypatch, windows, tiny()).provisional_plan.choices["processes"]
    assert choice.choice == 1 and "no NCCL" in choice.reason
    with pytest.raises(UserError, match="no NCCL"):
        job_on(monkeypatch, windows, tiny(), engine={"processes": 2})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    with pytest.raises(UserError, match="no NCCL"), join.joined(Launch(0, 2, 0, 2, "127.0.0.1", 1), "auto", print):
        pass


def be_impatient():
    join._SECONDS_IN_SILENCE = 0.1


def test_one_task_of_a_slurm_step_says_whom_it_waits_for_and_hears_ctrl_c(tiny):
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1"}
    recipe = write_recipe(recipe_for(tiny(), engine={"device": "cpu"}))
    process = Ft("run", recipe, before=be_impatient, MASTER_PORT=str(free_port()), **step)
    wait_until(lambda: process.log.exists() and "SLURM_STEP_NUM_TASKS=1" in process.output)
    process.signal(signal.SIGINT)
    assert process.wait(30) == 130 and "the other 3" in process.output
    assert "srun --kill-on-bad-exit=1 ft run" in (ROOT / "docs/parallel.md").read_text()


@pytest.mark.parametrize(("device", "cause"), [("cpu", "0.50 or later"), ("mps", "no 8-bit optimizer")])
def test_an_8bit_optimizer_that_would_fail_is_refused_early(tiny, monkeypatch, device, cause):
    monkeypatch.setattr(requirements, "installed_version", lambda name: "0.49.2")
    hardware = replace(LAPTOP, device=device, installed=("bitsandbytes",))
    with pytest.raises(UserError, match=cause):
        job_on(monkeypatch, hardware, tiny(), train={"optimizer": "adamw_8bit"})


@pytest.fixture
def with_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None)))
    blocks = method_blocks("grpo")
    return blocks | {"grpo": blocks["grpo"] | {"top_p": 1}, "trl": {"use_vllm": True}}


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ({"model": {"quantize": "8bit"}}, "8-bit"),
        ({"model": {"add_tokens": ["<x>"]}}, "tokens that this run adds"),
        ({"lora": {"train_tokens": ["<|im_end|>"]}}, "trained tokens"),
    ],
)
def test_what_vllm_would_reject_is_refused_early(tiny, with_vllm, blocks, cause):
    with pytest.raises(UserError, match=cause):
        job_for(tiny(), **with_vllm | blocks)


def test_vllms_share_of_the_card_is_not_planned_with(tiny, with_vllm, monkeypatch):
    def limit(**trl):
        return job_on(
            monkeypatch, card("H100"), tiny(), **with_vllm | {"trl": {"use_vllm": True, **trl}}
        ).planner.memory.limit

    assert [limit(), limit(vllm_mode="server"), limit(vllm_enable_sleep_mode=True)] == [56e9, 80e9, 80e9]
