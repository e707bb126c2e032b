"""Errors that are shown as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

HIDDEN = "<hidden by ft>"
# The tokens of well-known services, and the user and password of an address.
_SECRET = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pos]_\w{20,})|(?<=://)[^/\s@]+(?=@)")
_SECRET_QUERY = re.compile(
    rf"(?i)([?&][\w-]*(?:key|token|secret|sig|signature|pass|password|auth)=)(?!{HIDDEN})[^&\s'\"]+"
)


@dataclass(frozen=True)
class Problem:
    """One mistake in the user's input."""

    where: str
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        text = f"{self.where}: {self.cause}" if self.where else self.cause
        return text + "\n  fix: " + self.fix.replace("\n", "\n       ") if self.fix else text


class UserError(Exception):
    """The user's input is wrong. The message says where, why and how to fix it."""

    def __init__(self, where: str, cause: str, fix: str = "", *, more: Sequence[Problem] = ()) -> None:
        super().__init__(where, cause, fix)
        self.problems = (Problem(where, cause, fix), *more)

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> "UserError":
        first = problems[0]
        return cls(first.where, first.cause, first.fix, more=problems[1:])

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RunError(Exception):
    """The input was valid, but the work failed for a reason that the message explains."""


class NotFinite(RunError):
    """A loss, a gradient or the weights stopped being finite."""


def nearest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=likeness)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest one, or else all of them."""
    choices = list(choices)
    match = nearest(word, choices)
    return f"did you mean `{match}`?" if match else "use one of: " + ", ".join(choices)


def message_of(error: BaseException) -> str:
    """Empty if the exception's own `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return ""


def brief(error: BaseException) -> str:
    """An exception from another library, as one line."""
    lines = hide_secrets(message_of(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def hide_secrets(text: str) -> str:
    return _SECRET_QUERY.sub(rf"\1{HIDDEN}", _SECRET.sub(HIDDEN, text))


def quoted(value: object, limit: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
