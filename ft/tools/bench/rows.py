"""The rows of the benchmark's steps, in the form that each of TRL's trainers takes."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.batch import Group, Step
from ft.engine.core.events import Notice, Report
from ft.engine.data.encode import Encoder
from ft.engine.data.media import Media
from ft.engine.train.job import Job
from ft.errors import UserError
from ft.recipes.methods import ANSWERS, PAIRS, RATED, MethodSpec
from ft.recipes.schema import Recipe, Source, method_of


def even_steps(job: Job, folder: Path, report: Report) -> tuple[Recipe, list[Step]]:
    """TRL takes the same number of samples in every step. Where SFT's differ, both sides get them regrouped."""
    recipe, steps = job.recipe, list(job.schedule)
    for key, is_set in {"train.retain": recipe.train.retain, "grpo.skip_idle": recipe.grpo.skip_idle}.items():
        if is_set:
            raise UserError(key, "TRL has nothing like this, so the two would not take the same steps", "remove it")
    if (media := job.base.media) and (
        method_of(recipe).rows is not ANSWERS or len({len(x.examples) for x in steps}) > 1
    ):
        fix = "use `method: sft` and `train.batch_size`, with enough rows to fill every step"
        raise UserError(
            "data", f"with {media.kinds[0]}, ft is timed beside TRL only on SFT with steps of one size", fix
        )
    if method_of(recipe).rows is not ANSWERS:
        if len({len(step.groups) for step in steps}) > 1 or (
            method_of(recipe).rows is RATED and len(steps[0].groups) < 2
        ):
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


def peer_rows(job: Job, steps: list[Step], folder: Path) -> dict[str, list[Any]]:
    """By column. They are tokenized, and sorted within each step so that TRL pads as little as it can."""
    if job.code.toolbox:  # TRL adds the tools itself, and resets an environment with the columns
        originals = [row.original for step in steps for row in step.rows]
        columns = {name: [x["columns"].get(name) for x in originals] for x in originals for name in x["columns"]}
        own = {"prompt": [each["chat"] for each in originals], "original": list(map(json.dumps, originals))}
        return (columns if job.code.toolbox.has_environments else {}) | own
    if method_of(job.recipe).generates:
        tokenizer = job.base.tokenizer
        opening = Encoder(tokenizer).opening_ids  # TRL tokenizes these itself, and adds any BOS again
        prompts = [example.tokens.tolist() for step in steps for example in step.examples]
        texts = [tokenizer.decode(ids[len(opening) :] if ids[: len(opening)] == opening else ids) for ids in prompts]
        return {"prompt": texts, "original": [json.dumps(row.original) for step in steps for row in step.rows]}
    groups = [group for step in steps for group in sorted(step.groups, key=lambda group: max(map(len, group)))]
    rows = [_row(method_of(job.recipe), group) for group in groups]
    if media := job.base.media:
        rows = [row | _with_files(media, group[0].tokens, folder) for row, group in zip(rows, groups, strict=True)]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _with_files(media: Media, tokens: np.ndarray, folder: Path) -> dict[str, Any]:
    files = [(folder / entry.digest, entry.attachment) for entry in media.entries_in([tokens])]
    for file, attachment in files:
        file.write_bytes(attachment.read())
    return {"input_ids": media.model_ids(tokens).tolist(), "files": [str(file) for file, _ in files]}


def _row(method: MethodSpec, group: Group) -> dict[str, Any]:
    if not method.writes_text:
        return {"chosen_ids": group[0].tokens.tolist(), "rejected_ids": group[1].tokens.tolist()}
    if (kind := method.rows) is ANSWERS:
        return {"input_ids": group[0].tokens.tolist(), "labels": group[0].labels}
    start = min(int(example.supervised.argmax()) for example in group)
    answers = [example.tokens[start : example.supervised.nonzero()[0][-1] + 1].tolist() for example in group]
    if len(answers) != (2 if kind is PAIRS else 1):
        cause = "TRL cannot take a row that the template splits into several sequences"
        raise UserError("data", cause, "use one-turn answers")
    sides = ("chosen_ids", "rejected_ids") if kind is PAIRS else ("completion_ids",)
    label = {"label": not group[0].side} if kind is RATED else {}
    return {"prompt_ids": group[0].tokens[:start].tolist(), **dict(zip(sides, answers, strict=True)), **label}
