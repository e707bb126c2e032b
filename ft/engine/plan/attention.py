"""Finds what a model needs of attention, and turns the timings on this card into a pick for each kind of batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ft.backends.attention import TUNED, AttentionNeeds, shape_name
from ft.engine.attention.picks import Pick, can_capture
from ft.engine.core.facts import DataFacts, LayerFacts, ModelFacts

# For each kind of batch: the best `Pick` of the tuned backend, and the `milliseconds` of it and of each alternative.
# With several shapes of heads, `heads` has that for each shape, with its number of `layers`.
Timings = dict[str, dict[str, Any]]
# Times the tuned backend beside these alternatives, or says why it has not. With False, it gives only cached timings.
Autotune = Callable[[tuple[str, ...], AttentionNeeds, bool], Timings | str]
# Timing takes half a minute and gains perhaps a tenth. So a run must have five minutes' work, at 200 TFLOP/s.
_LEAST_TIMED_OPERATIONS = 6e16


def repays_timing(model: ModelFacts, data: DataFacts, dtype: str) -> bool:
    if data.run_tokens is None:
        return True
    active = (model.parameters - model.embedding_parameters) * model.active_share + model.hidden * model.vocabulary
    attention = data.longest_row * sum(layer.query_size for layer in model.layers if layer.has_attention)
    slowness = 10 if dtype == "float32" else 1
    return slowness * data.run_tokens * (4 * active + 7 * attention) >= _LEAST_TIMED_OPERATIONS


def needs_of(layers: Sequence[LayerFacts], dtype: str) -> AttentionNeeds:
    """What the attention layers need, for each shape of heads, from the widest down."""
    by_sizes: dict[tuple[int, int], list[LayerFacts]] = {}
    for layer in layers:
        if layer.mixer == "attention":
            by_sizes.setdefault((layer.head_size, layer.value_head_size or layer.head_size), []).append(layer)
    shapes = [
        AttentionNeeds(
            dtype,
            size,
            sliding_window=any(layer.sliding_window for layer in alike),
            softcap=any(layer.softcap for layer in alike),
            heads=alike[0].query_size // size,
            key_heads=max(1, alike[0].key_size // size),
            value_head_size=0 if value_size == size else value_size,
            sinks=any(layer.sinks for layer in alike),
            layers=len(alike),
        )
        for (size, value_size), alike in sorted(by_sizes.items(), reverse=True)
    ]
    return replace(shapes[0], others=tuple(shapes[1:])) if shapes else AttentionNeeds(dtype)


def timings_of_each(shapes: Mapping[AttentionNeeds, Timings]) -> Timings:
    """Joins the timings of a model's shapes of heads. `milliseconds` is then the sum over its layers."""
    first, *others = shapes.values()

    def joined(kind: str) -> dict[str, Any]:
        heads: dict[str, Any] = {
            shape_name(*needs.sizes): own[kind] | {"layers": needs.layers} for needs, own in shapes.items()
        }
        common = (name for name in first[kind]["milliseconds"] if all(name in x[kind]["milliseconds"] for x in others))
        sums = {name: sum(x["layers"] * x["milliseconds"][name] for x in heads.values()) for name in common}
        return {"heads": heads, "milliseconds": sums}

    return {kind: joined(kind) for kind in first} if others else first


@dataclass(frozen=True)
class AttentionTimings:
    timings: Timings
    why_none: str = ""

    def picks(self, *, in_graphs: bool, alternatives: bool = True) -> dict[str, dict[str, Any]]:
        def pick(kind: str, timing: dict[str, Any]) -> Pick:
            if "heads" in timing:
                return Pick.of_each({shape: pick(kind, own) for shape, own in timing["heads"].items()})
            return Pick.from_json(timing | {"backend": _fastest(kind, timing, in_graphs) if alternatives else TUNED})

        return {kind: pick(kind, timing).as_json() for kind, timing in self.timings.items()}

    @property
    def slowdown_in_graphs(self) -> float:
        """How many times longer attention takes, at worst, if it has to be captured."""

        def milliseconds(kind: str, in_graphs: bool) -> float:
            timings = _by_shape(self.timings[kind]).values()
            return sum(x.get("layers", 1) * x["milliseconds"][_fastest(kind, x, in_graphs)] for x in timings)

        return max((milliseconds(kind, True) / milliseconds(kind, False) for kind in self.timings), default=1.0)

    def describe(self, picks: dict[str, dict[str, Any]]) -> str:
        taken: dict[str, list[str]] = {}
        for kind, stored in picks.items():
            for shape, pick in _by_shape(stored).items():
                times = _by_shape(self.timings[kind])[shape]["milliseconds"]
                if (name := pick["backend"]) != TUNED:
                    rows = f"{kind} rows with heads of {shape}" if shape else f"{kind} rows"
                    taken.setdefault(name, []).append(f"{rows} ({times[name]:.2f} ms against {times[TUNED]:.2f})")
        parts = (f"{name} takes {_and(own)}" for name, own in taken.items())
        return "; ".join(["tiles were timed on this card", *parts])


def _by_shape(entry: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A timing or a stored pick, for each shape of heads. A model's only shape has no name."""
    return entry.get("heads", {"": entry})


def _fastest(kind: str, timing: dict[str, Any], in_graphs: bool) -> str:
    times = timing["milliseconds"]
    return min((name for name in times if not in_graphs or can_capture(name, kind)), key=times.__getitem__)


def _and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
