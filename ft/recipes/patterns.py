"""How a recipe names modules: by the end of a name, or by a regular expression for all of it."""

import re
from collections.abc import Iterable

ALL_LINEAR = "all-linear"


def is_pattern(wanted: str) -> bool:
    return wanted != ALL_LINEAR and not re.fullmatch(r"[\w.]+", wanted)


def is_named(spellings: Iterable[str], wanted: str) -> bool:
    """Whether it matches one of these names, which all stand for the same module or weight."""
    if is_pattern(wanted):
        return any(re.fullmatch(wanted, name) for name in spellings)
    return any(f".{name}".endswith(f".{wanted}") for name in spellings)


def with_owners(name: str) -> list[str]:
    """The name, and those of all modules that it lies in."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def pattern_problem(wanted: str) -> str | None:
    try:
        re.compile(wanted)
    except (re.error, OverflowError) as error:
        return str(error)
    return None
