"""Reads the rows to evaluate on: those that the run held out, or other data as the run read its own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice
from ft.engine.core.task import Task
from ft.engine.data.read.inputs import DOCUMENTS
from ft.engine.data.reread import OWN_SETTINGS, settings_for
from ft.engine.data.rows import Rows
from ft.engine.store import given_rows
from ft.engine.train.history import corpus_of
from ft.engine.train.job import load_corpus
from ft.errors import Problem, UserError
from ft.recipes.methods import METHODS
from ft.recipes.schema import Recipe, Source
from ft.tools.options import EvalOptions
from ft.tools.trained import Trained

_TEXT_ROLES = ("text", "segments", "input_ids")
# These keys of `data` are about the rows that were trained.
_OF_OTHER_ROWS = {"marked_rows": "train", "row_weights": "ignore", "code_page": None, "schema": "off"}
_GIVE_DATA = "give rows that it was not trained on with `--data FILE`"
_GIVE_ANSWERS = "give the file the columns that the run was trained with; `ft predict` answers rows that have no answer"


@dataclass(frozen=True)
class ReadRows:
    recipe: Recipe  # the one that they were read with
    rows: Rows
    name: str  # for the files of a saved evaluation
    description: str
    identity: object = None  # of `--data`
    folder: str = ""  # the name of its folder
    is_share: bool = False
    trained_rows: int = 0  # that are already left out


def read_rows(trained: Trained, wanted: EvalOptions) -> ReadRows:
    source = wanted.data
    run = trained.run
    if not source and not (run and run.recipe.data.eval):
        cause = "this run held out no rows (it has no `data.eval`)" if run else "only a run has held-out rows"
        raise UserError(str(run.path) if run else trained.spec.weights.name, cause, _GIVE_DATA)
    recipe = run.recipe if run else recipe_to_read(trained, source)
    if wanted.system is not None:
        recipe = with_system(recipe, wanted.system or None)
    if not source:
        return _held_out(recipe, trained)
    if wanted.system is None and not recipe.data.system and trained.task.system:  # the run's rows had it themselves
        recipe = with_data(recipe, eval=recipe.data.eval, system=trained.task.system)
    if wanted.skip_bad_rows:
        overflow = "drop" if recipe.data.overflow == "error" else recipe.data.overflow
        recipe = with_data(recipe, eval=recipe.data.eval, bad_rows="skip", overflow=overflow)
    recipe, rows = _read_as_the_run_did(recipe, source, trained)
    path = Path(source.path)
    if given_rows.is_given(path):
        return ReadRows(recipe, rows, "rows", _described(source), rows.parts[0].content)
    name = path.stem.strip("*? ") or "data"
    return ReadRows(recipe, rows, name, _described(source), source.model_dump(), path.parent.name)


def _held_out(recipe: Recipe, trained: Trained) -> ReadRows:
    run = trained.run
    assert run is not None
    if isinstance(sources := recipe.data.eval, list):
        _require(sources)
        recipe = with_data(recipe, train=sources, marked_rows="train", row_weights="ignore")
        rows = load_corpus(recipe, trained.base, trained.report).train
        return ReadRows(recipe, rows, "held-out", ", ".join(map(_described, sources)))
    _require(recipe.data.train)
    corpus = corpus_of(run, trained.base, trained.report, recipe, trained.new_toolbox())
    if corpus.digest != run.record.get("data", corpus.digest):
        cause = "the data has changed since the run, so the rows that it held out cannot be found again"
        raise UserError(recipe.data.train[0].path, cause, f"restore the data, or {_GIVE_DATA}")
    assert corpus.eval is not None
    files = ", ".join(map(_described, recipe.data.train))
    left_out = corpus.trained_rows * corpus.is_held_out
    return ReadRows(recipe, corpus.eval, "held-out", files, is_share=True, trained_rows=left_out)


def _described(source: Source) -> str:
    """It may be published, so it names no folder."""
    path = Path(source.path)
    return "the data given in Python" if given_rows.is_given(path) else path.name


def recipe_to_read(trained: Trained, source: Source | None) -> Recipe:
    """A model that is not a run has no settings for its rows, so they are read as a new run on it would read them."""
    method = next(each for each in METHODS.values() if each.head == trained.base.head.name)
    return Recipe.model_validate({"model": trained.spec.weights, "method": method.name, "data": {"train": source}})


def _read_as_the_run_did(recipe: Recipe, source: Source, trained: Trained) -> tuple[Recipe, Rows]:
    """With the settings of the first of the run's sources whose columns the file has, or else with detected ones."""
    sources = [*(recipe.data.eval if isinstance(recipe.data.eval, list) else []), *recipe.data.train]
    settings = [settings_for(recipe.data, each).model_dump(include=set(OWN_SETTINGS)) for each in sources]
    settings = [own | {"max_rows": None} for own in settings]
    first: Problem | None = None
    for own in [*settings, settings[0] | {"columns": None}]:
        reading = with_data(recipe, train=[source], **_OF_OTHER_ROWS, **own)
        try:
            rows = load_corpus(reading, trained.base, trained.report).train
        except UserError as error:
            if "`data.columns` names" not in error.problems[0].cause and (own in settings or not first):
                raise UserError.of([_with_our_advice(each, trained) for each in error.problems]) from None
            first = first or error.problems[0]
        else:
            _refuse_rows_without_answers(rows, trained.task)
            if own not in settings:
                found = "; ".join(rows.parts[0].report.mappings)
                trained.report(Notice(f"{source.path} lacks the run's columns, so it is read as: {found}"))
            return reading, rows
    assert first is not None
    raise UserError(first.where, first.cause, _GIVE_ANSWERS)


