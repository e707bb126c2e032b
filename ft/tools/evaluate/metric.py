"""A user's own `--metric`."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from ft.engine.methods.rewards.load import accepted, from_file, name_of
from ft.errors import UserError, brief, quoted
from ft.tools.evaluate.marks import Marks
from ft.tools.evaluate.questions import Question

_SIGNATURE = "a metric is `def metric(answer, expected)`, and returns a number or None; or it is written like a reward"


@dataclass(frozen=True)
class Metric:
    """One that has a `completions` argument gets all answers at once, as a reward does."""

    name: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, reference: str | Callable[..., Any]) -> "Metric":
        if callable(reference):
            return cls(name_of(reference), reference)
        path, _, name = str(reference).rpartition(":")
        if not (path.endswith(".py") and Path(path).is_file()):
            raise UserError(
                "--metric", f"`{reference}` names no function in a Python file", "write it like file.py:function"
            )
        return cls(name, from_file(f"{Path(path).absolute()}:{name}", {}))

    def marks(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Marks]:
        if "completions" in inspect.signature(self.function).parameters:
            names = dict.fromkeys(name for each in questions for name in each.columns)
            lists = {name: [each.columns.get(name) for each in questions] for name in names}
            lists |= {"prompts": [x.prompt for x in questions], "expected": [x.expected_text for x in questions]}
            scores = self._call(questions[0].where, (), lists | {"completions": list(answers)})
            if not hasattr(scores, "__len__") or len(scores) != len(answers):
                raise UserError("--metric", f"`{self.name}` does not return a score for each answer", _SIGNATURE)
        else:
            pairs = zip(questions, answers, strict=True)
            scores = [
                self._call(x.where, (answer, x.expected_text), {**x.columns, "prompt": x.prompt}) for x, answer in pairs
            ]
        return [self._mark(question.where, score) for question, score in zip(questions, scores, strict=True)]

    def _call(self, where: str, given: tuple[Any, ...], offered: dict[str, Any]) -> Any:
        taken = list(inspect.signature(self.function).parameters)[: len(given)]
        named = {name: value for name, value in accepted(self.function, offered).items() if name not in taken}
        try:
            return self.function(*given, **named)
        except (Exception, SystemExit) as error:
            raise UserError(where, f"the metric `{self.name}` failed ({brief(error)})", _SIGNATURE) from None

    def _mark(self, where: str, score: Any) -> Marks:
        score = score.item() if hasattr(score, "item") else score
        if score is not None and not isinstance(score, Real):
            raise UserError(where, f"the metric `{self.name}` returned {quoted(score)}", _SIGNATURE)
        return {} if score is None or math.isnan(score) else {f"metrics/{self.name}": float(score)}
