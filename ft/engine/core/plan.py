"""The plan: each choice with its reason, and the route through the model that follows from them."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ft.recipes.units import gigabytes


@dataclass(frozen=True)
class Route:
    """How a step's rows go through the model. Every route computes the same."""

    packing: str
    share_prefixes: bool
    micro_batch_tokens: int
    attention: str = "sdpa"  # for padded rows, the model's own `sdpa` or `eager`
    kernels: str = "off"
    chunked_head: bool = True
    recompute: int = 0
    mlp_tokens: int | None = None  # the MLP and the head take this many at a time
    head_tokens: int = 128
    sampler_slots: int = 0  # completions that are sampled at a time
    graphs: bool = False  # the training pass is replayed
    # Some rotary embeddings change with the longest row in a pass, so rows above this length keep to themselves.
    apart_above: int | None = None
    joined: bool = False  # q, k and v are one product, gate and up another, and adapters ride in them
    scan: str = "torch"  # what runs recurrent layers: `triton`, `c` or `torch`
    picks: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # see `attention/picks.py`
    tiled: bool = False  # in a recomputed layer, all that acts on single tokens takes `mlp_tokens` at a time
    tree_tokens: int = 0  # rows that share a long prefix may make a pass this large
    offloads_activations: bool = False  # the inputs of recomputed layers wait on the host, or from a CPU on disk
    keeps_attention: bool = False  # with attention's output, so that recomputing a tiled layer skips it
    streams_weights: bool = False  # so do the frozen weights of all layers but the one that runs
    offloads_optimizer: bool = False  # and so does the optimizer's state
    gathers_ahead: bool = False  # under `fsdp`, a layer's frozen weights are gathered while the one before it runs


# One row at a time through the unchanged model.
PLAIN_ROUTE = Route("padded", share_prefixes=False, micro_batch_tokens=1, attention="eager", chunked_head=False)


@dataclass(frozen=True)
class Choice:
    choice: str | int | bool
    reason: str

    def adding(self, remark: str | None) -> "Choice":
        return Choice(self.choice, f"{self.reason}; {remark}") if remark else self


@dataclass(frozen=True)
class Memory:
    """One process's peak, in bytes. `optimizer` includes the gradients, and `other` is Python and its libraries.

    `offloaded` is no part of the peak. It lies on a GPU's host, or on a CPU's disk.
    """

    weights: int
    optimizer: int
    activations: int
    other: int
    offloaded: int = 0

    @property
    def peak(self) -> int:
        return self.weights + self.optimizer + self.activations + self.other

    def as_json(self) -> dict[str, int]:
        return {f"{name}_bytes": count for name, count in {"peak": self.peak, **asdict(self)}.items()}

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {count / 1e9:.1f}" for name, count in asdict(self).items() if name != "offloaded")
        offloaded = f" with {gigabytes(self.offloaded)} offloaded" if self.offloaded else ""
        return f"{gigabytes(self.peak)} ({parts}){offloaded}"


@dataclass(frozen=True)
class Plan:
    """`choices` has `dtype` and each `engine` key. Those in `provisional` have not been tried on the weights yet."""

    choices: dict[str, Choice]
    route: Route
    memory: Memory
    provisional: tuple[str, ...] = ()

    def as_json(self) -> dict[str, dict[str, object]]:
        marks = {key: {"provisional": True} for key in self.provisional}
        return {key: asdict(each) | marks.get(key, {}) for key, each in self.choices.items()}
