"""Fake devices and models, and a fake probe that records its calls."""

from dataclasses import replace

from ft.backends.hardware import Hardware
from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.core.facts import LayerFacts, ModelFacts
from ft.kernels.tiles import usual_tiles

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
LINUX_PC = replace(LAPTOP, is_linux_with_avx2=True)


def _llama(parameters, layers, hidden, inner, vocabulary, head, keys, queries, embeddings, adapter):
    layer = LayerFacts(inner, head, keys, queries)
    return ModelFacts(int(parameters), (layer,) * layers, hidden, vocabulary, int(embeddings), int(adapter))


def with_layers(model, **changes):
    return replace(model, layers=tuple(replace(layer, **changes) for layer in model.layers))


SMALL = _llama(135e6, 30, 576, 1536, 49_152, 64, 192, 576, 28e6, adapter=4.9e6)
LARGE = _llama(8.03e9, 32, 4096, 14_336, 128_256, 128, 1024, 4096, 1.05e9, adapter=42e6)
HUGE = _llama(70.6e9, 80, 8192, 28_672, 128_256, 128, 1024, 8192, 2.1e9, adapter=207e6)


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


def timed(milliseconds):
    """A race in which each backend takes the same time on every kind of batch that it can serve. A backend without a
    time gave wrong results, and a text in place of the times is why the race failed."""

    def autotune(alternatives, needs, may_time=True):
        def of(kind):
            names = {"triton", *alternatives} - ({"cudnn"} if kind != "equal" else set())
            pick = Pick("triton", usual_tiles(64, 2, 227 * 1024), kind.startswith("shared"))
            times = {name: x for name, x in (milliseconds or {}).items() if name in names}
            return pick.as_json() | {"milliseconds": times}

        if not may_time:
            return "this run is too short"
        return milliseconds if isinstance(milliseconds, str) else {kind: of(kind) for kind in EXAMPLES}

    return autotune
