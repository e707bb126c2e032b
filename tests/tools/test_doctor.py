import json
import os
from dataclasses import replace

import pytest

from ft.tools.doctor import examine
from tests.machines import CUDA_12_6, LAPTOP, LINUX_PC, FakeProbe, card
from tests.support import DEVICE, ft_command


@pytest.mark.parametrize(
    ("name", "bf16", "sm_120", "backend"),
    [
        ("T4", False, False, "xformers"),
        ("RTX 4090", True, False, "varlen"),
        ("H100", True, False, "varlen"),
        ("B200", True, False, "varlen"),
        ("RTX 5090", True, True, "varlen"),
    ],
)
def test_healthy_cards(name, bf16, sm_120, backend):
    probe = FakeProbe()
    findings = examine(card(name, "xformers"), probe)
    assert {key for key, finding in findings.items() if not finding.ok} == {
        key for key, ok in (("bf16", bf16), ("sm_120", sm_120), ("c_kernels", False)) if not ok
    }
    assert findings["attention"].detail.startswith(f"a run would pick {backend}")
    assert not any(finding.fix for finding in findings.values())
    assert "xformers" in dict(probe.calls)


def test_an_xformers_without_kernels_is_not_what_a_run_on_a_t4_picks():
    findings = examine(card("T4", "xformers"), FakeProbe("xformers"))
    assert findings["attention"].detail.startswith("a run would pick sdpa")
    assert "mslk" in findings["xformers"].fix


def test_an_rtx_5090_with_an_older_torch_and_xformers():
    findings = examine(card("RTX 5090", "xformers", architectures=CUDA_12_6), FakeProbe("xformers", "varlen"))
    assert [findings[key].ok for key in ("torch", "sm_120", "xformers")] == [False] * 3
    assert "is an sm_120 card" in findings["sm_120"].detail
    assert "CUDA 12.8" in findings["sm_120"].fix
    assert "xformers" in findings["xformers"].fix


@pytest.mark.parametrize(
    ("architectures", "runs"),
    [(("sm_120",), True), (("compute_90",), True), (("sm_100", "sm_90a"), False), (("sm_121",), False)],
)
def test_which_builds_have_code_for_sm_120(architectures, runs):
    assert card("RTX 5090", architectures=architectures).has_code_for((12, 0)) == runs


@pytest.mark.parametrize(("missing", "package"), [("c_compiler", "apt install gcc"), ("python_headers", "-dev")])
def test_triton_without_a_compiler_or_headers_names_the_package(missing, package):
    finding = examine(card("H100", **{missing: False}), FakeProbe())["triton"]
    assert not finding.ok
    assert package in finding.fix


def test_a_laptop_needs_no_fix_unless_it_has_a_gpu_that_torch_cannot_see():
    laptop = replace(LAPTOP, installed=("triton",))
    assert not any(finding.fix for finding in examine(laptop, FakeProbe()).values())
    assert "reinstall torch" in examine(laptop, FakeProbe(), has_nvidia_driver=True)["torch"].fix


def test_the_c_kernels_need_a_compiler_that_works():
    assert examine(LINUX_PC, FakeProbe())["attention"].detail.startswith("a run would pick c")
    assert "apt install gcc" in examine(replace(LINUX_PC, c_compiler=False), FakeProbe())["c_kernels"].fix
    assert "set CC" in examine(LINUX_PC, FakeProbe("c"))["c_kernels"].fix


def test_json_on_this_machine(monkeypatch):
    monkeypatch.setenv("FT_CACHE_DIR", os.environ["FT_TEST_SHARED_CACHE"])
    report = json.loads(ft_command("doctor", "--json").stdout)
    assert report["ok"]
    assert report["device"] in (DEVICE, "mps")
    assert all(
        isinstance(report[key]["ok"], bool) and report[key]["detail"]
        for key in ("bf16", "xformers", "sm_120", "triton")
    )


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise OSError('libcudnn.so.9 is missing')", "libcudnn"), ("import os; os._exit(139)", "crashed")],
)
def test_it_answers_when_torch_is_broken(tmp_path, code, cause):
    (tmp_path / "torch.py").write_text(code)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    report = json.loads(ft_command("doctor", "--json", env=environment).stdout)
    assert (report["ok"], report["bf16"]["ok"]) == (False, False)
    assert cause in report["torch"]["detail"]
    shown = ft_command("doctor", env=environment)
    assert "fix: reinstall torch" in shown.stdout
    assert shown.stderr == ""
