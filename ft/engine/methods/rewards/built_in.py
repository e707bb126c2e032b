"""The built-in rewards. Each takes its `args`, and gives a function of a rollout."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from ft.engine.data.names import LIKELY_ANSWERS, fold
from ft.engine.data.values import as_text, is_empty
from ft.engine.methods.rewards.rollout import Rollout

RowReward = Callable[[Rollout], float | None]
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+", re.ASCII
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_SIGNS = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d", "-"),
    **dict.fromkeys("\u066b\uff0e", "."),
    **dict.fromkeys("\u066c\u2009\u202f", ","),
}
_ANSWER_COLUMNS = ("answer", *LIKELY_ANSWERS, "ground_truth")


def exact_match(column: str | None = None) -> RowReward:
    """1 if the completion is the row's answer, reasoning and white space at the ends aside."""

    def judge(rollout: Rollout) -> float | None:
        answer = _answer(rollout.columns, column)
        return None if answer is None else float(rollout.answer.strip() == answer.strip())

    return judge


def final_number(column: str | None = None) -> RowReward:
    """1 if the last number after any reasoning is the last number in the row's answer."""

    def judge(rollout: Rollout) -> float | None:
        expected = _last_number(_answer(rollout.columns, column) or "")
        return None if expected is None else float(_last_number(rollout.answer) == expected)

    return judge


def regex(pattern: str) -> RowReward:
    """1 if the pattern is found in the completion."""
    compiled = re.compile(pattern, re.DOTALL)
    return lambda rollout: float(bool(compiled.search(rollout.text)))


def valid_json() -> RowReward:
    """1 if the whole completion, after any reasoning, is JSON."""

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    def judge(rollout: Rollout) -> float:
        try:
            json.loads(rollout.answer, parse_constant=refuse)
        except (ValueError, RecursionError):
            return 0.0
        return 1.0

    return judge


def length(target: int = 0) -> RowReward:
    """Minus the completion's distance from `target` characters, in hundreds."""
    wanted = float(target)
    return lambda rollout: -abs(len(rollout.text) - wanted) / 100


BUILT_IN: dict[str, Callable[..., RowReward]] = {
    each.__name__: each for each in (exact_match, final_number, regex, valid_json, length)
}


def _answer(row: Mapping[str, Any], column: str | None) -> str | None:
    names = {fold(name): name for name in row}
    found = next((names[fold(name)] for name in ([column] if column else _ANSWER_COLUMNS) if fold(name) in names), None)
    if found is None:
        fix = f"name one of {', '.join(row)} as `args: {{column: NAME}}`"
        raise ValueError(f"there is no column `{column or 'answer'}`; {fix}")
    return None if is_empty(row[found]) else as_text(row[found], found)


def _in_ascii(found: re.Match[str]) -> str:
    """Any script's digits and signs. A dash is a minus only where a hyphen would be."""
    digit = unicodedata.decimal(found[0], None)
    return _SIGNS.get(found[0], found[0]) if digit is None else str(digit)


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(_NOT_ASCII.sub(_in_ascii, text.replace("{,}", ",")))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
