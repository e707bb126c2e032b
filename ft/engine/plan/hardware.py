"""What this machine is. Decisions read only `Hardware`, so tests can put any card in its place."""

import os
import platform
import shutil
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ft.engine.store.cache import versions
from ft.errors import UserError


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


def detect(wanted: str = "auto") -> Hardware:
    import torch

    present = {"cpu": True}
    if wanted != "cpu":  # asking for CUDA would start its driver
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), **present}
    device = next(name for name, found in present.items() if found) if wanted == "auto" else wanted
    if not present[device]:
        fix = "use `engine.device: auto`; `ft doctor` says what this machine has"
        raise UserError("engine.device", f"torch {torch.__version__} finds no `{device}` device here", fix)
    total, free = _host_memory()
    facts: dict = {"name": _processor_name(), "fast_bf16": device == "cpu" and _cpu_has_bf16()}
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        capability = torch.cuda.get_device_capability()
        facts = {
            "name": torch.cuda.get_device_name(),
            "fast_bf16": capability >= (8, 0),  # is_bf16_supported() also counts emulation
            "capability": capability,
            "count": torch.cuda.device_count(),
        }
    return Hardware(
        device=device,
        total_memory=total,
        free_memory=free,
        installed=tuple(versions()),
        architectures=tuple(torch.cuda.get_arch_list()),
        c_compiler=any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])),
        python_headers=any(Path(folder, "Python.h").exists() for folder in _include_folders()),
        triton_interpreter=os.environ.get("TRITON_INTERPRET") == "1",
        **facts,
    )


def _include_folders() -> list[str]:
    # Debian's own Python reports /usr/local by default, but keeps its headers under the plain prefix.
    return [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]


def _cpu_has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & set(_cpu_info("flags").split()))


def _processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def _cpu_info(field: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""


def _host_memory() -> tuple[int, int]:
    """Total and free bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path(limit_file).read_text())
            return min(memory.total, limit), min(memory.available, limit - psutil.Process().memory_info().rss)
    return memory.total, memory.available
