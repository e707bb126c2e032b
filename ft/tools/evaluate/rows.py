"""Which rows are scored: those that no model in the comparison was trained on, up to the limit."""

from dataclasses import dataclass, replace

import numpy as np

from ft.engine.data.rows import Rows
from ft.engine.store.prompts import distinct, is_among
from ft.recipes.schema import Recipe
from ft.tools.evaluate.reading import ReadRows, read_rows
from ft.tools.options import EvalOptions
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Selection:
    """`indices` are those of the rows that are scored."""

    read: ReadRows
    indices: list[int]
    trained_rows: int = 0
    is_held_out: bool | None = True  # None if some of what was trained is not known
    is_limited: bool = False
    trained_turns: frozenset[tuple[str, int]] = frozenset()  # not asked: each one's place, and the answers before it

    @property
    def recipe(self) -> Recipe:
        return self.read.recipe

    @property
    def rows(self) -> Rows:
        return self.read.rows


def select_rows(trained: Trained, wanted: EvalOptions) -> Selection:
    read = read_rows(trained, wanted)
    return unseen(read, np.arange(len(read.rows)), seen_by(trained, read.rows, wanted), [trained], wanted.limit)


def seen_by(model: Trained, rows: Rows, wanted: EvalOptions) -> np.ndarray:
    """Among a run's own rows, those of a trained group count too, as they do while it trains."""
    is_trained = rows.trained_by(model.prompts)
    return is_trained if wanted.data else is_trained | is_among(rows.column("groups"), model.prompts.trained)


def unseen(
    read: ReadRows, indices: np.ndarray, is_trained: np.ndarray, models: list[Trained], limit: int | None
) -> Selection:
    """Those of `indices` that were not trained, or all if there is none."""
    selection = Selection(read, [], int(is_trained.sum()) + read.trained_rows)
    if is_trained.all():
        selection = replace(selection, is_held_out=False)
    else:
        indices = indices[~is_trained]
        selection = replace(selection, is_held_out=all(each.prompts.is_complete for each in models) or None)
    count = min(limit or len(indices), len(indices))
    # A share stands in file order, and files are often sorted by their answer.
    taken = np.arange(count) * len(indices) // count if read.is_share else np.arange(count)
    turns = frozenset() if is_trained.all() else _trained_turns(read.rows, indices[taken], models)
    return replace(selection, indices=indices[taken].tolist(), is_limited=count < len(indices), trained_turns=turns)


def _trained_turns(rows: Rows, indices: np.ndarray, models: list[Trained]) -> frozenset[tuple[str, int]]:
    """An unseen chat may begin as a trained one does."""
    turns = rows.earlier_turns()
    is_trained = is_among(turns.prompts, distinct(*(each.prompts.trained for each in models)))
    is_trained &= np.isin(turns.rows, indices)
    return frozenset(zip(map(rows.where, turns.rows[is_trained]), turns.numbers[is_trained].tolist(), strict=True))
