"""A user's own `--metric`."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from ft.engine.methods.rewards.load import accepted, from_file, name_of
from ft.errors import UserError, brief, quoted
from ft.tools.evaluate.marks import Marks
from ft.tools.evaluate.questions import Question

Reference = str | Callable[..., Any]
_SIGNATURE = (
    "a metric is `def metric(answer, expected)`, and returns a number, a dict of numbers or None; "
    "or it is written like a reward"
)
_LARGEST = 1e100  # so that sums and squares stay finite


@dataclass(frozen=True)
class Metric:
    """One that has a `completions` argument gets all answers at once, as a reward does."""

    name: str
    function: Callable[..., Any]

    def check(self, question: Question) -> None:
        """Finds a missing column or argument before the weights load. The function is not called."""
        given, named = self._for_all([question], [""]) if self._takes_all else self._for_one(question, "")
        try:
            inspect.signature(self.function).bind(*given, **named)
        except TypeError as error:
            cause = f"`{self.name}` cannot be called: {error}; the columns are: {', '.join(question.columns)}"
            raise UserError("--metric", cause, _SIGNATURE) from None

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> tuple[list[Marks], Marks]:
        """Each answer's marks, and the figures that it gives only for all answers together."""
        if not self._takes_all:
            pairs = zip(questions, answers, strict=True)
            return [self._marks(x.where, self._call(x.where, *self._for_one(x, answer))) for x, answer in pairs], {}
        result = _plain(self._call(questions[0].where, *self._for_all(questions, answers)))
        whole: Marks = {}
        if isinstance(result, Mapping):
            result = {key: _plain(value) for key, value in result.items()}
            lists = {key: self._for_each(x, answers) for key, x in result.items() if isinstance(x, list | tuple)}
            whole = self._marks("--metric", {key: value for key, value in result.items() if key not in lists})
            result = [{key: values[at] for key, values in lists.items()} for at in range(len(answers))]
        scores = zip(questions, self._for_each(result, answers), strict=True)
        return [self._marks(question.where, score) for question, score in scores], whole

    @property
    def _takes_all(self) -> bool:
        return "completions" in inspect.signature(self.function).parameters

    def _for_one(self, question: Question, answer: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = answer, question.expected_text
        taken = list(inspect.signature(self.function).parameters)[: len(given)]
        offered = accepted(self.function, {**question.columns, "prompt": question.prompt})
        return given, {name: value for name, value in offered.items() if name not in taken}

    def _for_all(self, questions: Sequence[Question], answers: Sequence[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = dict.fromkeys(name for each in questions for name in each.columns)
        lists = {name: [each.columns.get(name) for each in questions] for name in names}
        lists |= {"prompts": [x.prompt for x in questions], "expected": [x.expected_text for x in questions]}
        return (), accepted(self.function, lists | {"completions": list(answers)})

    def _call(self, where: str, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        try:
            return self.function(*given, **named)
        except (Exception, SystemExit) as error:
            raise UserError(where, f"the metric `{self.name}` failed ({brief(error)})", _SIGNATURE) from None

    def _for_each(self, scores: Any, answers: Sequence[str]) -> Sequence[Any]:
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            raise UserError("--metric", f"`{self.name}` does not return a score for each answer", _SIGNATURE)
        return scores

    def _marks(self, where: str, score: Any) -> Marks:
        named = {f"/{key}": value for key, value in score.items()} if isinstance(score, Mapping) else {"": score}
        numbers = {f"metrics/{self.name}{key}": self._number(where, _plain(value)) for key, value in named.items()}
        return {name: number for name, number in numbers.items() if not math.isnan(number)}

    def _number(self, where: str, score: Any) -> float:
        if score is None:
            return math.nan
        if not isinstance(score, Real | Decimal):
            raise UserError(where, f"the metric `{self.name}` returned {quoted(score)}", _SIGNATURE)
        if score == score and abs(score) > _LARGEST:  # type: ignore[operator]
            cause = f"the metric `{self.name}` returned a number that is too large to take a mean of"
            raise UserError(where, cause, f"keep it within {_LARGEST:g}, or return None to leave the row out")
        return float(score)


def load_metrics(references: Sequence[Reference]) -> list[Metric]:
    """Two of one name get their file's name in front, or else a number."""
    modules: dict[str, ModuleType] = {}
    found = {}
    for reference in references:
        metric, file = _load(reference, modules)
        found[id(metric.function)] = metric, file
    counts = Counter(metric.name for metric, _ in found.values())
    metrics: dict[str, Metric] = {}
    for metric, file in found.values():
        name = f"{file}:{metric.name}" if file and counts[metric.name] > 1 else metric.name
        name = f"{name}_{len(metrics) + 1}" if name in metrics else name
        metrics[name] = replace(metric, name=name)
    return list(metrics.values())


def _load(reference: Reference, modules: dict[str, ModuleType]) -> tuple[Metric, str | None]:
    if callable(reference):
        return Metric(name_of(reference), reference), None
    path, _, name = str(reference).rpartition(":")
    if not (path.endswith(".py") and Path(path).is_file()):
        cause = f"`{reference}` names no function in a Python file"
        raise UserError("--metric", cause, "write it like file.py:function")
    return Metric(name, from_file(f"{Path(path).absolute()}:{name}", modules, _SIGNATURE)), Path(path).stem


def _plain(value: Any) -> Any:
    """NumPy's, torch's and pandas' values as numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value