def _refuse_rows_without_answers(rows: Rows, task: Task) -> None:
    """A table of questions alone reads as plain text, whose loss says nothing about a model that answers."""
    part = rows.parts[0]
    is_text = all(mapping.startswith("text <- ") for mapping in part.report.mappings)
    learned_answers = task.columns and not any(layout.keys() & _TEXT_ROLES for layout in task.columns)
    if is_text and learned_answers and any(each.kind not in DOCUMENTS for each in part.inputs):
        raise UserError(part.source.path, "these rows have no answers, and the run learned answers", _GIVE_ANSWERS)


def _with_our_advice(problem: Problem, trained: Trained) -> Problem:
    """The recipe's keys cannot be set here."""
    if not trained.run and ("data:" in problem.fix or "method:" in problem.fix):
        roles = trained.base.head.writes_text and "`prompt` and `completion`"
        return replace(problem, fix=f"give rows whose columns are {roles or '`prompt`, `chosen` and `rejected`'}")
    if problem.cause.startswith("no column gives"):
        return replace(problem, fix=_GIVE_ANSWERS)
    names_a_key = "`data.bad_rows" in problem.fix or "`data.overflow" in problem.fix
    return replace(problem, fix="fix the file, or add `--skip-bad-rows`") if names_a_key else problem


def with_system(recipe: Recipe, system: str | None) -> Recipe:
    def bare(sources: Any) -> Any:
        return [each.model_copy(update={"system": None}) for each in sources] if isinstance(sources, list) else sources

    return with_data(recipe, train=bare(recipe.data.train), eval=bare(recipe.data.eval), system=system)


def with_data(recipe: Recipe, **data: Any) -> Recipe:
    """The recipe with these keys of `data`, and with no `eval` unless that is among them."""
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"eval": None, **data})})


def _require(sources: list[Source]) -> None:
    for path in (each.path for each in sources):
        if Path(path).is_absolute() and not Path(path).exists() and not set(path) & set("*?["):
            raise UserError(path, "the run's data is gone", f"put it back, or {_GIVE_DATA}")
