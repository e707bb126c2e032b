"""From what each model did on the rows to the summary's figures, their intervals, and the differences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ft.engine.methods.method import Likelihoods, Method, method_class
from ft.recipes.methods import PAIRS
from ft.recipes.schema import Recipe, method_of
from ft.tools.evaluate.answers import Answer
from ft.tools.evaluate.drift import Drift
from ft.tools.evaluate.intervals import Z, differs_in_hits, middle_of, resampled, row_worth, share_interval
from ft.tools.evaluate.labels import describe_labels, macro_f1
from ft.tools.evaluate.marks import Marks, mean_marks
from ft.tools.evaluate.shown import DRIFT, FIELD, REWARD


@dataclass(frozen=True)
class Repeats:
    """A number for the prompt of each row, and of each question. None if all differ."""

    rows: np.ndarray | None = None
    questions: np.ndarray | None = None

    def of_rows(self, count: int) -> np.ndarray:
        return np.arange(count) if self.rows is None else self.rows

    def of_questions(self, count: int) -> np.ndarray:
        return np.arange(count) if self.questions is None else self.questions


@dataclass(frozen=True)
class Hits:
    """A figure that is 0 or 1 for each row or answer."""

    values: list[bool]
    prompts: np.ndarray

    @property
    def interval(self) -> tuple[float, float]:
        worth = row_worth(self.prompts)
        return share_interval(worth * sum(self.values), worth * len(self.values))


@dataclass(frozen=True)
class Outcome:
    """What one model did. For a classification, `labels` has each question's chosen label and its confidence."""

    likelihoods: Likelihoods | None = None
    answers: list[Answer] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    labels: list[tuple[str, float | None]] = field(default_factory=list)
    # Scores of all rows together, from the harness or a metric, each with its standard error.
    tasks: Mapping[str, tuple[float, float | None]] = field(default_factory=dict)
    samples: list[list[tuple[Answer, Marks]]] = field(default_factory=list)  # of each question
    repeats: Repeats = field(default_factory=Repeats)
    drift: Drift | None = None


@dataclass(frozen=True)
class Scores:
    values: dict[str, float | None]
    draws: dict[str, np.ndarray]  # of each figure, on resampled rows
    hits: dict[str, Hits]
    tasks: Mapping[str, tuple[float, float | None]]

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        found = {name: middle_of(draws) for name, draws in self.draws.items()}
        found |= {name: hits.interval for name, hits in self.hits.items()}
        if self.values.get("macro_f1") in (0, 1):  # resampling finds no spread there, and the accuracy is the same
            found["macro_f1"] = found["label_accuracy"]
        return found | {
            name: (x - Z * error, x + Z * error) for name, (x, error) in self.tasks.items() if error is not None
        }


def all_figures(recipe: Recipe | None, outcomes: dict[str, Outcome], truths: list[str]) -> dict[str, Any]:
    """Each side's figures and intervals, and how it differs from the side before it."""
    # The draws are paired, even if the models read their prompts from other columns.
    outcomes = {side: replace(own, repeats=outcomes["tuned"].repeats) for side, own in outcomes.items()}
    scores = {side: score_outcome(recipe, own, outcomes.get("base", own), truths) for side, own in outcomes.items()}
    counts_differ = bool(recipe and _count_other_tokens(recipe, outcomes))
    if counts_differ:
        scores = {side: _with_row_loss(scores[side], own) for side, own in outcomes.items()}
    figures: dict[str, Any] = {side: _with_nested_fields(own.values) for side, own in scores.items()}
    figures["intervals"] = {side: own.intervals for side, own in scores.items()}
    figures["differences"] = {new: differences(scores[new], scores[old]) for old, new in pairwise(scores)}
    if counts_differ:
        figures["differences"]["tuned"].pop("loss", None)
    figures["labels"] = {side: label_figures(own, truths) for side, own in outcomes.items() if own.labels} or None
    return figures


