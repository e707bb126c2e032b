"""`ft doctor`: what this machine can do, why, and the fix for what it cannot.

torch is only ever imported in a child process, so the doctor still answers when that import fails or crashes.
"""

import json
import platform
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib import import_module, metadata

from packaging.requirements import Requirement

from ft.backends.attention import AttentionNeeds, backend_problem, fastest_first, xformers_problem
from ft.backends.hardware import Hardware, Probe, c_problem, triton_problem
from ft.engine.core.imports import heavy_imports
from ft.engine.device.detect import detect
from ft.engine.plan.dtype import choose_dtype
from ft.engine.plan.probe import ChildProbe
from ft.engine.store.cache import installed_version, versions
from ft.errors import brief
from ft.recipes.units import gigabytes

_TIMEOUT_SECONDS = 300
_MARK = "ft-doctor: "
_INSTALL_TORCH = "reinstall torch with the command that https://pytorch.org/get-started gives for this machine"
_NEEDED_IMPORTS = ("transformers.models.llama.modeling_llama", "peft", "datasets", "trl.trainer.sft_trainer")


@dataclass(frozen=True)
class Finding:
    """Not `ok` with no `fix` means that there is nothing to mend, as for a GPU feature on a laptop."""

    ok: bool
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Diagnosis:
    device: str | None
    versions: dict[str, str]
    findings: dict[str, Finding]

    @property
    def can_train(self) -> bool:
        return self.findings["torch"].ok and self.findings["libraries"].ok

    def as_json(self) -> dict[str, object]:
        findings = {name: asdict(finding) for name, finding in self.findings.items()}
        return {"ok": self.can_train, "device": self.device, "versions": self.versions, **findings}


def diagnose() -> Diagnosis:
    answers, crash = _ask_child()
    found = {"python": platform.python_version(), **versions()}
    if "hardware" not in answers:
        unknown = Finding(False, "unknown, because torch does not work")
        topics = "libraries", "memory", "bf16", "sm_120", "triton", "c_kernels", "xformers", "attention"
        findings = dict.fromkeys(topics, unknown)
        torch = Finding(False, f"torch does not work: {answers.get('error', crash)}", _INSTALL_TORCH)
        return Diagnosis(None, found, {"torch": torch, **findings})
    tuples = {name: tuple(fact) for name, fact in answers["hardware"].items() if isinstance(fact, list)}
    hardware = Hardware(**answers["hardware"] | tuples)
    libraries = _libraries(None if answers.get("imports") else answers.get("error", crash))
    findings = examine(hardware, ChildProbe(hardware), has_nvidia_driver=bool(shutil.which("nvidia-smi")))
    return Diagnosis(hardware.device, found, {"torch": findings.pop("torch"), "libraries": libraries, **findings})


def examine(hardware: Hardware, probe: Probe, *, has_nvidia_driver: bool = False) -> dict[str, Finding]:
    dtype = choose_dtype("auto", hardware)
    return {
        "torch": _torch(hardware, has_nvidia_driver),
        "memory": Finding(True, f"{gigabytes(hardware.free_memory)} free of {gigabytes(hardware.total_memory)}"),
        "bf16": Finding(hardware.fast_bf16, f"{dtype.reason}, so `auto` uses {dtype.choice}"),
        "sm_120": _sm_120(hardware),
        "triton": _triton(hardware, probe, str(dtype.choice)),
        "c_kernels": _c_kernels(hardware, probe),
        "xformers": _xformers(hardware, probe, str(dtype.choice)),
        "attention": _attention(hardware, probe, str(dtype.choice)),
    }


def _torch(hardware: Hardware, has_nvidia_driver: bool) -> Finding:
    if hardware.device != "cuda":
        detail = f"runs on {hardware.device}: {hardware.name}"
        if has_nvidia_driver:
            return Finding(True, f"{detail}; an NVIDIA driver is installed, but torch finds no GPU", _INSTALL_TORCH)
        return Finding(True, detail)
    if own := hardware.amd_architecture:
        card, built_for = f"{hardware.count} x {hardware.name}, {own}", " ".join(hardware.architectures)
        if built_for and "generic" not in built_for and own not in built_for:
            return Finding(False, f"{card}, but this build has code only for {built_for}", _INSTALL_TORCH)
        return Finding(True, f"runs on ROCm: {card}")
    card = f"{hardware.count} x {hardware.name}, compute capability {'.'.join(map(str, hardware.capability))}"
    lists_cards = any(name.startswith("sm_") for name in hardware.architectures)
    if lists_cards and not hardware.has_code_for(hardware.capability):
        built_for = " ".join(hardware.architectures)
        return Finding(False, f"{card}, but this build has code only for {built_for}", _INSTALL_TORCH)
    return Finding(True, f"runs on cuda: {card}")


