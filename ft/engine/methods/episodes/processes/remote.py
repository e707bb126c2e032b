"""An object in a worker, as a reward sees it. What is read of it is a copy, where it can be pickled."""

import copy
import operator
from collections.abc import Callable
from typing import Any

Apply = Callable[..., Any]  # of an operation and its further arguments


def _forwarded(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._ft_apply(operation, *arguments, **keywords)


class Remote:
    __slots__ = ("__weakref__", "_ft_apply", "_ft_class")
    _ft_apply: Apply
    _ft_class: type | None

    def __init__(self, apply: Apply, kind: type | None = None) -> None:
        object.__setattr__(self, "_ft_apply", apply)
        object.__setattr__(self, "_ft_class", kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self._ft_class or Remote

    __getattr__ = _forwarded(getattr)
    __setattr__ = _forwarded(setattr)
    __call__ = _forwarded(operator.call)
    __getitem__ = _forwarded(operator.getitem)
    __contains__ = _forwarded(operator.contains)
    __len__ = _forwarded(len)
    __iter__ = _forwarded(iter)
    __next__ = _forwarded(next)
    __bool__ = _forwarded(bool)
    __str__ = _forwarded(str)
    __repr__ = _forwarded(repr)
    __dir__ = _forwarded(dir)
    __enter__ = _forwarded(operator.methodcaller("__enter__"))

    def __exit__(self, *error: object) -> None:
        self._ft_apply(operator.methodcaller("__exit__", None, None, None))

    def __reduce_ex__(self, protocol: object) -> Any:
        """Copying or pickling it gives the object itself."""
        if type(value := self._ft_apply(copy.copy)) is Remote:
            raise TypeError("this object cannot leave its environment's process")
        return copy.copy, (value,)
