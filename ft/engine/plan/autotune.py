"""Times attention on this card: ft's kernel with a short list of tiles, and other backends. `probe.py` runs it in a
child process. Whatever fails, or differs from plain PyTorch, is left out."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch
from torch import Tensor

from ft.backends.attention import BACKENDS, TUNED, AttentionNeeds
from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.attention.segments import SegmentAttention
from ft.engine.core.batch import Segments
from ft.engine.core.tolerances import tolerance
from ft.engine.plan.attention import Timings
from ft.errors import brief
from ft.kernels.tiles import Tile, Tiles, short_lists, usual_tiles

_CLEAR_GAIN = 0.97  # less than this is noise, and no reason to leave the measured tiles
_CALLS_IN_A_ROW = 5  # so that the device is timed, and not the launches
_SOFTCAP = 50.0


def median_seconds(calls: Sequence[Callable[[], object]], device: str, rounds: int = 9) -> list[float]:
    """Times each call. They take turns, after one round that compiles and warms up."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, seconds, strict=True):
            started = time.perf_counter()
            call()
            if device != "cpu":
                torch.accelerator.synchronize()
            own.append(time.perf_counter() - started)
    return [median(own[1:]) for own in seconds]


def autotune(
    alternatives: Sequence[str], needs: AttentionNeeds, device: str, examples: Mapping[str, Segments] = EXAMPLES
) -> Timings:
    from ft.kernels.triton.tree_attention import shared_memory

    memory = shared_memory(torch.empty(0, device=device).device)
    card = max(needs.sizes), getattr(torch, needs.dtype).itemsize, memory
    timings = {}
    for kind, segments in examples.items():
        track = AttentionBenchmark(segments, needs, device)
        best, own = fastest_pick(track.milliseconds, usual_tiles(*card), short_lists(*card), segments.shares_prefixes)
        if own == math.inf and not track.has_differed:
            raise RuntimeError(f"no tiles ran on {kind} rows: {track.first_failure}")
        others = [name for name in alternatives if kind == "equal" or not BACKENDS[name].equal_rows_only]
        times = {TUNED: own} | {name: track.milliseconds(Pick(name)) for name in others}
        timings[kind] = best.as_json() | {"milliseconds": {name: x for name, x in times.items() if x < math.inf}}
    return timings


def fastest_pick(
    milliseconds: Callable[[Pick], float], first: Tiles, lists: Sequence[Sequence[Tile]], shares: bool
) -> tuple[Pick, float]:
    """Finds the fastest tile for each of the three kernels in turn. They do not affect each other's speed."""
    # A time needs all three to work, so if the first tiles do not, start from others.
    for start in (first, *map(Tiles._make, zip(*lists, strict=False))):
        if (least := milliseconds(best := Pick(TUNED, start, shares))) < math.inf:
            break

    def consider(pick: Pick) -> None:
        nonlocal best, least
        if pick != best and (own := milliseconds(pick)) < _CLEAR_GAIN * least:
            best, least = pick, own

    for kernel, tiles in zip(Tiles._fields, lists, strict=True):
        for tile in tiles:
            consider(best._replace(tiles=(best.tiles or first)._replace(**{kernel: tile})))
    consider(best._replace(splits=False))
    return best, least


class AttentionBenchmark:
    """Checks and times attention on one batch, against plain PyTorch in float32."""

    def __init__(self, segments: Segments, needs: AttentionNeeds, device: str) -> None:
        self.segments = segments
        self.needs = needs
        self.device = device
        self.has_differed = False
        self.first_failure: str | None = None
        # Queries, keys, values, the output's gradient, and the sinks if there are any.
        size, value_size = needs.sizes
        heads = (needs.heads, size), (needs.key_heads, size), (needs.key_heads, value_size), (needs.heads, value_size)
        shapes = [*((sum(segments.lengths), *each) for each in heads), *[(needs.heads,)] * needs.sinks]
        options = {"generator": torch.Generator(device).manual_seed(0), "dtype": getattr(torch, needs.dtype)}
        self.tensors = [torch.randn(shape, device=device, **options) for shape in shapes]
        self.expected = self._reference()

    def milliseconds(self, pick: Pick) -> float:
        """Times forward and backward. A pick that fails or differs takes infinitely long."""
        attention = SegmentAttention(TUNED, self.segments, dict.fromkeys(EXAMPLES, pick.as_json()))

        def in_a_row() -> None:
            for _ in range(_CALLS_IN_A_ROW):
                self._both_passes(attention, self.tensors)

        allowed = tolerance("attention", self.needs.dtype)
        try:
            pairs = zip(self._both_passes(attention, self.tensors), self.expected, strict=True)
            if all((own - true).norm() <= allowed * true.norm() for own, true in pairs):
                return 1000 * median_seconds([in_a_row], self.device, rounds=5)[0] / _CALLS_IN_A_ROW
            self.has_differed = True
        except Exception as error:  # such as tiles that need more shared memory than the card has
            self.first_failure = self.first_failure or brief(error)
        return math.inf

    def _reference(self) -> list[Tensor]:
        """The output and the three gradients in float32. All heads at once would take gigabytes."""
        query, key, value, grad, *sinks = self.tensors
        attention = SegmentAttention("sdpa", self.segments)
        expected = [torch.zeros_like(x, dtype=torch.float32) for x in (grad, query, key, value)]
        for head in range(self.needs.heads):
            key_head = head * self.needs.key_heads // self.needs.heads
            inputs = [query[:, head, None], key[:, key_head, None], value[:, key_head, None], grad[:, head, None]]
            inputs += [each[head, None] for each in sinks]
            parts = self._both_passes(attention, [x.float() for x in inputs])
            for whole, place, part in zip(expected, (head, head, key_head, key_head), parts, strict=True):
                whole[:, place] += part[:, 0]
        return expected

    def _both_passes(self, attention: SegmentAttention, tensors: Sequence[Tensor]) -> list[Tensor]:
        query, key, value = inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        softcap = _SOFTCAP if self.needs.softcap else None
        output = attention(query, key, value, query.shape[2] ** -0.5, None, softcap, *tensors[4:])
        return [output.detach(), *torch.autograd.grad(output, inputs, tensors[3])]