def _sm_120(hardware: Hardware) -> Finding:
    has_code = hardware.has_code_for((12, 0))
    build = f"this torch build has {'code' if has_code else 'no code'} for sm_120"
    if hardware.capability[0] != 12 or hardware.amd_architecture:
        return Finding(False, f"this device is not an sm_120 card (RTX 50 series); {build}")
    fix = "" if has_code else "install a torch built for CUDA 12.8 or later"
    return Finding(has_code, f"the {hardware.name} is an sm_120 card; {build}", fix)


def _triton(hardware: Hardware, probe: Probe, dtype: str) -> Finding:
    if found := triton_problem(hardware):
        fix = found[1] if hardware.device == "cuda" else ""
        return Finding(False, f"Triton {found[0]}, so the PyTorch twins of its kernels are used", fix)
    if problem := probe("triton", dtype):
        return Finding(False, f"Triton {problem}", "reinstall torch, which brings the Triton that it was built with")
    how = "ran in the interpreter" if hardware.triton_interpreter else "compiled and ran"
    return Finding(True, f"a test kernel {how}")


def _c_kernels(hardware: Hardware, probe: Probe) -> Finding:
    if found := c_problem(hardware):
        return Finding(False, f"ft's C code {found[0]}, so it is not used", found[1])
    if problem := probe("c", "float32"):
        return Finding(False, f"ft's C code {problem}", "set CC to a working gcc or clang; runs are slower without")
    return Finding(True, "they compiled for this chip, and a test call ran")


def _xformers(hardware: Hardware, probe: Probe, dtype: str) -> Finding:
    problem = xformers_problem(hardware, probe) or probe("xformers", dtype)
    if not problem:
        return Finding(True, "installed; a run compares it with plain attention before using it")
    is_broken = "xformers" in hardware.installed and hardware.device == "cuda"
    fix = "upgrade xformers (from 0.0.36 its kernels are in `mslk`), or uninstall it" if is_broken else ""
    return Finding(False, f"xformers {problem}; ft does not need it", fix)


def _attention(hardware: Hardware, probe: Probe, dtype: str) -> Finding:
    rejected_for = []
    for backend in fastest_first(hardware):
        problem = backend_problem(backend, hardware, AttentionNeeds(dtype), probe)
        # A run does not probe xformers on an older card, but finds a fault when it compares it with plain PyTorch.
        if not (problem := problem or (probe(backend, dtype) if backend == "xformers" else None)):
            break
        rejected_for.append(f"{backend} {problem}")
    flash_is_broken = "flash" not in backend and "flash-attn" in hardware.installed and hardware.capability >= (8, 0)
    fix = "install a flash-attn that was built for this torch and card, or uninstall it" if flash_is_broken else ""
    races = hardware.capability >= (8, 0) and not triton_problem(hardware)
    pick = f"a run would pick {backend}" + ", or triton if that is timed faster for its model" * races
    return Finding(True, "; ".join([pick, *rejected_for]), fix)


def _libraries(import_error: str | None) -> Finding:
    try:
        needed = [Requirement(text) for text in metadata.requires("ft-train") or ()]
    except metadata.PackageNotFoundError:  # run from a checkout
        needed = []
    found = {each: installed_version(each.name) for each in needed if not each.marker}
    unmet = [each for each, version in found.items() if not each.specifier.contains(version or "0", prereleases=True)]
    if unmet:
        detail = "; ".join(f"ft needs {each}, but {found[each] or 'none'} is installed" for each in unmet)
        return Finding(False, detail, "pip install " + " ".join(f'"{each}"' for each in unmet))
    if import_error:
        fix = "reinstall the library that it names; `pip check` finds conflicts"
        return Finding(False, f"an import fails: {import_error}", fix)
    return Finding(True, "transformers, trl, peft and datasets import, in versions that ft supports")


def _ask_child() -> tuple[dict, str]:
    """All that the child found out before it ended, and how it ended."""
    try:
        child = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, timeout=_TIMEOUT_SECONDS)
        output, ending = child.stdout, f"importing it crashed Python (exit status {child.returncode})"
    except subprocess.TimeoutExpired as timeout:
        output, ending = timeout.stdout or b"", f"importing it took more than {_TIMEOUT_SECONDS} s"
    lines = [x.removeprefix(_MARK) for x in output.decode(errors="replace").splitlines() if x.startswith(_MARK)]
    return {name: answer for line in lines for name, answer in json.loads(line).items()}, ending


def _answer_parent() -> None:
    def tell(**answer: object) -> None:
        print(f"\n{_MARK}{json.dumps(answer)}", flush=True)

    try:
        with heavy_imports():
            tell(hardware=asdict(detect()))
            for name in _NEEDED_IMPORTS:
                import_module(name)
        tell(imports=True)
    except Exception as error:
        tell(error=brief(error.__cause__ or error))


if __name__ == "__main__":
    _answer_parent()
