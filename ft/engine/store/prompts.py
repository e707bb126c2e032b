"""prompts.npz: digests of the prompts that a model was trained on, and of those that its run held out."""

from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ft.engine.store import atomic
from ft.engine.store.folder import PROMPTS


def _none() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class PromptDigests:
    """Both arrays are sorted, with no digest twice. `trained` also has those of `data.group_by`'s values."""

    trained: np.ndarray = field(default_factory=_none)  # by the run, or by one under it
    held_out: np.ndarray = field(default_factory=_none)
    is_complete: bool = True  # False if some of what was trained is not known

    @classmethod
    def read(cls, folder: Path) -> "PromptDigests | None":
        """None if the file is missing, or fails its checksums."""
        try:
            with (folder / PROMPTS).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return cls(arrays["trained"], arrays["held_out"], bool(arrays["is_complete"]))
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile):
            return None

    def write(self, folder: Path) -> None:
        with atomic.new_file(folder / PROMPTS) as partial, partial.open("wb") as file:
            np.savez(file, trained=self.trained, held_out=self.held_out, is_complete=self.is_complete)

    def __or__(self, other: "PromptDigests") -> "PromptDigests":
        trained = distinct(self.trained, other.trained)
        return PromptDigests(trained, distinct(self.held_out, other.held_out), self.is_complete and other.is_complete)

    def covers(self, prompts: np.ndarray, aliases: np.ndarray) -> np.ndarray:
        """Which rows were trained on. A held-out piece of a document was not, though the rest of its alias was."""
        is_trained = is_among(prompts, self.trained)
        doubtful = np.flatnonzero(~is_trained & (aliases != prompts))
        is_trained[doubtful] = is_among(aliases[doubtful], self.trained) & ~is_among(prompts[doubtful], self.held_out)
        return is_trained


def distinct(*digests: np.ndarray) -> np.ndarray:
    """All of them, sorted, and each once. `np.unique` hashes, which is many times slower on millions of values."""
    values = np.sort(np.concatenate(digests))
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return values[is_first]


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted. The digests are looked up in order, which keeps the search in the processor's cache."""
    found = np.zeros(len(digests), bool)
    if len(known):
        order = np.argsort(digests)
        ordered = digests[order]
        found[order] = known.take(np.searchsorted(known, ordered), mode="clip") == ordered
    return found
