"""What is replayed as CUDA graphs: the training pass, GRPO's sampler, both or neither."""

from dataclasses import replace

from ft.backends.attention import TUNED
from ft.engine.core.plan import Choice, Plan, Route
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.reasons import ASKED, cannot, first_problem
from ft.recipes.schema import Engine, method_of

_WORST_ATTENTION = 1.5  # times as long as the fastest: graphs do not make up for more


class GraphPlanner:
    def __init__(self, memory: MemoryPlanner) -> None:
        self.memory, self.estimate, self.asked = memory, memory.estimate, memory.engine.cuda_graphs
        # GRPO's sampler has graphs of its own, and `true` may mean those alone.
        self.is_required_for_training = self.asked is True and not method_of(self.estimate.recipe).generates

    def refuse_early(self) -> None:
        """Refuses `cuda_graphs: true` if it cannot work, before other choices are made to suit it."""
        if self.is_required_for_training and (problem := self._problem()):
            raise cannot("cuda_graphs", "true", problem)

    def for_training(self, route: Route, attention_slowdown: float) -> tuple[Route, Choice]:
        """Decides on graphs for training. `attention_slowdown` is the cost of using only capturable attention."""
        if self.asked is False:
            return route, Choice(False, ASKED)
        packed, lora = replace(route, packing="packed", graphs=True), self.estimate.recipe.lora
        obstacles = {
            "needs ft's Triton attention": route.attention != TUNED,
            "needs ft's Triton kernels for experts": self.estimate.model.has_experts and route.kernels != "triton",
            "needs ft's Triton scan for recurrent layers": self.estimate.model.has_scans and route.scan != "triton",
            "needs ft's own head": not route.chunked_head,
            "cannot recompute layers that have `lora.dropout`": route.recompute and lora and lora.dropout,
            "cannot hold tiled or offloaded layers": route.tiled or route.offloads_activations or route.streams_weights,
            "cannot hold a tree that is larger than a micro-batch": route.tree_tokens,
            "would not fit in memory": not self.memory.fits(packed),
        }
        problem = self._problem() or first_problem(obstacles)
        if self.is_required_for_training:
            if problem:
                raise cannot("cuda_graphs", "true", problem)
            return packed, Choice(True, ASKED)
        if not problem and attention_slowdown > _WORST_ATTENTION:
            problem = f"would make attention {attention_slowdown:.1f} times as slow"
        if problem:
            return route, Choice(False, f"replaying the training pass {problem}")
        return packed, Choice(True, "the training pass is replayed, so that the device does not wait for Python")

    def for_sampling(self, route: Route, sampler: Choice) -> Choice:
        obstacles = {
            "needs a CUDA GPU": self.memory.device != "cuda",
            "needs ft's sampler": sampler.choice != "ft",
            "cannot stream weights": route.streams_weights,
            "cannot gather sharded weights": self.estimate.is_sharded,
            "needs ft's Triton kernels for experts": self.estimate.model.has_experts and route.kernels != "triton",
        }
        problem = first_problem(obstacles)
        if problem and self.asked is True:
            raise cannot("cuda_graphs", "true", problem)
        replayed = "the sampler's steps and the training pass" if route.graphs else "the sampler's steps"
        if self.asked == "auto":
            return Choice(not problem, problem or f"{replayed} are replayed")
        return Choice(self.asked, ASKED)

    def _problem(self) -> str | None:
        """Why the training pass cannot be replayed, as far as the recipe and the model tell."""
        engine, model = self.memory.engine, self.estimate.model
        obstacles = {
            "needs a CUDA GPU": self.memory.device != "cuda",
            "needs `engine.packing: packed`": engine.packing not in ("auto", "packed"),
            "needs `engine.attention: triton`": engine.attention not in ("auto", TUNED),
            "cannot gather sharded weights": self.estimate.is_sharded,
            "cannot exchange the slices of a row": self.estimate.mesh.context > 1,
            "can take only text": model.tower,
            "cannot give `train.router_loss` the routers' scores": self.estimate.recipe.train.router_loss,
            "cannot follow rotary frequencies that change with length": model.rope_switches_above,
        }
        return first_problem(obstacles)


def without_training_graphs(plan: Plan, engine: Engine, problem: str) -> Plan:
    """Returns the plan to use once capturing has failed. GRPO's sampler keeps its own graphs."""
    route, is_on = replace(plan.route, graphs=False), "sampler" in plan.choices and plan.choices["cuda_graphs"].choice
    choices = {"cuda_graphs": Choice(is_on, f"the training pass is not replayed: {problem}")}
    if engine.packing == "auto":
        route = replace(route, packing="padding_free")
        choices["packing"] = Choice(route.packing, "without graphs, no fixed sizes are needed")
    return replace(plan, choices=plan.choices | choices, route=route)
