"""What ft and a worker send each other. A request is the name of a method of `Host`, and its arguments."""

import pickle
from typing import IO, Any, NamedTuple


class Failure(NamedTuple):
    """An exception in the user's code."""

    text: str  # for the model
    brief: str  # for the user
    pickled: bytes | None = None


class Result(NamedTuple):
    value: Any = None
    failure: Failure | None = None
    attributes: dict[str, bytes] | None = None  # of the environment, after `reset` or one of its tools
    has_stray_threads: bool = False


class Reference(NamedTuple):
    """Stands for an object that stays in the worker. Number 0 is the environment."""

    number: int
    is_awaitable: bool = False


def send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()
