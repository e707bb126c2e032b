"""The rows to evaluate on: those that the run held out, or other data read as the run read its own."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.corpus import Rows
from ft.engine.data.read.inputs import find_inputs
from ft.engine.data.reread import OWN_SETTINGS, reread, settings_for
from ft.engine.model.base import Base
from ft.engine.store.run import StoredRun
from ft.engine.train.job import load_corpus
from ft.errors import Problem, UserError
from ft.recipes.schema import Recipe, Source
from ft.tools.stored import given_source
from ft.tools.trained import Trained

_GIVE_DATA = "give rows that it was not trained on with `--data FILE`"
_GIVE_ANSWERS = "give the file the columns that the run was trained with; `ft predict` answers rows that have no answer"


@dataclass(frozen=True)
class Selection:
    """`recipe` is the one that the rows were read with."""

    recipe: Recipe
    rows: Rows
    indices: list[int]
    name: str
    description: str


@dataclass(frozen=True)
class Wanted:
    data: str | None
    limit: int | None
    skip_bad_rows: bool
    system: str | None = None  # in place of the run's; an empty one is none


def _given_source(run: StoredRun, data: str | None) -> Source | None:
    if data is None:
        if run.recipe.data.eval is None:
            raise UserError(str(run.path), "this run held out no rows (it has no `data.eval`)", _GIVE_DATA)
        return None
    return given_source(data)


def select_rows(run: StoredRun, trained: Trained, wanted: Wanted) -> Selection:
    source, recipe, is_share = _given_source(run, wanted.data), run.recipe, False
    base, report = trained.base, trained.report
    if wanted.system is not None:
        recipe = _with_system(recipe, wanted.system or None)
    elif source and not recipe.data.system and trained.task.system:  # the run's rows had it themselves
        recipe = _reading(recipe, eval=recipe.data.eval, system=trained.task.system)
    if source:
        if wanted.skip_bad_rows:
            overflow = "drop" if recipe.data.overflow == "error" else recipe.data.overflow
            recipe = _reading(recipe, eval=recipe.data.eval, bad_rows="skip", overflow=overflow)
        recipe, rows = _read_as_the_run_did(recipe, source, base, report)
        name, description = Path(source.path).name.partition(".")[0].strip("*? ") or "data", Path(source.path).name
    elif isinstance(recipe.data.eval, list):
        _require(recipe.data.eval)
        rows = load_corpus(_reading(recipe, train=recipe.data.eval), base, report).train
        name, description = "held-out", ", ".join(Path(each.path).name for each in recipe.data.eval)
    else:
        _require(recipe.data.train)
        corpus = load_corpus(recipe, base, report)
        if corpus.digest != run.record.get("data", corpus.digest):
            cause = "the data has changed since the run, so the rows that it held out cannot be found again"
            raise UserError(recipe.data.train[0].path, cause, f"restore the data, or {_GIVE_DATA}")
        assert corpus.eval is not None
        files = ", ".join(Path(each.path).name for each in recipe.data.train)
        rows, name, description, is_share = corpus.eval, "held-out", f"{files} (held out)", True
    count = min(wanted.limit or len(rows), len(rows))
    # A share stands in file order, and files are often sorted by their answer.
    indices = (np.arange(count) * len(rows) // count if is_share else np.arange(count)).tolist()
    return Selection(recipe, rows, indices, name if count == len(rows) else f"{name}-{count}", description)


def _read_as_the_run_did(recipe: Recipe, source: Source, base: Base, report: Report) -> tuple[Recipe, Rows]:
    """With the settings of the first of the run's sources whose columns the file has, or else with detected ones."""
    sources = [*(recipe.data.eval if isinstance(recipe.data.eval, list) else []), *recipe.data.train]
    settings = [settings_for(recipe.data, each).model_dump(include=set(OWN_SETTINGS)) for each in sources]
    settings = [own | {"max_rows": None} for own in settings]
    first: Problem | None = None
    for own in [*settings, settings[0] | {"columns": None}]:
        reading = _reading(recipe, train=[source], **own)
        try:
            rows = load_corpus(reading, base, report).train
        except UserError as error:
            if "`data.columns` names" not in error.problems[0].cause and (own in settings or not first):
                raise UserError.of(list(map(_with_our_advice, error.problems))) from None
            first = first or error.problems[0]
        else:
            _refuse_rows_without_answers(recipe, rows, base)
            if own not in settings:
                found = "; ".join(rows.parts[0].report.mappings)
                report(Notice(f"{source.path} lacks the run's columns, so it is read as: {found}"))
            return reading, rows
    assert first is not None
    raise UserError(first.where, first.cause, _GIVE_ANSWERS)


def _refuse_rows_without_answers(recipe: Recipe, rows: Rows, base: Base) -> None:
    """A table of questions alone reads as plain text, whose loss says nothing about a model that answers."""
    part, has_template = rows.parts[0], bool(base.tokenizer.chat_template)
    is_text = all(mapping.startswith("text <- ") for mapping in part.report.mappings)
    if is_text and any(each.kind != "document" for each in part.inputs) and not _learned_text(recipe, has_template):
        raise UserError(part.source.path, "these rows have no answers, and the run learned answers", _GIVE_ANSWERS)


def _learned_text(recipe: Recipe, has_template: bool) -> bool:
    """Whether some source begins with plain text. If one is gone, only the columns that it named can tell."""
    for source in recipe.data.train:
        try:
            rows = islice(reread(recipe, find_inputs(source, lambda note: None), has_template=has_template), 100)
            is_text = any(not row.has_prompt for _, row in rows)
        except UserError:
            columns = settings_for(recipe.data, source).columns
            is_text = not columns or "text" in columns
        if is_text:
            return True
    return False


def _with_our_advice(problem: Problem) -> Problem:
    """The recipe's keys cannot be set here."""
    if problem.cause.startswith("no column gives"):
        return replace(problem, fix=_GIVE_ANSWERS)
    names_a_key = "`data.bad_rows" in problem.fix or "`data.overflow" in problem.fix
    return replace(problem, fix="fix the file, or add `--skip-bad-rows`") if names_a_key else problem


def _with_system(recipe: Recipe, system: str | None) -> Recipe:
    def bare(sources: Any) -> Any:
        return [each.model_copy(update={"system": None}) for each in sources] if isinstance(sources, list) else sources

    return _reading(recipe, train=bare(recipe.data.train), eval=bare(recipe.data.eval), system=system)


def _reading(recipe: Recipe, **data: Any) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"eval": None, **data})})


def _require(sources: list[Source]) -> None:
    for path in (each.path for each in sources):
        if Path(path).is_absolute() and not Path(path).exists() and not set(path) & set("*?["):
            raise UserError(path, "the run's data is gone", f"put it back, or {_GIVE_DATA}")
