"""Fake devices, and a fake probe that records its calls."""

from dataclasses import replace

from ft.engine.plan.hardware import Hardware

CUDA_12_8 = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
CUDA_12_6 = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")
_CARDS = {
    "T4": ((7, 5), 16),
    "RTX 4090": ((8, 9), 24),
    "H100": ((9, 0), 80),
    "B200": ((10, 0), 180),
    "RTX 5090": ((12, 0), 32),
}
LAPTOP = Hardware("cpu", "Laptop", 16 * 10**9, 12 * 10**9, fast_bf16=False)


def card(name, *installed, **changes):
    capability, gigabytes = _CARDS[name]
    memory = gigabytes * 10**9
    hardware = Hardware(
        "cuda", name, memory, memory, capability >= (8, 0), ("triton", *installed), capability, 1, CUDA_12_8
    )
    return replace(hardware, **changes)


class FakeProbe:
    def __init__(self, *failing):
        self.failing, self.calls = failing, []

    def __call__(self, name, dtype):
        self.calls.append((name, dtype))
        return "failed a test call (no kernel image)" if name in self.failing else None
