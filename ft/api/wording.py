"""Rewrites a message for Python's callers: flags become keyword arguments, and commands become functions.

Messages are written for the command line, with each flag or command in backticks, or as the place of a `Problem`.
"""

import re
from collections.abc import Mapping

from ft.errors import Problem
from ft.tools.options import EvalOptions, ExportOptions, PredictOptions

_FIELDS = [each for kind in (EvalOptions, ExportOptions, PredictOptions) for each in kind.model_fields.items()]
_SWITCHES = {"accept_changes", "trust", *(name for name, field in _FIELDS if field.annotation is bool)}
_KEYWORDS = {*_SWITCHES, *(name for name, _ in _FIELDS)}
_FUNCTIONS = {"run": "ft.run", "eval": "ft.evaluate", "export": "ft.export", "chat": "chat", "predict": "predict"}
_FLAG = re.compile(r"--([a-z][a-z-]*)(?: (?!--)([^\s`]+))?")
_SPAN = re.compile(rf"`(?:ft ({'|'.join(_FUNCTIONS)}) ?)?((?:{_FLAG.pattern} ?)*)`")


def problem_for_python(problem: Problem, names: Mapping[str, str]) -> Problem:
    where = for_python(problem.where, names)
    if (flag := _FLAG.fullmatch(where)) and _keyword(flag[1]) in _KEYWORDS:
        where = _argument(flag[1], flag[2]) if flag[2] else _keyword(flag[1])
    return Problem(where, for_python(problem.cause, names), for_python(problem.fix, names))


def for_python(text: str, names: Mapping[str, str]) -> str:
    """`names` is from each file that ft wrote for rows from memory to the argument that gave them."""
    for path, name in names.items():
        text = text.replace(path, name)
    return _SPAN.sub(_rewritten, text).replace("run the same command again", "make the same call again")


def _rewritten(span: re.Match[str]) -> str:
    command = span[1]
    flags = _FLAG.findall(span[2])
    if any(_keyword(flag) not in _KEYWORDS for flag, _ in flags):  # another program's
        return span[0]
    arguments = ", ".join(_argument(flag, value) for flag, value in flags)
    if not command:
        return f"`{arguments}`"
    return f"`{_FUNCTIONS[command]}({arguments})`" if arguments else f"`{_FUNCTIONS[command]}`"


def _keyword(flag: str) -> str:
    return flag.replace("-", "_")


def _argument(flag: str, value: str) -> str:
    keyword = _keyword(flag)
    if not value:
        return f"{keyword}=True" if keyword in _SWITCHES else keyword
    if value.isupper():  # a placeholder, such as FILE
        return f"{keyword}=..."
    return f"{keyword}={value}" if value.replace(".", "").isdecimal() else f'{keyword}="{value}"'
