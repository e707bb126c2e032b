"""`ft check`: what a run would learn from, with no weights loaded."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.data.rows import Rows
from ft.engine.store.atomic import partial_path
from ft.engine.train.job import Job, Survey
from ft.errors import UserError
from ft.recipes.methods import ANSWERS
from ft.recipes.schema import Recipe, method_of
from ft.tools.outputs import refuse_among_inputs, refuse_taken

_SAMPLED_STEPS = 100
_HISTOGRAM_BINS = 8
_DUMP_START = re.compile(rb'{"row": \d+, "input_ids": \[')


def summarise(job: Job) -> dict[str, Any]:
    return {
        **summarise_data(job),
        "fits": True,
        "targets": job.targets,
        "savings": _savings(job),
        "plan": job.provisional_plan.as_json(),
        "memory": {**job.provisional_plan.memory.as_json(), "limit_bytes": job.planner.memory.limit},
    }


def summarise_data(job: Job | Survey) -> dict[str, Any]:
    train, held_out = job.corpus.train, job.corpus.eval
    has_own_eval = isinstance(job.recipe.data.eval, list)
    return {
        "sources": [_source(part) for part in (job.corpus.parts if has_own_eval else train.parts)],
        "train": _statistics(train),
        "eval": held_out and _statistics(held_out),
        "rows_in_train_and_eval": job.corpus.trained_rows,
        "steps": len(job.schedule),
        "schema": job.base.task.schema,
    }


def _source(part: Any) -> dict[str, Any]:
    report = {name: value for name, value in asdict(part.report).items() if name not in ("uses_template", "traits")}
    return {"path": part.source.path, "files": len(part.inputs), "weight": part.source.weight, **report}


def _statistics(rows: Rows) -> dict[str, Any]:
    lengths = rows.longest
    width = -(-(int(lengths.max()) - int(lengths.min()) + 1) // _HISTOGRAM_BINS)
    counts = np.bincount((lengths - lengths.min()) // width).tolist()
    starts = range(int(lengths.min()), int(lengths.max()) + 1, width)
    return {
        "rows": len(rows),
        "tokens": int(rows.tokens.sum()),
        "supervised_tokens": int(rows.supervised.sum()),
        "duplicate_rows": len(rows) - len(np.unique(rows.column("digests"))),
        "lengths": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "histogram": [
            {"from": start, "to": start + width - 1, "rows": count} for start, count in zip(starts, counts, strict=True)
        ],
    }


def _savings(job: Job) -> dict[str, int]:
    """The tokens that the first steps compute as one rectangle each, end to end, and as planned."""
    counts = {"steps": 0, "padded": 0, "padding_free": 0, "planned": 0}
    for step in itertools.islice(job.schedule, _SAMPLED_STEPS):
        counts["steps"] += 1
        counts["padded"] += len(step.examples) * max(map(len, step.examples))
        counts["padding_free"] += step.tokens
        counts["planned"] += sum(batch.computed_tokens for batch in micro_batches(step, job.provisional_plan.route))
    return counts


def show_rows(job: Survey, count: int) -> Iterator[dict[str, Any]]:
    """The first rows' sequences, each as runs of text that are supervised or not."""
    rows = job.corpus.train
    sides = method_of(job.recipe).rows.sides
    media = job.base.media
    for index in range(min(count, len(rows))):
        for examples in rows.sides(index):
            for example in examples:
                yield {
                    "where": rows.where(index),
                    "side": sides[example.side] if sides else None,
                    "tokens": len(example),
                    "parts": _runs(job.base.tokenizer, _as_the_model_gets_it(job, example)),
                    "attachments": [
                        {"name": x.attachment.name, "size": media.size_of(x), "tokens": x.footprint.tokens}
                        for x in media.entries_in([example.tokens])
                    ],
                }


def _as_the_model_gets_it(job: Survey, example: Example) -> Example:
    return replace(example, tokens=job.base.media.model_ids(example.tokens))


def _runs(tokenizer: Any, example: Example) -> list[dict[str, Any]]:
    ends = [*(np.flatnonzero(np.diff(example.supervised)) + 1).tolist(), len(example)]
    runs, shown = [], 0
    for end in ends:
        # Decoded from the start, because a tokenizer may drop the space before a lone piece.
        text = tokenizer.decode(example.tokens[:end].tolist(), clean_up_tokenization_spaces=False)
        runs.append({"text": text[shown:], "supervised": bool(example.supervised[end - 1])})
        shown = len(text)
    return runs


def check_dump_path(path: Path, recipe: Recipe, *, overwrite: bool) -> None:
    if method_of(recipe).rows is not ANSWERS:
        cause = f"it writes SFT sequences, and the method is `{recipe.method}`"
        raise UserError("--dump", cause, "use `--show` instead")
    held_out = recipe.data.eval if isinstance(recipe.data.eval, list) else []
    refuse_among_inputs(path, [*recipe.data.train, *held_out], "--dump")
    refuse_taken(path, "--dump", overwrite=overwrite, is_own=_is_empty_or_dump)


def _is_empty_or_dump(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(64)
    return not head or bool(_DUMP_START.match(head))


def dump_rows(job: Survey, path: Path) -> None:
    rows = job.corpus.train
    target = path if path.exists() and not path.is_file() else partial_path(path)
    try:
        with target.open("w", encoding="utf-8") as file:
            for number, sides in zip(rows.numbers.tolist(), rows, strict=True):
                for example in (_as_the_model_gets_it(job, each) for each in sides[0]):
                    line = {"row": number, "input_ids": example.tokens.tolist(), "labels": example.labels}
                    file.write(json.dumps(line) + "\n")
        if target != path:
            target.replace(path)
    except OSError as error:
        cause = f"cannot write {path}: {error.strerror}"
        raise UserError("--dump", cause, "name a file in a folder that exists") from None
