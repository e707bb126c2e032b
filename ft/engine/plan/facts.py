"""What planning needs to know of the model and the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    kind: str
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    head_size: int
    key_size: int  # one token's keys in one layer
    sliding_window: bool = False
    softcap: bool = False
    other_layers: tuple[str, ...] = ()  # kinds of layer that mix tokens by other means than causal attention
    rope_switches_above: int | None = None
    has_router: bool = False
