"""The interface of a model's parts that read attachments. Each class here stands for a model that takes only text."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ft.engine.attention.both_ways import StoredKeys
from ft.engine.attention.segments import Attention
from ft.engine.core.facts import TowerFacts
from ft.engine.data.media import TEXT_ONLY, Entry, Media
from ft.engine.model.row_slice import WHOLE_ROW, RowSlice
from ft.errors import Problem


class RowEnd(NamedTuple):
    """A row so far, of which a pass computes the last tokens. No attachment straddles where those begin."""

    tokens: np.ndarray
    places: np.ndarray  # in the pass, of those last tokens
    keys: np.ndarray  # where attention finds the key of each token


class Tower:
    """Puts attachments into the passes of a loaded model."""

    media: Media = TEXT_ONLY
    shifts_positions = False  # a token's position may then differ from its place in the row

    def own_inputs(self, rows: Sequence[np.ndarray], ids: Tensor) -> dict[str, Tensor]:
        """What the model's own forward pass takes for these rows, of which `ids` is the rectangle."""
        return {}

    def flat_inputs(
        self,
        ids: Tensor,
        rows: Iterable[RowEnd],
        attention: Attention,
        stored: StoredKeys | None = None,
        row_slice: RowSlice = WHOLE_ROW,
    ) -> AbstractContextManager[dict[str, Any]]:
        """Gives the inputs that change for a slice of a flat row. Inside the block, the decoder gets the features."""
        return nullcontext({})

    def position_shift(self, prompt: np.ndarray) -> int:
        """What is added to the place of a token after this prompt to give its position."""
        return 0

    def always_used(self) -> AbstractContextManager[Any]:
        """Inside the block, every trained weight gets a gradient, so that all processes have one backward pass."""
        return nullcontext()

    def drop_idle_gradients(self, rows: Iterable[np.ndarray]) -> None:
        """Takes back the zeros of `always_used` if no row of a step has an attachment."""

    def prefetch(self, rows: Iterable[np.ndarray]) -> None:
        """Starts to decode the attachments of the rows that come next."""

    def new_cache(self, processes: int) -> Any:
        """A cache of features that is also kept on disk. `processes` share its limit."""

    def use_cache(self, cache: Any) -> None:
        """Takes what `new_cache` gave for a model with the same frozen tower."""


class Modality:
    """What is known of those parts before the weights load. `network` is the skeleton, or the loaded model."""

    media: Media = TEXT_ONLY
    hub_task: str | None = None  # in place of the head's

    @property
    def key(self) -> object:
        """Equal where the same parts are trained."""
        return None

    def check(self, network: Any, entries: Sequence[Entry] | None = None) -> None:
        """Refuses settings that this model cannot follow, or that have no effect on a corpus with these entries."""

    def stored_adapter_problems(self, network: Any, weights: Iterable[str], adapted: Iterable[str]) -> list[Problem]:
        return []

    def trained_weights(self, network: Any) -> list[nn.Parameter]:
        """Those that a run without an adapter trains."""
        return []

    def whole_layers(self, network: Any) -> list[str]:
        """Those that a run with an adapter trains whole."""
        return []

    def adapted_layers(self, network: Any) -> list[str]:
        return []

    def unquantized_layers(self, network: Any) -> list[str]:
        return []

    def facts(self, network: Any) -> TowerFacts | None:
        return None

    def description(self, entries: Sequence[Entry]) -> dict[str, str]:
        """The plan's lines on a corpus with these entries."""
        return {}

    def example_parts(self) -> list[dict[str, str]]:
        """The parts of a message that the model card shows."""
        return []

    def tower(self, network: Any, device: torch.device, *, trains: bool) -> Tower:
        return NO_TOWER


NO_TOWER = Tower()
NO_MODALITY = Modality()
