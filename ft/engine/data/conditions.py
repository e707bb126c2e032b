"""`{if column}...{else}...{endif}` in the text that makes a role's value. Several columns must all be filled."""

import re
from collections.abc import Callable

from ft.engine.data.read.record import BadRow

_OPENING = re.compile(r"\{if ([^{}]+)\}")
_INNERMOST = re.compile(r"\{if ([^{}]+)\}((?:(?!\{if ).)*?)\{endif\}", re.DOTALL)
_MARK = re.compile(r"\{(if [^{}]+|else|endif)\}")


def asked_columns(written: str) -> list[str]:
    """The columns that the conditions name. A row may lack them."""
    if "{endif}" not in written:
        return []
    if _MARK.search(resolved(written, lambda name: True)):
        raise BadRow("`data.columns` has an `{if}`, `{else}` or `{endif}` too many", "close each `{if}` once")
    return [name.strip() for names in _OPENING.findall(written) for name in names.split(",")]


def without_marks(written: str) -> str:
    """The text of all branches."""
    return _MARK.sub("", written) if "{endif}" in written else written


def resolved(written: str, is_filled: Callable[[str], bool]) -> str:
    """The text with each condition replaced by the branch that holds."""

    def branch(found: re.Match[str]) -> str:
        then, _, otherwise = found[2].partition("{else}")
        return then if all(is_filled(name.strip()) for name in found[1].split(",")) else otherwise

    while _INNERMOST.search(written):
        written = _INNERMOST.sub(branch, written)
    return written
