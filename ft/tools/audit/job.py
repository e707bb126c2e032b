"""`ft audit`: a run's training rows, with the likeliest wrong answer first."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ft.engine.core.events import Notice, Report
from ft.engine.data.columns import named_in
from ft.engine.data.corpus import Rows
from ft.engine.data.reread import settings_for
from ft.engine.device.memory import is_out_of_memory
from ft.engine.store.run import StoredRun
from ft.engine.train.history import corpus_of
from ft.errors import RunError, UserError
from ft.recipes.methods import PAIRS, RATED
from ft.recipes.schema import Recipe, method_of
from ft.tools.audit.exchanges import exchanges_of
from ft.tools.audit.suspects import Suspect, among_free_answers, among_labels, among_pairs, among_ratings
from ft.tools.table.output import write_table
from ft.tools.table.read import read_table
from ft.tools.table.table import Extended
from ft.tools.trained import Trained

_ADDED = {"suspicion": float, "suggested": str}


@dataclass(frozen=True)
class Audit:
    count: int
    suspicious: int  # rows whose suspicion is over a half
    added: list[str]  # the names of the new columns
    rows: list[dict[str, Any]]  # if they were not written to a file


def audit(run: StoredRun, out: Path | None, report: Report) -> Audit:
    trained = Trained.open(run, report)
    rows = corpus_of(run, trained.base, report, _learning_only_answers(run.recipe)).train
    inputs = [each for part in rows.parts for each in part.inputs]
    wanted = frozenset().union(*(named_in(settings_for(run.recipe.data, x.source).columns) for x in rows.parts))
    with read_table(inputs, wanted, lambda note: None, out) as table:
        if table.digests != [digest for part in rows.parts for digest in part.content]:
            raise UserError(inputs[0].source.path, "the data changed while it was read", "try again once it is saved")
        places = {where: place for place, (where, _, _) in enumerate(table.records())}
        worst: dict[int, Suspect] = {}  # a row of the file may hold several answers
        for suspect in sorted(_suspects(trained, run, rows), key=lambda each: -each.log_odds):
            worst.setdefault(places[rows.where(suspect.row)], suspect)
        suspicions = torch.tensor([each.log_odds for each in worst.values()]).sigmoid().tolist()
        values = [(round(x, 4), each.suggested) for x, each in zip(suspicions, worst.values(), strict=True)]
        suspicious = sum(each > 0.5 for each in suspicions)
        if out:
            return Audit(len(values), suspicious, write_table(table, out, _ADDED, values, list(worst)), [])
        extended = Extended(table, _ADDED, values, list(worst))
        return Audit(len(values), suspicious, list(extended.added_kinds), list(extended.objects()))


def _suspects(trained: Trained, run: StoredRun, rows: Rows) -> list[Suspect]:
    try:
        return _suspects_by_kind(trained, run, rows)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("The device ran out of memory. Free some, and try again.") from None


def _suspects_by_kind(trained: Trained, run: StoredRun, rows: Rows) -> list[Suspect]:
    kind = method_of(run.recipe).rows
    if kind is PAIRS:
        return among_pairs(trained, rows, kind.sides)
    exchanges = exchanges_of(rows)
    if not exchanges:
        fix = "audit a run whose rows have prompts and answers"
        raise UserError(str(run.path), "its rows are plain text, so they have no answers that could be wrong", fix)
    if plain := len(rows) - len({each.row for each in exchanges}):
        trained.report(Notice(f"{plain:,} rows are plain text, with no answer to judge, and are left out."))
    if kind is RATED:
        return among_ratings(trained, exchanges, kind.sides)
    return (among_labels if trained.task.choices else among_free_answers)(trained, exchanges)


def _learning_only_answers(recipe: Recipe) -> Recipe:
    """Under `train_on: all`, the tokens would not show where an answer begins."""

    def narrowed(block: Any) -> Any:
        return block.model_copy(update={"train_on": "assistant"}) if block.train_on == "all" else block

    data = narrowed(recipe.data).model_copy(update={"train": list(map(narrowed, recipe.data.train))})
    return recipe.model_copy(update={"data": data})
