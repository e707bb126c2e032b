"""The implementations of the fused layers. Each but `torch` and `off` has a folder of the same name in `kernels/`."""

from collections.abc import Callable
from dataclasses import dataclass

from ft.backends.hardware import Hardware, Probe, c_problem, triton_problem

_Found = tuple[str, str] | None  # a problem, and its fix


@dataclass(frozen=True)
class Kernels:
    """`problem` is given the machine, the dtype, a probe, and whether the recipe names this implementation."""

    description: str
    problem: Callable[[Hardware, str, Probe, bool], _Found] = lambda *_: None
    logit_bytes: tuple[int, int] = (4, 6)  # what the head holds for a logit, in float32 and in 16 bits
    streams_head: bool = False  # on a CPU, a frozen head never holds a whole row of logits
    is_compiled_c: bool = False


def _triton(hardware: Hardware, dtype: str, probe: Probe, is_asked: bool) -> _Found:
    if not is_asked and hardware.device != "cuda":
        return "needs a CUDA GPU", ""
    if not is_asked and hardware.triton_interpreter:
        return "would run in the slow interpreter, because TRITON_INTERPRET is set", ""
    if (found := triton_problem(hardware)) or hardware.triton_interpreter:
        return found
    return (problem, "") if (problem := probe("triton", dtype)) else None


def _c(hardware: Hardware, dtype: str, probe: Probe, is_asked: bool) -> _Found:
    if (found := c_problem(hardware)) or dtype == "float16":
        return found or ("needs float32 or bfloat16", "set `model.dtype: auto`")
    return (problem, "") if (problem := probe("c", "float32")) else None


# Fastest first.
KERNELS = {
    "triton": Kernels("fused layers and head in Triton", _triton, logit_bytes=(4, 2)),
    "c": Kernels("fused layers in C, compiled for this chip", _c, streams_head=True, is_compiled_c=True),
    "torch": Kernels("fused layers and head in PyTorch", streams_head=True),
    "off": Kernels("the model's own layers", logit_bytes=(16, 16)),
}

# The implementations that run recurrent layers faster than their PyTorch twin.
SCANS = {"triton": "Triton", "c": "C"}
SCAN_CHUNK = 64  # tokens


def scan_problem(hardware: Hardware) -> str | None:
    """What a scan needs beyond the other kernels of its implementation."""
    is_too_old = hardware.device == "cuda" and not hardware.amd_architecture and hardware.capability < (8, 0)
    return "needs compute capability 8.0" if is_too_old else None
