"""`ft predict` with a reward model: a score for each answer, or a margin for each pair."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice
from ft.engine.core.example import Example
from ft.engine.data.columns import Columns, map_columns
from ft.engine.data.formats import Document, Row, Sample
from ft.engine.data.names import SYNONYMS, fold
from ft.engine.data.read.record import BadRow
from ft.engine.methods.rewards.reward_model import scored_example
from ft.engine.model.model import Model
from ft.engine.model.score import totals
from ft.recipes.methods import ANSWERS, PAIRS, usual_method
from ft.tools.predict.progress import Prediction
from ft.tools.predict.rows import Asked, PromptReader

_ROWS_AT_ONCE = 64
_GIVEN_ROLES = ("prompt", "messages", "images", *PAIRS.sides)
_PAIRS_NOTE = "These rows are pairs, so `prediction` is the chosen side's score less the rejected side's."


class ScoredReader(PromptReader):
    """Reads rows that hold their answer."""

    def predictions(self, model: Model, asked: Iterable[Asked]) -> Iterator[Prediction]:
        asked = iter(asked)
        while batch := list(islice(asked, _ROWS_AT_ONCE)):
            sides = [list(map(self._encode, each.row.samples[:2])) if each.row else [] for each in batch]
            scores = iter(totals(model, [example for own in sides for example in own]))
            for own in ([next(scores) for _ in each] for each in sides):
                if len(own) == 2:
                    yield own[0] - own[1], (1 + math.tanh((own[0] - own[1]) / 2)) / 2
                else:
                    yield own[0] if own else None, None

    def _encode(self, sample: Sample) -> Example:
        return scored_example(self.renderer, self.trained.base, sample)

    def _read(self, fields: dict[str, Any], folder: Path) -> Row:
        columns = self._columns(fields)
        return self._format(usual_method(PAIRS if "chosen" in columns.roles else ANSWERS)).read(fields, columns, folder)

    def _tokens(self, row: Row) -> np.ndarray:
        if not row.has_prompt and not isinstance(row.samples[0], Document):
            raise BadRow("the row is not text", "give a prompt and its answer, or a conversation")
        return max((self._encode(each).tokens for each in row.samples[:2]), key=len)

    def _find_columns(self, fields: dict[str, Any]) -> Columns:
        """As a pair if it can be one. Else the answer may also stand in the column of the run's chosen side."""
        path = self.table.inputs[0].name
        finder = self.prompt_columns
        own = [{role: x for role, x in each.items() if role in _GIVEN_ROLES} for each in finder.task.columns]
        prompts = [{role: x for role, x in each.items() if role not in PAIRS.sides} for each in own]
        # Names are detected only if the run had no column for its prompts, or where a name is its role's own.
        prompts += [{role: role} for role in ("prompt", "messages")] if own and all(prompts) else [{}]
        for given in [*own, *prompts]:
            with suppress(BadRow):
                columns = map_columns(fields, given, usual_method(PAIRS), path)
                self.report(Notice(_PAIRS_NOTE))
                return finder.with_own_additions(fields, columns)
        chosen = [each["chosen"] for each in own if "chosen" in each]
        chosen += [name for name in fields if fold(name) in SYNONYMS["chosen"]]
        # A verdict beside the answer is no reason to refuse the row.
        plain = {name: value for name, value in fields.items() if fold(name) not in SYNONYMS["label"]}
        for prompt in prompts:
            for answer in [{}, *({"completion": name} for name in chosen)]:
                with suppress(BadRow):
                    columns = map_columns(plain, prompt | answer, usual_method(ANSWERS), path)
                    return finder.with_own_additions(plain, columns)
        cause = f"no columns give a prompt and its answer; the columns are: {', '.join(fields)}"
        raise BadRow(cause, "name them `prompt` and `completion`, or give whole conversations as `messages`")
