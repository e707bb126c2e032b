"""The tokens of a flat row that one process computes. `RowSlice` itself has them all."""

import numpy as np
from torch import Tensor

from ft.engine.attention.segments import Attention
from ft.engine.core.batch import Batch
from ft.engine.recurrence.tree import Recurrence


class RowSlice:
    start = 0

    def cut(self, by_token: Tensor) -> Tensor:
        """This slice of the last dimension."""
        return by_token

    def among(self, places: np.ndarray) -> slice:
        """Which of some ascending flat places lie in this slice."""
        return slice(0, len(places))

    def own_batch(self, batch: Batch) -> Batch:
        """The batch with this slice's tokens and targets. Its segments are still those of the whole row."""
        return batch

    def attention(self, whole: Attention) -> Attention:
        """Attention for this slice's tokens, from that for the whole row."""
        return whole

    def recurrence(self, whole: Recurrence) -> Recurrence:
        return whole

    def for_all_targets(self, values: Tensor) -> Tensor:
        """Joins what each process has made for the targets of its `own_batch`."""
        return values

    def sum(self, own: Tensor) -> Tensor:
        """Adds up what each process has summed over its tokens."""
        return own


WHOLE_ROW = RowSlice()
