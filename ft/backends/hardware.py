"""Describes a machine. Planning reads only `Hardware`, so tests can put any card in its place."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

# Makes a tiny real call of an attention backend, or of the "triton" kernels, in a dtype. Returns the error, or None.
Probe = Callable[[str, str], str | None]
NO_NCCL = "this build of torch has no NCCL, which several GPUs need; on Windows, use WSL"
_NO_COMPILER = "needs a C compiler", "install gcc (Debian and Ubuntu: apt install gcc)"


@dataclass(frozen=True)
class Hardware:
    device: str  # cpu, cuda or mps
    name: str
    total_memory: int
    free_memory: int
    fast_bf16: bool
    installed: tuple[str, ...] = ()
    capability: tuple[int, int] = (0, 0)
    count: int = 1
    architectures: tuple[str, ...] = ()  # what this build of torch has code for, such as sm_90
    c_compiler: bool = True
    python_headers: bool = True
    triton_interpreter: bool = False
    is_linux_with_avx2: bool = False
    resident: int = 0  # what this process holds of the host's memory already
    local_processes: int | None = None  # under a launcher, how many of the job's processes share this machine
    amd_architecture: str = ""  # under ROCm, such as gfx942. `capability` is then made of its digits
    has_nccl: bool = True
    host_memory: int = 0  # beside a GPU: what its host has free, for offloading
    free_disk: int = 0  # for offloading from a CPU

    def has_code_for(self, capability: tuple[int, int]) -> bool:
        """Binary code runs on later minor versions of its generation; PTX is compiled for any later card."""
        for architecture in self.architectures:
            kind, _, number = architecture.partition("_")
            digits = number.rstrip("af")
            if digits.isdecimal():
                built = divmod(int(digits), 10)
                same_generation = built[0] == capability[0]
                if number.endswith("a"):
                    if built == capability:
                        return True
                elif built <= capability and (same_generation or kind == "compute"):
                    return True
        return False


def triton_problem(hardware: Hardware) -> tuple[str, str] | None:
    """Why Triton cannot run here and how to fix that, as far as can be told without running it."""
    if "triton" not in hardware.installed:
        for_rocm = "reinstall torch from its ROCm index, which brings triton-rocm"
        return "is not installed", for_rocm if hardware.amd_architecture else "pip install triton (Linux only)"
    if hardware.triton_interpreter:
        return None
    if hardware.device != "cuda":
        return "needs a CUDA GPU", "set TRITON_INTERPRET=1 to run its kernels slowly on a CPU"
    if not hardware.c_compiler:
        return _NO_COMPILER
    if not hardware.python_headers:
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return "needs Python.h", f"install Python's headers (Debian and Ubuntu: apt install {package})"
    return None


def c_problem(hardware: Hardware) -> tuple[str, str] | None:
    """The same for ft's C kernels."""
    if hardware.device != "cpu":
        return "runs only on a CPU", ""
    if not hardware.is_linux_with_avx2:
        return "needs Linux, and a chip with AVX2", ""
    return None if hardware.c_compiler else _NO_COMPILER
