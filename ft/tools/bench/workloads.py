"""Built-in workloads: generated text in the shape of two common jobs. Only lengths and shared prefixes matter."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = "the a of to and in has buys each more than total so then costs hours boxes left many how per week twice"
_THINGS = "card transfer payment account refund deposit statement address limit password order"
_TROUBLES = "not_working still_pending declined wrong_fee missing change how_to_cancel"


def built_in_workloads(folder: Path) -> Iterator[tuple[str, Recipe]]:
    """`chat` has rows of about 215 tokens, most of them supervised. `intent` has a system prompt that lists
    77 labels, a short question and a label."""
    generator = random.Random(0)

    def words(typical: int) -> str:
        return " ".join(generator.choices(_WORDS.split(), k=max(3, round(typical * generator.lognormvariate(0, 0.4)))))

    labels = [f"{thing}_{trouble}" for thing in _THINGS.split() for trouble in _TROUBLES.split()]
    workloads = {
        "chat": ([(words(55), words(115)) for _ in range(2000)], None),
        "intent": (
            [(words(12), generator.choice(labels)) for _ in range(2000)],
            "Reply with one of: " + ", ".join(labels),
        ),
    }
    for name, (rows, system) in workloads.items():
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows))
        yield name, load_recipe({"model": MODEL, "data": {"train": path, "system": system}})
