"""Creates a virtual environment with a torch that suits this machine. Usage: make_env.py FOLDER

On Linux, plain `pip install torch` brings several gigabytes of CUDA libraries, which are useless without a GPU.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CPU_INDEX = ["--extra-index-url", "https://download.pytorch.org/whl/cpu"]


def has_nvidia_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def install_cpu_torch(pip: list[str]) -> None:
    for index in ([], CPU_INDEX):  # pip's own settings come first: they may name a mirror
        listing = subprocess.run([*pip, "index", "versions", "torch", *index], capture_output=True, text=True).stdout
        if newest := re.search(r"[\d.]+\+cpu\b", listing):
            subprocess.run([*pip, "install", "--quiet", f"torch=={newest[0]}", *index], check=True)
            return
    sys.exit(f"Found no CPU build of torch. Install one with `{' '.join(pip)} install ...`, then run make again.")


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked the version)
        sys.exit("ft needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")
    python = str(folder / "bin" / "python")
    if not Path(python).exists():
        reuses_torch = importlib.util.find_spec("torch") is not None
        venv.create(folder, system_site_packages=reuses_torch, symlinks=True, with_pip=True)
    finds_torch = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    if subprocess.run([python, "-c", finds_torch]).returncode and sys.platform == "linux" and not has_nvidia_gpu():
        install_cpu_torch([python, "-m", "pip"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
