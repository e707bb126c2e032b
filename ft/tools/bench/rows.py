"""The rows of the benchmark's steps, in the form that each of TRL's trainers takes."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from ft.engine.batch import Group, Step
from ft.engine.data.encode import Encoder
from ft.engine.events import Notice, Report
from ft.engine.job import Job
from ft.errors import UserError
from ft.recipes.schema import Recipe, Source


def even_steps(job: Job, folder: Path, report: Report) -> tuple[Recipe, list[Step]]:
    """TRL takes the same number of samples in every step. Where SFT's differ, both sides get them regrouped."""
    recipe, steps = job.recipe, list(job.schedule)
    if recipe.method != "sft":
        if len({len(step.groups) for step in steps}) > 1 or (recipe.method == "kto" and len(steps[0].groups) < 2):
            fix = "use `train.batch_size` (at least 2 for KTO), and enough rows to fill every step"
            raise UserError("train", "TRL needs the same number of rows in every step", fix)
        return recipe, steps
    size = len(steps[0].examples)
    examples = cycle(example for step in steps for example in step.examples)
    even = [Step.of(islice(examples, size)) for _ in steps]
    if all(len(step.examples) == size for step in steps):
        return recipe, even
    report(Notice(f"TRL needs steps of equal size, so both sides take {size} sequences a step."))
    rows = ({"input_ids": each.tokens.tolist(), "labels": each.labels} for step in even for each in step.examples)
    (folder / "even.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = Source(path=str(folder / "even.jsonl"))
    data = recipe.data.model_copy(update={"train": [source], "columns": None, "system": None})
    train = recipe.train.model_copy(update={"batch_size": size, "batch_tokens": None, "shuffle": False})
    return recipe.model_copy(update={"data": data, "train": train}), even


def peer_rows(job: Job, steps: list[Step]) -> dict[str, list[Any]]:
    """By column. They are tokenized, and sorted within each step so that TRL pads as little as it can."""
    if job.recipe.method == "grpo":
        tokenizer = job.base.tokenizer
        opening = Encoder(tokenizer).opening_ids  # TRL tokenizes these itself, and adds any BOS again
        prompts = [example.tokens.tolist() for step in steps for example in step.examples]
        return {
            "prompt": [
                tokenizer.decode(ids[len(opening) :] if ids[: len(opening)] == opening else ids) for ids in prompts
            ],
            "original": [json.dumps(row.original) for step in steps for row in step.rows],
        }
    groups = [group for step in steps for group in sorted(step.groups, key=lambda group: max(map(len, group)))]
    rows = [_row(job.recipe.method, group) for group in groups]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _row(method: str, group: Group) -> dict[str, Any]:
    if method == "sft":
        return {"input_ids": group[0].tokens.tolist(), "labels": group[0].labels}
    start = min(int(example.supervised.argmax()) for example in group)
    answers = [example.tokens[start : example.supervised.nonzero()[0][-1] + 1].tolist() for example in group]
    if len(answers) != (2 if method == "dpo" else 1):
        raise UserError(
            "data", "TRL cannot take a row that the template splits into several sequences", "use one-turn answers"
        )
    sides = ("chosen_ids", "rejected_ids") if method == "dpo" else ("completion_ids",)
    label = {"label": not group[0].side} if method == "kto" else {}
    return {"prompt_ids": group[0].tokens[:start].tolist(), **dict(zip(sides, answers, strict=True)), **label}
