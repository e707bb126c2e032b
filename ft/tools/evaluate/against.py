"""`--against`: the same rows for two models, each with its own tokenizer, template and system prompt."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ft.engine.core.events import Notice
from ft.engine.data.reread import settings_for
from ft.engine.data.rows import Part, Rows
from ft.engine.train.job import load_corpus
from ft.errors import UserError
from ft.recipes.schema import Recipe
from ft.tools.evaluate.reading import ReadRows, read_rows, with_data, with_system
from ft.tools.evaluate.rows import Selection, seen_by, unseen
from ft.tools.options import EvalOptions
from ft.tools.trained import Trained

_MISSING = -1


def select_for_both(owner: Trained, guest: Trained, wanted: EvalOptions) -> tuple[Selection, Selection]:
    """The rows are `owner`'s: it has held them out, or its recipe says how `--data` is read."""
    own = read_rows(owner, wanted)
    theirs = _read_for(guest, own, owner, wanted)
    places = _places(own.rows, theirs.rows)
    shared = np.flatnonzero(places != _MISSING)
    if len(shared) < len(places):
        _report_missing(own.rows, places, guest)
    # Each may have read the prompt from other columns, so each model's digests are held against both readings.
    is_trained = np.zeros(len(shared), bool)
    for model in (owner, guest):
        is_trained |= seen_by(model, own.rows, wanted)[shared] | seen_by(model, theirs.rows, wanted)[places[shared]]
    selection = unseen(own, shared, is_trained, [owner, guest], wanted.limit)
    return selection, replace(selection, read=theirs, indices=places[selection.indices].tolist())


def _read_for(guest: Trained, own: ReadRows, owner: Trained, wanted: EvalOptions) -> ReadRows:
    """All rows of the same sources. Those that it cannot take are left out."""

    def read(recipe: Recipe) -> ReadRows:
        return replace(own, recipe=recipe, rows=load_corpus(recipe, guest.base, lambda event: None).train)

    sources = [part.source for part in own.rows.parts]
    overflow = "drop" if own.recipe.data.overflow == "error" else own.recipe.data.overflow
    recipe = with_data(own.recipe, train=sources, bad_rows="skip", overflow=overflow, schema="off")
    recipe = _framed_for(guest, recipe.model_copy(update={"model": guest.spec.weights}), wanted)
    if prompt := _own_prompt(guest, owner):
        with suppress(UserError):  # these rows lack its columns
            return read(_with_prompt(recipe, prompt))
    try:
        return read(recipe)
    except UserError as error:
        problem = error.problems[0]
        cause = f"{guest.name} cannot take these rows ({problem.where}: {problem.cause})"
        raise UserError("--against", cause, "choose a model of the same kind") from None


def _framed_for(guest: Trained, recipe: Recipe, wanted: EvalOptions) -> Recipe:
    """A model that ft has trained is asked as it was trained. Any other is asked as the owner is."""
    if not (guest.run or len(guest.prompts.trained)):
        return recipe if guest.template else _for_each_source(recipe, chat="auto")
    task = guest.task
    recipe = _for_each_source(recipe, chat=task.is_chat and "auto")
    recipe = with_data(recipe, control_tokens=task.control_tokens)
    return with_system(recipe, task.system) if wanted.system is None else recipe


def _own_prompt(guest: Trained, owner: Trained) -> str | None:
    """The guest's column or pattern for prompts, if the owner has another."""
    ours, theirs = ([each["prompt"] for each in x.task.columns if "prompt" in each] for x in (owner, guest))
    return theirs[0] if ours and theirs and set(theirs).isdisjoint(ours) else None


def _with_prompt(recipe: Recipe, prompt: str) -> Recipe:
    sources = []
    for source in recipe.data.train:
        columns = settings_for(recipe.data, source).columns or {}
        sources.append(source.model_copy(update={"columns": {**columns, "prompt": prompt}}))
    return with_data(recipe, train=sources)


def _for_each_source(recipe: Recipe, **settings: Any) -> Recipe:
    return with_data(recipe, train=[each.model_copy(update=settings) for each in recipe.data.train])


def _places(own: Rows, theirs: Rows) -> np.ndarray:
    """For each of our rows, its index among theirs."""
    found = []
    for ours, other, start in zip(own.parts, theirs.parts, theirs.starts, strict=False):
        places = _places_in_source(ours, other)
        found.append(np.where(places == _MISSING, _MISSING, places + start))
    return np.concatenate(found)


def _places_in_source(ours: Part, theirs: Part) -> np.ndarray:
    """A record may give several rows, such as pairs or a document's pieces. It must give both models as many."""
    numbers = ours.tokens.table["numbers"]
    wanted = numbers[ours.rows]
    first, count = _spans(numbers, wanted)
    their_first, their_count = _spans(theirs.tokens.table["numbers"], wanted)
    places = np.where(count == their_count, their_first + ours.rows - first, _MISSING)
    is_cut_alike = ours.tokens.row_tokens[ours.rows] == theirs.tokens.row_tokens[places]
    return np.where(ours.tokens.table["is_piece"][ours.rows] & ~is_cut_alike, _MISSING, places)


def _spans(numbers: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = np.searchsorted(numbers, wanted)
    return first, np.searchsorted(numbers, wanted, side="right") - first


def _report_missing(rows: Rows, places: np.ndarray, guest: Trained) -> None:
    missing = np.flatnonzero(places == _MISSING)
    reason = f"they are too long for {guest.name}, or it cannot write them"
    if rows.column("is_piece")[missing[0]]:
        reason = f"they are pieces of a long text, which {guest.name} cuts at other places"
    if len(missing) == len(places):
        raise UserError("--against", f"no row can be compared: {reason}", "give shorter rows with `--data FILE`")
    example = rows.where(int(missing[0]))
    guest.report(Notice(f"{len(missing):,} rows are left out for both models, such as {example}: {reason}."))