def between_equals(figures: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The differences under `--against`. A loss that is relative to the other model rises with any disagreement, so
    each of two equally good models would be the worse. Their margin only changes its sign when they change places."""
    found = figures["differences"]["tuned"]
    if (margin := figures["tuned"].get("margin")) is None:
        return found
    interval = figures["intervals"]["tuned"].get("margin")
    of_margin = {"difference": margin, "interval": interval, "is_clear": _excludes_zero(interval)}
    return {"margin": of_margin} | {name: each for name, each in found.items() if name != "loss"}


def pair_changes(recipe: Recipe, new: Outcome, old: Outcome) -> list[int]:
    """For each pair, 1 if only the new model puts its chosen side first, and -1 if only the old one does."""
    if method_of(recipe).rows is not PAIRS or not (new.likelihoods and old.likelihoods):
        return []
    now, before = ((each.sums[:, 0] > each.sums[:, 1]).int() for each in (new.likelihoods, old.likelihoods))
    return (now - before).tolist()


def score_outcome(recipe: Recipe | None, own: Outcome, base: Outcome, truths: list[str]) -> Scores:
    values: dict[str, float | None] = {"loss": None, "exact_match": None}
    draws: dict[str, np.ndarray] = {}
    base = base if base.likelihoods else own  # a remote model has none
    if recipe and own.likelihoods and base.likelihoods:
        evaluate, ours, theirs = method_class(recipe.method).evaluate, own.likelihoods, base.likelihoods

        def on_rows(rows: np.ndarray) -> dict[str, float | None]:
            drawn = _of_rows(ours, rows)
            return evaluate(recipe, drawn, drawn if own is base else _of_rows(theirs, rows))

        values |= evaluate(recipe, ours, theirs)
        draws = resampled(on_rows, own.repeats.of_rows(len(ours.sums)))
    if recipe and method_of(recipe).needs_rewards:
        values[REWARD] = None
    values |= (means := mean_marks(own.marks))
    marked = {name: np.array([each[name] for each in own.marks if name in each]) for name in means}
    asked = own.repeats.of_questions(len(own.marks))
    prompts = {name: asked[[name in each for each in own.marks]] for name in means}
    for name, column in marked.items():
        draws |= resampled(lambda rows, name=name, column=column: {name: column[rows].mean()}, prompts[name])  # type: ignore[misc]
    if own.labels:
        numbers = np.unique([*truths, *(label for label, _ in own.labels)], return_inverse=True)[1].reshape(2, -1)
        values["macro_f1"] = macro_f1(*numbers)
        draws |= resampled(
            lambda rows: {"macro_f1": macro_f1(*numbers[:, rows])}, own.repeats.of_questions(len(truths))
        )
    values[DRIFT] = None
    if drift := own.drift:
        values[DRIFT] = drift.of_rows()
        draws |= resampled(lambda rows: {DRIFT: drift.of_rows(rows)}, np.arange(len(drift.sums)))
    values |= {name: value for name, (value, _) in own.tasks.items()}
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}
    hits = {
        name: Hits(x.astype(bool).tolist(), prompts[name]) for name, x in marked.items() if np.isin(x, (0, 1)).all()
    }
    for name in (
        name for name in finite.keys() - marked.keys() if name.endswith("_accuracy") and finite[name] in (0, 1)
    ):
        assert own.likelihoods is not None
        pairs = len(own.likelihoods.sums)  # among which resampling finds no spread
        hits[name] = Hits([bool(finite[name])] * pairs, own.repeats.of_rows(pairs))
    return Scores(finite, draws, hits, own.tasks)


def differences(new: Scores, old: Scores) -> dict[str, dict[str, Any]]:
    """For each figure that both have: how much it rose, and whether the rows show that it changed at all."""
    found = {}
    for name, value in new.values.items():
        if value is None or (before := old.values.get(name)) is None:
            continue
        is_drawn = name in new.draws and len(new.draws[name]) == len(old.draws.get(name, ()))
        interval = middle_of(new.draws[name] - old.draws[name]) if is_drawn else None
        if (
            name in new.tasks
            and name in old.tasks
            and (errors := [x for x in (new.tasks[name][1], old.tasks[name][1]) if x is not None])
        ):
            interval = value - before - Z * math.hypot(*errors), value - before + Z * math.hypot(*errors)
        is_clear = _excludes_zero(interval)
        if (now := new.hits.get(name)) and (then := old.hits.get(name)) and len(now.values) == len(then.values):
            is_clear = differs_in_hits(now.values, then.values, now.prompts)
        found[name] = {"difference": value - before, "interval": interval, "is_clear": is_clear}
    return found


def label_figures(outcome: Outcome, truths: list[str]) -> dict[str, Any]:
    chosen, confidences = zip(*outcome.labels, strict=True)
    return describe_labels(truths, chosen, confidences, row_worth(outcome.repeats.of_questions(len(truths))))


def _excludes_zero(interval: tuple[float, float] | None) -> bool:
    return bool(interval and (interval[0] > 0 or interval[1] < 0))


def _with_nested_fields(values: dict[str, float | None]) -> dict[str, Any]:
    fields = {name.removeprefix(FIELD): value for name, value in values.items() if name.startswith(FIELD)}
    others = {name: value for name, value in values.items() if not name.startswith(FIELD)}
    return others | ({"fields": fields} if fields else {})


def _count_other_tokens(recipe: Recipe, outcomes: dict[str, Outcome]) -> bool:
    """Whether the loss is a mean over tokens, and the two models cut the same answers into other numbers of them."""
    own, base = (outcomes.get(side, Outcome()).likelihoods for side in ("tuned", "base"))
    is_by_token = method_class(recipe.method).evaluate is Method.evaluate and not method_of(recipe).generates
    return bool(is_by_token and own and base and not own.tokens.equal(base.tokens))


def _with_row_loss(scores: Scores, outcome: Outcome) -> Scores:
    assert outcome.likelihoods is not None
    losses = -outcome.likelihoods.sums[:, 0].numpy()
    draws = resampled(lambda rows: {"row_loss": losses[rows].mean()}, outcome.repeats.of_rows(len(losses)))
    mean = float(losses.mean())
    values = scores.values | {"row_loss": mean if math.isfinite(mean) else None}
    return replace(scores, values=values, draws=scores.draws | draws)


def _of_rows(likelihoods: Likelihoods, rows: np.ndarray) -> Likelihoods:
    return Likelihoods(likelihoods.sums[rows], likelihoods.tokens[rows], likelihoods.baselines)
