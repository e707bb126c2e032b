import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
_MOST_SPILLED_BYTES = 256
# Compiling is slow, so without FT_TEST_EVERY_TARGET each target gets one version of Triton, and the H100 both.
_USUAL = {"installed": (75, 90, 120), "older": (80, 86, 90, 100)}
# Without it, the kernels of hybrids and of packed weights are also compiled only twice: once for each kind of scan.
_SCANS = {("older", 90): ["--delta"], ("installed", 120): ["--mamba2"]}
_WITH_SCANS = ("scan", "group_norm", "packed", "convolution._weight_shares", "convolution._one_token")
_TARGETS = [
    (version, capability)
    for version, usual in _USUAL.items()
    for capability in ((75, 80, 86, 90, 100, 120) if os.environ.get("FT_TEST_EVERY_TARGET") else usual)
]


@pytest.mark.parametrize(("version", "capability"), _TARGETS)
def test_every_kernel_compiles_and_fits(version, capability, record_property):
    from tests.kernels.compile_kernels import SHARED_MEMORY_KB

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}  # the same code, sooner
    if version == "older":
        if not (folder := os.environ.get("FT_TEST_OLDER_TRITON")):
            pytest.skip("FT_TEST_OLDER_TRITON names no folder; .ci/run installs one")
        assert Path(folder, "triton").is_dir()
        environment["PYTHONPATH"] = os.pathsep.join([folder, *sys.path])
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    # Every head size is tried only where there is the least shared memory.
    command += ["--every-size"] * (capability == 86)
    # The widest heads have other tiles where there is more. Of those cards, this one has the least.
    command += ["--wide-heads"] * (capability == 80)
    scans = ["--delta", "--mamba2"] if os.environ.get("FT_TEST_EVERY_TARGET") else _SCANS.get((version, capability), [])
    result = subprocess.run([*command, *scans], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    record_property("kernels", kernels)
    assert len(kernels) >= 10
    for name in ("logprobs._sums", "logprobs._gradient", "sample._sample"):  # each also has an odd vocabulary
        assert all(each["has_wide_loads"] for each in kernels[name]), name
    for name, binaries in kernels.items():
        needs_sm_80 = name.startswith(("tree_attention", "scan_forward", "scan_backward"))
        is_left_out = (capability < 80 and needs_sm_80) or (not scans and name.startswith(_WITH_SCANS))
        assert binaries or is_left_out, f"{name} is never launched by compile_kernels.py"
        assert all(each["bytes"] > 0 and each["shared"] <= SHARED_MEMORY_KB[capability] * 1024 for each in binaries)
        usual = [each for each in binaries if each.get("size", 0) <= 128 and each.get("dtype") != "fp32"]
        assert all(each["spilled"] <= _MOST_SPILLED_BYTES for each in usual), (name, usual)
