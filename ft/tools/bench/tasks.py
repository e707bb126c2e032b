"""Built-in tasks for a race, with rows made from patterns. Unlike the workloads' rows, they can be learned."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import yaml

from ft.recipes.methods import ANSWERS, usual_method
from ft.tools.bench.workloads import MODEL
from ft.tools.init import rules

_ROWS = 1200
_STEPS = 60
_HELD_OUT = 0.1
_CHARACTERS_PER_TOKEN = 4
_NAMES = ("Ada", "Bruno", "Chen", "Dalia", "Emre", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Delhi", "Quito", "Leeds", "Tokyo", "Accra", "Porto")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_THINGS = {
    "bike": ("bike", "bicycle", "tandem"),
    "lamp": ("lamp", "desk light", "lantern"),
    "phone": ("phone", "mobile", "handset"),
    "coat": ("coat", "jacket", "parka"),
    "book": ("book", "novel", "atlas"),
    "chair": ("chair", "stool", "armchair"),
}
_TROUBLES = {
    "late": ("has still not come", "was due on {day}", "is stuck in {city}"),
    "broken": ("came in pieces", "has a crack in it", "fell apart on {day}"),
    "wrong": ("is not the one that I chose", "is the wrong colour", "was meant for {name}"),
    "price": ("cost {count} more than it should", "was billed twice", "is cheaper in {city}"),
    "return": ("should go back to you", "is no longer needed", "can be collected on {day}"),
}
_Row = dict[str, str]


def write_tasks(folder: Path) -> dict[str, Path]:
    """Writes each task's rows and recipe, with the optimizer, schedule and batch size of `ft init`."""
    tasks: dict[str, Callable[[random.Random], _Row]] = {"labels": _labels, "extraction": _extraction, "chat": _chat}
    method = usual_method(ANSWERS)
    recipes = {}
    for name, row in tasks.items():
        generator = random.Random(0)
        rows = [row(generator) for _ in range(_ROWS)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows), encoding="utf-8")
        row_tokens = fmean(len(each["prompt"] + each["completion"]) for each in rows) / _CHARACTERS_PER_TOKEN
        size = rules.batch_size(method, _ROWS, row_tokens)
        train = {"max_steps": _STEPS, "batch_size": size, **rules.winning_keys(method)}
        recipe = {"model": MODEL, "data": {"train": f"{name}.jsonl", "eval": _HELD_OUT}, "train": train}
        recipes[name] = folder / f"{name}.yaml"
        recipes[name].write_text(yaml.safe_dump(recipe), encoding="utf-8")
    return recipes


def _details(generator: random.Random) -> _Row:
    return {
        "name": generator.choice(_NAMES),
        "city": generator.choice(_CITIES),
        "day": generator.choice(_DAYS),
        "count": str(generator.randrange(2, 40)),
    }


def _complaint(generator: random.Random) -> tuple[str, str, str]:
    """The text, its thing and its trouble."""
    thing = generator.choice(list(_THINGS))
    trouble = generator.choice(list(_TROUBLES))
    what = generator.choice(_TROUBLES[trouble]).format(**_details(generator))
    return f"The {generator.choice(_THINGS[thing])} {what}.", thing, trouble


def _labels(generator: random.Random) -> _Row:
    text, thing, trouble = _complaint(generator)
    return {"prompt": f"Order {generator.randrange(1000)}: {text}", "completion": f"{thing}_{trouble}"}


def _extraction(generator: random.Random) -> _Row:
    text, thing, trouble = _complaint(generator)
    details = _details(generator)
    sender = generator.choice(("This is {name} from {city}.", "I live in {city}, and am called {name}."))
    fields = {"name": details["name"], "city": details["city"], "item": thing, "trouble": trouble}
    return {"prompt": f"{sender.format(**details)} {text}", "completion": json.dumps(fields)}


def _chat(generator: random.Random) -> _Row:
    details = _details(generator)
    wait = generator.randrange(1, 7)
    arrival = _DAYS[(_DAYS.index(details["day"]) + wait) % len(_DAYS)]
    thing = generator.choice(generator.choice(list(_THINGS.values())))
    question = "{name} sent a {thing} to {city} on {day}. The post takes {wait} days. When is it there?"
    answer = "It left on {day}, and {wait} days later is {arrival}. So {name}'s {thing} is in {city} on {arrival}."
    values = details | {"thing": thing, "wait": str(wait), "arrival": arrival}
    return {"prompt": question.format(**values), "completion": answer.format(**values)}
