"""Detects this machine's device, memory and compilers."""

import os
import platform
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil

from ft.backends.hardware import Hardware
from ft.engine.device.disk import free_disk
from ft.engine.device.resident import resident_bytes
from ft.engine.store.cache import versions
from ft.errors import UserError

_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def detect(wanted: str = "auto") -> Hardware:
    device = next(filter(is_present, ("cuda", "mps", "cpu"))) if wanted == "auto" else wanted
    if not is_present(device):
        fix = "use `engine.device: auto`; `ft doctor` says what this machine has"
        raise UserError("engine.device", f"torch {versions()['torch']} finds no `{device}` device here", fix)
    return describe(device)


def is_present(device: str) -> bool:
    """Asking for CUDA starts its driver, so a run on the CPU does not ask."""
    import torch

    if device == "cuda":
        return torch.cuda.is_available()
    return device == "cpu" or torch.backends.mps.is_available()


def describe(device: str) -> Hardware:
    import torch

    total, free = host_memory()
    facts: dict = {"name": _processor_name(), "fast_bf16": device == "cpu" and _cpu_has_bf16()}
    if device == "cpu":
        facts["free_disk"] = free_disk()
    if device == "mps":  # it shares the host's memory, but only up to a bound
        total, free = (min(each, torch.mps.recommended_max_memory()) for each in (total, free))
    if device == "cuda":
        host_free = free
        free, total = torch.cuda.mem_get_info()
        capability = torch.cuda.get_device_capability()
        amd = torch.cuda.get_device_properties().gcnArchName.partition(":")[0] if torch.version.hip else ""
        facts = {
            "name": torch.cuda.get_device_name(),
            # is_bf16_supported() also counts emulation.
            "fast_bf16": amd.startswith(_AMD_WITH_BF16) if amd else capability >= (8, 0),
            "capability": capability,
            "amd_architecture": amd,
            "host_memory": host_free,
            "count": torch.cuda.device_count(),
            "has_nccl": torch.distributed.is_available() and torch.distributed.is_nccl_available(),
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
        is_linux_with_avx2="avx2" in _cpu_info("flags").split(),
        resident=resident_bytes(),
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


def host_memory() -> tuple[int, int]:
    """Total and free bytes, within the limits of a container or a Slurm job."""
    memory, limit = psutil.virtual_memory(), group_limit(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    if limit is None:
        return memory.total, memory.available
    return min(memory.total, limit), min(memory.available, limit - resident_bytes())


def group_limit(root: Path, membership: Path) -> int | None:
    """The lowest memory limit of this process's control group and those above it, in either version."""
    groups, limits = [Path()], []
    with suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if controllers in ("", "memory"):
                groups += [Path(path.lstrip("/")), *Path(path.lstrip("/")).parents]
    for group in groups:
        for file in (root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limits, default=None)
