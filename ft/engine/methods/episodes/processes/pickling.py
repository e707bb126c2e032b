"""Pickles the user's code for the workers, and values between them and ft."""

import functools
import inspect
import io
import operator
import pickle
import site
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import cloudpickle

_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())
_CACHED_FUNCTION = type(functools.cache(print))
_LOCK_MAKERS = {type(make()): make for make in (threading.Lock, threading.RLock)}


def is_in_a_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) and "-packages" in file


def pickle_code(code: Any, callables: Iterable[Any]) -> tuple[bytes, list[type]]:
    """The modules of the user's own `callables` go by value where they can: a worker then sees their globals as they
    are now, and imports only what they use. Otherwise it imports those modules. Also returns the classes that went by
    value, which `pickle.loads` gives beside the code."""
    try:
        return _pickle_code(code, _own_modules(callables))
    except Exception:
        return _pickle_code(code, [])


class Pickling:
    """A value comes out as an instance of this side's own copy of the user's class. The `classes` that went with the
    code are named by number, and others are looked up in `modules`, since their files may have been loaded again."""

    def __init__(self, classes: Sequence[type] = (), modules: Iterable[ModuleType] = ()) -> None:
        self.classes = classes
        self.modules = {each.__name__: each for each in modules}
        self._numbers = {id(each): number for number, each in enumerate(classes)}

    def dumps(self, value: Any, most_bytes: int = sys.maxsize) -> bytes:
        stream = _LimitedStream(most_bytes)
        _ValuePickler(stream, self._numbers).dump(value)
        return stream.getvalue()

    def loads(self, pickled: bytes) -> Any:
        return _ValueUnpickler(pickled, self).load()


def _own_modules(callables: Iterable[Any]) -> list[ModuleType]:
    modules = {inspect.getmodule(getattr(each, "func", each)) for each in callables}
    return [each for each in modules if each and not is_in_a_library(getattr(each, "__file__", None) or "")]


def _pickle_code(code: Any, by_value: list[ModuleType]) -> tuple[bytes, list[type]]:
    with ExitStack() as undo:
        for module in by_value:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        stream = io.BytesIO()
        pickler = _CodePickler(stream)
        pickler.dump((code, pickler.classes))  # the list is complete by the time that it is written
    return stream.getvalue(), pickler.classes


class _CodePickler(cloudpickle.Pickler):
    """Also takes locks and cached functions, which start anew."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCK_MAKERS:
            return _LOCK_MAKERS[type(value)], ()
        if type(value) is _CACHED_FUNCTION:
            if value.__module__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
                return _cached, (value.__wrapped__, value.cache_parameters())
            return NotImplemented
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ValuePickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(stream)
        self._numbers = numbers

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return _class_numbered, (self._numbers[id(value)],)
        return super().reducer_override(value)


def _class_numbered(number: int) -> type:
    raise pickle.UnpicklingError("only `Pickling.loads` knows the classes")


class _ValueUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, pickling: Pickling) -> None:
        super().__init__(io.BytesIO(pickled))
        self._pickling = pickling

    def find_class(self, module: str, name: str) -> Any:
        if module in self._pickling.modules:
            return operator.attrgetter(name)(self._pickling.modules[module])
        found = super().find_class(module, name)
        return self._pickling.classes.__getitem__ if found is _class_numbered else found


class _LimitedStream(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise pickle.PicklingError("the value is too large")
        return super().write(data)
