import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
_SHARED_MEMORY_KB = {75: 64, 80: 163, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize("capability", _SHARED_MEMORY_KB)
def test_every_kernel_compiles_and_fits(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    assert len(kernels) >= 6
    for name, binaries in kernels.items():
        assert binaries, f"{name} is never launched by compile_kernels.py"
        assert all(each["bytes"] > 0 and each["shared"] <= _SHARED_MEMORY_KB[capability] * 1024 for each in binaries)
