"""A list on disk, so that a table's size does not matter."""

import pickle
from array import array
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """`file` must be private to this process, because its content is unpickled."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("Q")
        self.size = 0

    def append(self, item: T) -> None:
        if self._file.tell() != self.size:
            self._file.seek(self.size)
        self._offsets.append(self.size)
        self.size += self._file.write(pickle.dumps(item))

    def truncate(self, length: int) -> None:
        del self._offsets[length:]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
