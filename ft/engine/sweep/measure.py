"""What a sweep judges its trials by. It has to mean the same for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from statistics import fmean
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.rows import Rows
from ft.engine.store.cache import digest
from ft.engine.store.identity import learned_keys
from ft.engine.train.job import Job
from ft.errors import UserError
from ft.recipes.load import recipe_values
from ft.recipes.methods import ANSWERS
from ft.recipes.schema import method_of

_APART = "sweep the other keys once for each of its values, and compare the winners with `ft eval`"
_OPTIMIZER_KEYS = "adam_"


@dataclass(frozen=True)
class Measure:
    """`figure` is a name in the metrics. With `per_row`, a loss for each token becomes one for each row."""

    figure: str
    is_held_out: bool
    per_row: bool = False

    def __str__(self) -> str:
        return f"{'eval' if self.is_held_out else 'training'} {self.figure}{' per row' * self.per_row}"

    def of_line(self, job: Job, line: dict[str, Any]) -> float:
        rows = job.corpus.eval if self.is_held_out else job.corpus.train
        assert rows is not None
        scale = float(rows.supervised.mean()) if self.per_row else 1.0
        return scale * line[f"eval_{self.figure}" if self.is_held_out else self.figure]

    def at_the_end(self, job: Job, lines: list[dict[str, Any]], shipped: int) -> float:
        """For the weights that a finished trial has shipped. Without held-out rows, over its last tenth."""
        if self.is_held_out:
            return self.of_line(job, [x for x in lines if "eval_loss" in x and x["step"] <= shipped][-1])
        steps = [line for line in lines if "loss" in line]
        return fmean(self.of_line(job, line) for line in steps[-max(1, len(steps) // 10) :])

    def cost(self, value: float) -> float:
        """The lower the better."""
        return value if self.figure == "loss" else -value


def choose_measure(jobs: Sequence[Job], report: Report, *, keep_all: bool) -> Measure:
    """The loss where that can be compared, or else the method's score. Refuses if neither can."""
    method, differing = method_of(jobs[0].recipe), _differing_keys(jobs)
    if "method" in differing:
        raise UserError("method", "no held-out figure means the same for two methods", _APART)
    is_held_out = _check_rows(jobs, report, keep_all=keep_all)
    of_loss = [key for key in differing if key.startswith((f"{method}.", "trl."))]
    if method.needs_rewards:
        if scoring := [key for key in of_loss if key.endswith((".rewards", ".environment"))]:
            raise UserError(scoring[0], "rewards cannot be compared between trials that are scored differently", _APART)
        return Measure(str(method.score), is_held_out)
    of_model = [key for key in differing if key.startswith("model.") and key != "model.dtype"]
    of_reference = [key for key in differing if key in of_model or key == "lora.start_from"]
    if method.score and (of_loss or of_reference):
        report(Notice(f"The loss depends on `{(of_loss + of_reference)[0]}`, so trials are judged by {method.score}."))
        return Measure(method.score, is_held_out)
    if of_loss:
        raise UserError(of_loss[0], "this changes what the loss measures, and there is no other figure", _APART)
    if method.rows is not ANSWERS or len({_learned_tokens(job) for job in jobs}) == 1:
        return Measure("loss", is_held_out)
    if of_data := [
        key for key in differing if key in ("data.train_on", "data.max_length", "data.overflow", "data.columns")
    ]:
        raise UserError(of_data[0], "this changes which text the loss is taken over", _APART)
    if of_model:
        report(
            Notice("The trials split the text into different tokens, so they are judged by the loss of a whole row.")
        )
    return Measure("loss", is_held_out, per_row=bool(of_model))


def unseen_by_all(jobs: Sequence[Job], report: Report) -> np.ndarray | None:
    """The prompts that no trial is trained on, if they leave out different rows of the same `data.eval` sources."""
    sources = jobs[0].recipe.data.eval
    if not isinstance(sources, list) or any(job.recipe.data.eval != sources for job in jobs):
        return None
    scored = [job.corpus.prompts.held_out for job in jobs]
    common = reduce(partial(np.intersect1d, assume_unique=True), scored)
    if not len(common) or all(len(each) == len(common) for each in scored):
        return None
    report(Notice(f"All trials are scored on the {len(common):,} prompts of `data.eval` that none of them trains on."))
    return common


def _differing_keys(jobs: Sequence[Job]) -> list[str]:
    every = []
    for job in jobs:
        values = recipe_values(job.recipe)
        trl = {f"trl.{name}": value for name, value in values["trl"].items() if not name.startswith(_OPTIMIZER_KEYS)}
        every.append(learned_keys(values) | trl | {"trl": None, "distill.teacher": job.recipe.distill.teacher})
    names = dict.fromkeys(name for keys in every for name in keys)
    return [name for name in names if any(keys.get(name) != every[0].get(name) for keys in every)]


def _check_rows(jobs: Sequence[Job], report: Report, *, keep_all: bool) -> bool:
    """Returns whether all have held-out rows."""
    if not all(job.corpus.eval for job in jobs):
        if not keep_all:
            raise UserError("data.eval", "a sweep judges its trials on held-out rows", "add `data.eval=0.1`, or a file")
        report(Notice("Warning: without `data.eval`, the best trial is only the one that fits its training rows best."))
        return False
    if len({_which_rows(job.corpus.eval) for job in jobs if job.corpus.eval}) > 1:
        cause = "the trials hold out different rows"
        if not keep_all:
            fix = "give one file to hold out; or add `--keep-all`, so that none is stopped because of its rows"
            raise UserError("data.eval", cause, fix)
        report(Notice(f"Warning: {cause}, so the best one may only have had the easiest."))
    return True


def _which_rows(rows: Rows) -> str:
    return digest([part.content for part in rows.parts], sorted(set(rows.numbers.tolist())))


def _learned_tokens(job: Job) -> str:
    """A digest of what the loss is taken over."""
    rows = job.corpus.eval or job.corpus.train
    first = (x for index in range(min(len(rows), 256)) for side in rows.sides(index) for x in side)
    return digest(int(rows.supervised.sum()), [example.tokens[example.supervised].tolist() for example in first])
