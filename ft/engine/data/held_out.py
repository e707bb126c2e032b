"""Divides rows into those to train and those to score, so that no trained prompt is scored."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ft.engine.data.read.record import Note
from ft.engine.data.rows import Rows
from ft.engine.data.split import NO_GROUP, History, RowDigests, held_out_rows
from ft.engine.store.prompts import PromptDigests, distinct, is_among
from ft.engine.store.spec import SplitBy
from ft.errors import UserError
from ft.recipes.schema import Recipe


class Division(NamedTuple):
    train: Rows
    eval: Rows | None
    prompts: PromptDigests  # of a model that is trained on `train`
    split_by: SplitBy
    trained_rows: int = 0  # of those that were given to evaluate on, the rows whose prompt is trained
    is_held_out: bool = False  # no row of `eval` is trained


@dataclass(frozen=True)
class Divider:
    recipe: Recipe
    history: History
    note: Note

    def __call__(self, train: Rows, evaluated: Rows | None) -> Division:
        """`evaluated` are the rows of `data.eval`'s own sources."""
        before = self.history.digests
        held_out = PromptDigests().held_out
        if isinstance(share := self.recipe.data.eval, float):
            train, evaluated = self._split(train, share)
            held_out = distinct(evaluated.column("prompts"))
        groups = train.column("groups")
        trained = [before.trained, train.column("prompts"), train.column("aliases"), groups[groups != NO_GROUP]]
        trained.append(train.earlier_turns().prompts)
        if evaluated:  # an earlier run may have known these only by their aliases
            trained.append(evaluated.column("prompts")[evaluated.trained_by(before)])
        division = Division(
            train, None, PromptDigests(distinct(*trained), held_out, before.is_complete), self.history.split_by
        )
        if not evaluated:
            return division
        division = self._with_unseen(division, evaluated)
        return division if len(held_out) or not division.is_held_out else self._with_scored(division)

    def _split(self, rows: Rows, share: float) -> tuple[Rows, Rows]:
        if name := self.recipe.data.group_by:
            self._check_groups(rows, name)
        digests = RowDigests(*map(rows.column, RowDigests._fields))
        is_held = held_out_rows(digests, share, self.recipe.train.seed, self.history)
        if not self.history.is_own and 0 < (seen := rows.trained_by(self.history.digests).sum()) < len(rows):
            self.note(f"A run under this one trained on {seen:,} of the {len(rows):,} rows. Those are not held out.")
        return rows.only(~is_held), rows.only(is_held)

    def _check_groups(self, rows: Rows, name: str) -> None:
        lacking = [part.source.path for part in rows.parts if (part.tokens.table["groups"] == NO_GROUP).all()]
        if len(lacking) == len(rows.parts):
            columns = "; ".join(rows.parts[0].report.mappings)
            raise UserError("data.group_by", f"no row has a value for `{name}`", f"name one of the columns: {columns}")
        for path in lacking:
            self.note(f"{path} has no `{name}`, so its rows are held out by their prompts alone.")

    def _with_unseen(self, division: Division, rows: Rows) -> Division:
        """Rows whose prompt or group is trained are left out, unless all are."""
        has_prompt = rows.trained_by(division.prompts)
        is_seen = has_prompt | is_among(rows.column("groups"), division.prompts.trained)
        division = division._replace(eval=rows, trained_rows=int(has_prompt.sum()))
        if not (count := int(is_seen.sum())):
            return division._replace(is_held_out=True)
        what = "prompt" if count == division.trained_rows else f"prompt or a `{self.recipe.data.group_by}`"
        where = "here or in a run under this one" if len(self.history.digests.trained) else "in this run"
        found = f"{count:,} of the {len(rows):,} rows to evaluate on have a {what} that is trained {where}"
        if count == len(rows) or division.split_by == "row":
            self.note(f"Warning: {found}. So the eval figures are not those of unseen rows.")
            return division
        self.note(f"{found}, and are left out of its scores.")
        return division._replace(eval=rows.only(~is_seen), is_held_out=True)

    def _with_scored(self, division: Division) -> Division:
        """Notes which rows of `data.eval`'s sources are scored: in a sweep, none that any trial is trained on."""
        rows = division.eval
        assert rows is not None
        if (
            self.history.scored is not None
            and (is_scored := is_among(rows.column("prompts"), self.history.scored)).any()
        ):
            rows = rows.only(is_scored)
        prompts = replace(division.prompts, held_out=distinct(rows.column("prompts")))
        return division._replace(eval=rows, prompts=prompts)
