"""Plans a surveyed job on cards that are not here, with the planner that a run there would use."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.core.plan import Memory
from ft.engine.plan.choose import Planner
from ft.engine.plan.memory import DoesNotFit, listed_ways
from ft.engine.train.job import Job, Survey, survey
from ft.errors import Problem, UserError
from ft.recipes.schema import Recipe
from ft.recipes.units import gigabytes
from ft.tools.rent.cards import CARDS, Rental
from ft.tools.rent.hours import hours

BASIS = (
    "This is an estimate, and nothing ran on a card. Memory is counted from the model's config and the data's lengths. "
    "Hours are the steps' arithmetic and copies at a range of shares of the card's published rates, without the "
    "download, and without the time of rewards, tools and judges."
)
_MORE_CARDS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Quote:
    """With a `job` it fits. Otherwise `problem` says why not, and `memory` is the least that it would need."""

    rental: Rental
    job: Job | None
    memory: Memory | None
    hours: list[float] | None = None
    problem: Problem | None = None

    @property
    def host_memory(self) -> int | None:
        """What one machine needs."""
        return self.rental.host_in_use + self.memory.offloaded * self.rental.in_a_machine if self.memory else None

    def cost(self, price: float | None) -> list[float] | None:
        """`price` is for an hour of all the cards."""
        return None if price is None or not self.hours else [round(price * each, 2) for each in self.hours]

    def as_json(self, price: float | None) -> dict[str, Any]:
        limit = self.job.planner.memory.limit if self.job else self.rental.hardware().free_memory
        return {
            "gpu": str(self.rental),
            "fits": bool(self.job),
            "plan": self.job and self.job.provisional_plan.as_json(),
            "memory": self.memory and {**self.memory.as_json(), "limit_bytes": limit},
            "host_memory": self.host_memory,
            "host_memory_limit": self.rental.host_memory,
            "hours": self.hours,
            "cost": self.cost(price),
            "problem": self.problem and vars(self.problem),
        }


def survey_for(rental: Rental, recipe: Recipe, report: Report) -> Survey:
    """`--gpu` says what the device and the count of processes are, whatever the recipe does."""
    engine = recipe.engine
    if engine.device not in ("auto", "cuda") or engine.processes not in ("auto", rental.count):
        report(Notice("This plan is for `engine.device` and `engine.processes` at `auto`. Set them so to run it."))
    engine = engine.model_copy(update={"device": "auto", "processes": "auto"})
    return survey(recipe.model_copy(update={"engine": engine}), report, elsewhere=rental.hardware())


def quote(found: Survey, rental: Rental) -> Quote:
    planned = _planned(found, rental)
    return replace(planned, hours=hours(planned.job, rental)) if planned.job else planned


def rentals_that_fit(found: Survey, rental: Rental) -> list[Rental]:
    """The nearest that do: with more of these cards, and with larger cards."""
    more = [replace(rental, count=count) for count in _MORE_CARDS if count > rental.count]
    larger = [replace(rental, card=card) for card in CARDS if card.memory > rental.card.memory]
    nearest = (next((each for each in kind if _planned(found, each).job), None) for kind in (more, larger))
    return list(filter(None, nearest))


def _planned(found: Survey, rental: Rental) -> Quote:
    try:
        planner = Planner(
            found.recipe,
            rental.hardware(),
            found.model,
            found.data,
            probe=lambda name, dtype: None,
            autotune=lambda alternatives, needs, may_time: "they can be timed only on the card",
            frozen=found.frozen,
        )
        job = found.job(planner)
    except DoesNotFit as refusal:
        hosts = [_host_flag(rental, refusal.offload_room)] if refusal.offload_room else []
        problem = replace(refusal.problems[0], fix=listed_ways([*hosts, *refusal.ways]))
        return Quote(rental, None, refusal.needs, problem=problem)
    except UserError as error:
        return Quote(rental, None, None, problem=error.problems[0])
    if rental.host_in_use > rental.host_memory:
        cause = f"the system and the libraries of the processes take about {gigabytes(rental.host_in_use)}"
        problem = Problem("--host-memory", cause, _host_flag(rental, 0))
        return Quote(rental, None, job.provisional_plan.memory, problem=problem)
    return Quote(rental, job, job.provisional_plan.memory)


def _host_flag(rental: Rental, offload_room: float) -> str:
    return f"a host with `--host-memory {math.ceil((rental.host_in_use + offload_room * rental.in_a_machine) / 1e9)}GB`"
