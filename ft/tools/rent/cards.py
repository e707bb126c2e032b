"""Cards by name, with their makers' published rates."""

import re
from dataclasses import dataclass

from ft.backends.hardware import Hardware
from ft.errors import UserError, quoted
from ft.recipes.units import size_in_bytes

IN_A_MACHINE = 8
_MOST_CARDS = 1024
_HOST_FOR_A_CARD = 256 * 10**9
_HOST_IN_USE = 4 * 10**9  # by each process's libraries, and by the system
_CONTEXT = 750 * 10**6  # what the driver and CUDA keep of a card


@dataclass(frozen=True)
class Card:
    """Rates are dense, with sums in float32: TFLOP/s for arithmetic, and GB/s in one direction for copies."""

    name: str
    gigabytes: int  # as advertised
    mebibytes: int  # as the driver reports
    capability: tuple[int, int]
    narrow_rate: float  # in 16 bits
    wide_rate: float  # in float32
    memory_rate: float
    host_rate: float  # over PCIe
    link_rate: float = 0  # over NVLink, where the usual machine has it

    @property
    def memory(self) -> int:
        return self.mebibytes << 20


CARDS = (
    Card("3060", 12, 12_288, (8, 6), 25, 12.7, 360, 32),
    Card("T4", 16, 15_360, (7, 5), 65, 8.1, 320, 16),
    Card("5080", 16, 16_303, (12, 0), 113, 56, 960, 64),
    Card("4080", 16, 16_376, (8, 9), 97, 49, 717, 32),
    Card("A10G", 24, 23_028, (8, 6), 70, 35, 600, 32),
    Card("A10", 24, 23_028, (8, 6), 125, 31, 600, 32),
    Card("L4", 24, 23_034, (8, 9), 121, 30, 300, 32),
    Card("4090", 24, 24_564, (8, 9), 165, 83, 1008, 32),
    Card("3090", 24, 24_576, (8, 6), 71, 36, 936, 32),
    Card("5090", 32, 32_607, (12, 0), 209, 105, 1792, 64),
    Card("A100-40GB", 40, 40_960, (8, 0), 312, 19.5, 1555, 32, 300),
    Card("A40", 48, 46_068, (8, 6), 150, 37, 696, 32),
    Card("L40S", 48, 46_068, (8, 9), 362, 92, 864, 32),
    Card("A6000", 48, 49_140, (8, 6), 155, 39, 768, 32),
    Card("H100-PCIe", 80, 81_559, (9, 0), 756, 51, 2000, 64),
    Card("H100", 80, 81_559, (9, 0), 989, 67, 3350, 64, 450),
    Card("A100", 80, 81_920, (8, 0), 312, 19.5, 2039, 32, 300),
    Card("PRO6000", 96, 97_887, (12, 0), 504, 125, 1792, 64),
    Card("H200", 141, 143_771, (9, 0), 989, 67, 4800, 64, 450),
    Card("B200", 180, 183_359, (10, 0), 2250, 75, 7700, 64, 900),
)
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm3e?|blackwell|[\s_-]")


@dataclass(frozen=True)
class Rental:
    card: Card
    count: int = 1
    stated_host_memory: int | None = None  # of each machine

    def __str__(self) -> str:
        return self.card.name + (f"x{self.count}" if self.count > 1 else "")

    @property
    def in_a_machine(self) -> int:
        return min(self.count, IN_A_MACHINE)

    @property
    def host_memory(self) -> int:
        return self.stated_host_memory or _HOST_FOR_A_CARD * self.in_a_machine

    @property
    def host_in_use(self) -> int:
        return _HOST_IN_USE * self.in_a_machine

    def hardware(self) -> Hardware:
        """A Linux machine with ft's dependencies and bitsandbytes."""
        card = self.card
        return Hardware(
            "cuda",
            card.name,
            total_memory=card.memory - _CONTEXT,
            free_memory=card.memory - _CONTEXT,
            fast_bf16=card.capability >= (8, 0),
            installed=("triton", "bitsandbytes"),
            capability=card.capability,
            count=self.count,
            architectures=("sm_{}{}".format(*card.capability),),
            local_processes=self.in_a_machine,
            host_memory=max(0, self.host_memory - self.host_in_use),
        )


def rentals(gpu: str, host_memory: str | None) -> list[Rental]:
    """What `--gpu` and `--host-memory` name. `all` gives every card."""
    host = size_in_bytes(host_memory)
    if host_memory is not None and not host:
        raise UserError("--host-memory", f"{quoted(host_memory)} is not a size", "give one such as `64GB` or `1TB`")
    name, count = _name_and_count(gpu)
    if not 1 <= count <= _MOST_CARDS:
        raise UserError("--gpu", f"{quoted(gpu)} has no usual number of cards", f"give 1 to {_MOST_CARDS:,}")
    cards = CARDS if name == "all" else [card for card in CARDS if name in _spellings(card)]
    if not cards:
        fix = f"use `all`, or one of these, as in `H100x2`: {', '.join(card.name for card in CARDS)}"
        raise UserError("--gpu", f"ft has no figures for {quoted(gpu)}", fix)
    return [Rental(card, count, host) for card in cards]


def _name_and_count(gpu: str) -> tuple[str, int]:
    """Takes `H100x2`, `2xH100` and `H100:2`."""
    text = _NOISE.sub("", gpu.lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    found = re.fullmatch(r"(?P<count>\d{1,3})x(?P<name>.{2,})", text, re.ASCII)
    found = found or re.fullmatch(r"(?P<name>.+)[x:](?P<count>\d{1,6})", text, re.ASCII)
    return (found["name"], int(found["count"])) if found else (text, 1)


def _spellings(card: Card) -> set[str]:
    """With or without its memory."""
    name = _NOISE.sub("", card.name.lower())
    return {name, f"{name}{card.gigabytes}gb"}
