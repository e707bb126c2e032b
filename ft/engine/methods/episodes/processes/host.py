"""The user's code inside a worker: its tools, and at most one environment. All of it runs on the main thread."""

import asyncio
import concurrent.futures
import inspect
import pickle
import random
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ft.engine.methods.episodes.processes.messages import Failure, Reference, Result
from ft.engine.methods.episodes.processes.pickling import Pickling, is_in_a_library
from ft.engine.methods.episodes.processes.tool_code import ToolCode
from ft.engine.methods.rewards.load import accepted, name_of
from ft.errors import brief, message_of, quoted

T = TypeVar("T")
_MOST_SAVED_BYTES = 1 << 18  # of one attribute
_THREAD_POOLS = str(Path(concurrent.futures.__file__).parent)


class Host:
    def __init__(self) -> None:
        self._code = ToolCode([], {})
        self._pickling = Pickling()
        self._objects: list[Any] = [None]  # by the number of their `Reference`
        self._unsaved: set[str] = set()
        self._lasting_threads = set(threading.enumerate())
        self._loop: asyncio.AbstractEventLoop | None = None  # made on first use, because forks cannot share one
        self._waiter: concurrent.futures.Executor | None = None

    def answer(self, request: str, arguments: tuple[Any, ...]) -> Result:
        try:
            result = Result(getattr(self, request)(*arguments))
        except BaseException as error:  # `sys.exit` too
            result = Result(failure=self._failure(error))
        attributes = self._saved_attributes() if request in ("reset", "call_method") else None
        return result._replace(attributes=attributes, has_stray_threads=self._has_stray_threads())

    def wait(self, work: Callable[[], T]) -> T:
        """Runs `work`, while the tasks of async tools go on, as those that keep a connection alive."""
        if not self._loop:
            return work()
        return self._loop.run_until_complete(self._loop.run_in_executor(self._waiter, work))

    def load(self, pickled: bytes) -> None:
        (tools, environment), classes = pickle.loads(pickled)
        self._pickling = Pickling(classes)
        self._code = ToolCode.load(tools, environment, {})
        _seed(0)  # NumPy imports its generators here, and not in the time of a call
        self._lasting_threads = set(threading.enumerate())

    def call_function(self, name: str, arguments: Mapping[str, Any], seed: int) -> str:
        _seed(seed)
        return self._reply(next(each for each in self._code.functions if name_of(each) == name), arguments)

    def create(self, name: str | None, seed: int) -> bytes:
        """Makes the environment of that name, and returns its class."""
        _seed(seed)
        self._objects = [self._awaited(self._code.factories[name]())]
        self._lasting_threads = set(threading.enumerate())
        return self._pickling.dumps(type(self._objects[0]))

    def reset(self, columns: Mapping[str, Any], seed: int) -> tuple[str | None, str]:
        """Returns the observation, or None and what was returned in place of one."""
        _seed(seed)
        del self._objects[1:]
        self._unsaved.clear()
        reset = self._objects[0].reset
        observation = self._awaited(reset(**accepted(reset, columns)))
        text = "" if observation is None else _text_of(observation)
        return text, quoted(observation) if text is None else ""

    def call_method(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self._reply(getattr(self._objects[0], name), arguments)

    def restore(self, pickled_class: bytes, attributes: Mapping[str, bytes]) -> None:
        """Makes a stand-in for an environment that was lost, from the attributes that were saved of it."""
        kind = self._pickling.loads(pickled_class)
        self._objects = [kind.__new__(kind)]
        for name, pickled in attributes.items():
            with suppress(Exception):
                object.__setattr__(self._objects[0], name, self._pickling.loads(pickled))

    def apply(self, number: int, pickled: bytes) -> bytes | Reference:
        """Applies an operation, such as `getattr`, to an object for a reward."""
        operation, arguments, keywords = self._pickling.loads(pickled)
        return self._sent(operation(self._objects[number], *arguments, **keywords))

    def finish(self, number: int) -> bytes | Reference:
        return self._sent(self._awaited(self._objects[number]))

    def _sent(self, value: Any) -> bytes | Reference:
        """A copy where there can be one. A method stays here, with its object."""
        if isinstance(value, type) or not callable(value):
            with suppress(Exception):
                return self._pickling.dumps(value)
        self._objects.append(value)
        return Reference(len(self._objects) - 1, inspect.isawaitable(value))

    def _reply(self, tool: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
        result = self._awaited(tool(**arguments))
        return _text_of(result) or _encodable(str(result))

    def _awaited(self, value: Any) -> Any:
        if not inspect.isawaitable(value):
            return value
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            self._waiter = concurrent.futures.ThreadPoolExecutor(1)
        return self._loop.run_until_complete(value)

    def _failure(self, error: BaseException) -> Failure:
        failure = Failure(_encodable(message_of(error) or type(error).__name__), brief(error))
        with suppress(Exception):
            return failure._replace(pickled=self._pickling.dumps(error, _MOST_SAVED_BYTES))
        return failure

    def _saved_attributes(self) -> dict[str, bytes]:
        """One that is large or cannot be pickled is not tried again in this episode."""
        saved = {}
        for name, value in _attributes(self._objects[0]).items():
            if name not in self._unsaved:
                try:
                    saved[name] = self._pickling.dumps(value, _MOST_SAVED_BYTES)
                except Exception:
                    self._unsaved.add(name)
        return saved

    def _has_stray_threads(self) -> bool:
        return any(not _serves_a_library(each) for each in threading.enumerate() if each not in self._lasting_threads)


def _serves_a_library(thread: threading.Thread) -> bool:
    """Whether it belongs to a thread pool, or to a library that starts its threads when it is first used."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    outermost = next((file for file in reversed(files) if file != threading.__file__), "")
    return outermost.startswith(_THREAD_POOLS) or is_in_a_library(outermost)


def _attributes(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)  # a pair if it has slots
    parts = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts if part for name, value in part.items()}


def _seed(seed: int) -> None:
    """So what an episode draws does not depend on which worker it gets."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _text_of(value: Any) -> str | None:
    """A string, or the text of a list of text parts."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return _encodable("".join(str(part.get("text", "")) for part in parts))
    return _encodable(value) if isinstance(value, str) else None


def _encodable(text: str) -> str:
    """Without the lone surrogates that a file's name may have, and that no tokenizer takes."""
    return text.encode(errors="replace").decode()
