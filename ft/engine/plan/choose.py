"""Turns each `auto` into a choice with a reason. An explicit value that cannot work is an error."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ft.backends.attention import SELECTABLE, TUNED, backend_problem
from ft.backends.hardware import Hardware, Probe
from ft.engine.core.facts import DataFacts, FrozenFacts, ModelFacts
from ft.engine.core.plan import Choice, Plan, Route
from ft.engine.plan.attention import AttentionTimings, Autotune, repays_timing
from ft.engine.plan.dtype import choose_dtype
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.graphs import GraphPlanner
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.parallel import choose_parallelism
from ft.engine.plan.reasons import ASKED, cannot, first_problem, sampler_problem
from ft.engine.plan.route import Compare, RouteChooser
from ft.errors import UserError
from ft.recipes.schema import Engine, Recipe, method_of

_COMPARED_KEYS = ("packing", "share_prefixes", "attention", "kernels", "recompute", "offload", "sampler", "cuda_graphs")

# By the field of a route: the key that explains it, and its name there.
_WAYS_TO_SAVE = {
    "streams_weights": ("offload", "streaming the weights"),
    "recompute": ("recompute", "recomputing"),
    "tiled": ("micro_batch_tokens", "tiling the layers"),
    "offloads_activations": ("offload", "offloading activations"),
    "keeps_attention": ("offload", "keeping attention's output"),
}


@dataclass
class Planner:
    recipe: Recipe
    hardware: Hardware
    model: ModelFacts
    data: DataFacts
    probe: Probe
    autotune: Autotune = lambda alternatives, needs, may_time: "nothing is there to time others"
    launched: int | None = None  # processes that a launcher has started
    frozen: tuple[FrozenFacts, ...] = ()

    def __post_init__(self) -> None:
        self.engine: Engine = self.recipe.engine
        if self.recipe.train.router_loss and not self.model.has_router:
            kind = "experts are not balanced by a loss" if self.model.has_experts else "layers have no experts"
            raise UserError("train.router_loss", f"this model's {kind}", "remove it")
        self.dtype = choose_dtype(self.recipe.model.dtype, self.hardware, self.model.overflows_in_float16)
        dtype = str(self.dtype.choice)
        alone = Estimator(self.recipe, self.hardware, self.model, self.data, dtype, frozen=self.frozen)
        self.parallel_plan = choose_parallelism(alone, self.launched)
        self.mesh = self.parallel_plan.mesh
        self.memory = MemoryPlanner(alone.on(self.mesh))
        self.graphs = GraphPlanner(self.memory)
        options = (
            self.probe,
            self.autotune,
            self.graphs.is_required_for_training,
            repays_timing(self.model, self.data, dtype),
        )
        self.routes = RouteChooser(self.engine, self.hardware, self.model, dtype, *options)
        self.needs = self.routes.needs
        self.streams_weights: bool | None = None  # loading depends on it, so the first plan settles it

    def provisional(self) -> Plan:
        """The plan if every fast path matches. It needs no weights."""
        plan = self._plan(lambda route: None)
        self.streams_weights = plan.route.streams_weights
        return replace(plan, provisional=_COMPARED_KEYS)

    def follow(self, record: dict[str, Any]) -> None:
        """Has the weights loaded as the plan in run.json needs them, if that may be reused."""
        if stored := self._stored(record):
            self.streams_weights = stored[0].streams_weights

    def verified(self, compare: Compare) -> Plan:
        """The fastest plan that `compare` accepts. If the first fails, fast paths are added one at a time."""
        plan = self._plan(lambda route: None)
        return self._plan(compare) if compare(plan.route) else plan

    def reused(self, record: dict[str, Any], compare: Compare) -> Plan | None:
        """The plan that run.json holds, if it was made for these settings and still fits and matches."""
        if not (stored := self._stored(record)):
            return None
        route, choices = stored
        # The comparison may be remembered from a time when this machine had a compiler.
        takes_c = "c" in (route.kernels, route.attention, route.scan)
        if (takes_c and backend_problem("c", self.hardware, self.needs, self.probe)) or compare(route):
            return None
        sizes = self.memory.choices(route)
        choices["memory_limit"] = sizes["memory_limit"]
        choices.setdefault("offload", sizes["offload"])
        return Plan(choices, route, self.memory.expected(route))

    def _stored(self, record: dict[str, Any]) -> tuple[Route, dict[str, Choice]] | None:
        try:
            route = Route(**record["route"])
            choices = {key: Choice(each["choice"], each["reason"]) for key, each in record["plan"].items()}
        except (KeyError, TypeError):
            return None
        return (route, choices) if record.get("planned_for") == self.settings() and self.memory.fits(route) else None

    def settings(self) -> dict[str, Any]:
        """The settings that must be unchanged for a stored plan to be reused."""
        engine = self.engine.model_dump(exclude={"device", "processes", "parallel", "offload"})
        if self.engine.offload != "auto":
            engine["offload"] = self.engine.offload
        parallel = {"processes": self.mesh.processes, "parallel": str(self.mesh)}
        return {**engine, **parallel, "device": self.hardware.name, "dtype": self.needs.dtype}

    def _plan(self, compare: Compare) -> Plan:
        self.graphs.refuse_early()
        route, layout = self.routes.choose(compare)
        if self.mesh.context > 1 and route.packing == "padded":
            cause = f"`context` splits only flat rows, and here {layout['packing'].reason}"
            raise UserError("engine.parallel", cause, "choose sizes without `context`, or lower `data.max_length`")
        kernels, must_go_alone = layout.pop("kernels"), route.micro_batch_tokens == 1 != self.engine.micro_batch_tokens
        route, sizes = self._sizes(route, compare)
        if must_go_alone:
            sizes["micro_batch_tokens"] = Choice(1, "rows go one at a time, because they affect each other in a batch")
        if self.memory.estimate.shares.gathers_frozen and not compare(ahead := replace(route, gathers_ahead=True)):
            route = ahead
        route, joining = self._joining(route, compare)
        timings = (route.attention == TUNED and self.routes.timings) or AttentionTimings({})
        route, graphs = self.graphs.for_training(route, timings.slowdown_in_graphs)
        if timings.timings:
            route, timed = self._picked(route, timings, compare)
            layout["attention"] = Choice(route.attention, timed if self.routes.alternatives else f"{ASKED}; {timed}")
        elif timings.why_none:
            layout["attention"] = layout["attention"].adding(f"with its usual tiles, because {timings.why_none}")
        if route.graphs and self.engine.packing == "auto":
            layout["packing"] = Choice(route.packing, "a few fixed sizes, so that graphs are reused")
        hardware = self.hardware
        choices = {
            "device": Choice(
                hardware.device, hardware.name if self.engine.device == "auto" else f"{ASKED}: {hardware.name}"
            ),
            "dtype": self.dtype,
            **layout,
            "kernels": kernels.adding(joining),
            **(self._sampling(route) if method_of(self.recipe).generates else {"cuda_graphs": graphs}),
            **sizes,
            "memory_limit": self.memory.choices(route)["memory_limit"],  # with the joined products and the graphs
            **self.parallel_plan.choices,
        }
        return Plan(choices, route, self.memory.expected(route))

    def _sampling(self, route: Route) -> dict[str, Choice]:
        if self.recipe.trl.use_vllm:
            sampler = Choice("vllm", ASKED)
        elif problem := sampler_problem(route, self.data.longest_row):
            sampler = Choice("generate", problem)
        else:
            sampler = Choice("ft", f"each prompt is computed once; {route.sampler_slots} completions at a time")
        return {"sampler": sampler, "cuda_graphs": self.graphs.for_sampling(route, sampler)}

    def _picked(self, route: Route, timings: AttentionTimings, compare: Compare) -> tuple[Route, str]:
        """Adds the fastest attention picks that match to the route. Also returns the reason for the plan."""
        rejected_for: list[str] = []
        for alternatives in (True, False):
            picks = timings.picks(in_graphs=route.graphs, alternatives=alternatives)
            backends = {name for pick in picks.values() if (name := pick["backend"]) in SELECTABLE}
            picked = replace(route, picks=picks, attention=TUNED if TUNED in backends else min(backends))
            if not (problem := compare(picked) if self.memory.fits(picked) else "would not fit in memory"):
                return picked, "; ".join([timings.describe(picks), *rejected_for])
            rejected_for = [f"what was timed fastest {problem}"]
        return route, rejected_for[0]

    def _joining(self, route: Route, compare: Compare) -> tuple[Route, str]:
        """Turns on joined products if the route can have them. Also returns the reason for the plan."""
        if route.kernels == "off":
            return route, ""
        lora, joined = self.recipe.lora, replace(route, joined=True)
        obstacles = {
            "needs layers of a known family": not any(layer.has_known_blocks for layer in self.model.layers),
            "does not support `lora.dropout`": lora and lora.dropout,
            "does not support `lora.dora`": lora and lora.dora,
            "does not support `tensor`": self.mesh.tensor > 1,
            "does not support a sharded adapter": lora and self.memory.estimate.shares.shards_trained,
            "would move the weights that vLLM reads": self.recipe.trl.use_vllm,
            "would not fit in memory": not self.memory.fits(joined),
        }
        if problem := first_problem(obstacles) or compare(joined):
            return route, f"each linear layer is a product of its own, because joining them {problem}"
        blocks = "q, k and v are one product" + ("" if self.model.has_experts else ", and so are gate and up")
        return joined, blocks + (", with the adapter in the same products" if lora else "")

    def _sizes(self, route: Route, compare: Compare) -> tuple[Route, dict[str, Choice]]:
        asked, layers = self.memory.layers_asked_for(), len(self.model.layers)
        if asked is not None and (asked > layers or (self.engine.recompute == "all" and not layers)):
            excess = f"is more than the {layers} layers that ft finds in the model"
            raise cannot("recompute", self.engine.recompute, excess)
        rejected_for: dict[str, str] = {}  # by the route's field
        while True:
            allowed = partial(self._is_allowed, rejected=rejected_for)
            sized = self.memory.sized(route, can_recompute="recompute" not in rejected_for, allowed=allowed)
            if not (fault := _first_fault(sized, compare)):
                break
            self._refuse_if_needed(*fault)
            rejected_for[fault[0]] = fault[1]
        choices = self.memory.choices(sized)
        for field, problem in rejected_for.items():
            key, what = _WAYS_TO_SAVE[field]
            choices[key] = choices[key].adding(f"{what} {problem}")
        if "recompute" in rejected_for:
            choices["recompute"] = Choice("none", f"recomputing {rejected_for['recompute']}")
        return sized, choices

    def _is_allowed(self, route: Route, rejected: dict[str, str]) -> bool:
        is_as_loaded = self.streams_weights in (None, route.streams_weights)
        return is_as_loaded and not any(getattr(route, field) for field in rejected)

    def _refuse_if_needed(self, field: str, problem: str) -> None:
        engine = self.engine
        if field == "recompute" and engine.recompute != "auto":
            raise cannot("recompute", engine.recompute, problem)
        if field == "streams_weights":
            raise UserError("engine.offload", f"streaming the frozen weights {problem}", "use `activations` or `none`")
        if field in ("recompute", "offloads_activations") and engine.offload in ("activations", "all"):
            raise cannot("offload", engine.offload, problem)


def _first_fault(route: Route, compare: Compare) -> tuple[str, str] | None:
    """Which of the route's ways to save memory is the first that does not match, and how it differs."""
    used = [field for field in _WAYS_TO_SAVE if getattr(route, field)]
    if not (used and (problem := compare(route))):
        return None
    for count, field in enumerate(used[:-1], start=1):
        without: dict[str, Any] = dict.fromkeys(used[count:], False)
        if earlier := compare(replace(route, **without)):
            return field, earlier
    return used[-1], problem
