"""Several trials' adapters in one pass over one base.

The adapters lie side by side in the spare columns of the joined products, and a mask leaves each token only its own.
Each trial stays an ordinary model, which is optimized and saved as it would be alone. Only its scores come from here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ft.engine.core.batch import Batch, to_device
from ft.engine.core.plan import Route
from ft.engine.data.pack import end_to_end
from ft.engine.model.families.lookup import linears_of
from ft.engine.model.flat import FlatWeights
from ft.engine.model.joined import JoinedBlocks
from ft.engine.model.linear import as_projection
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.kernels.projections import Projection


class SharedPass:
    """`models` stand on the same frozen weights. Passes run through the modules of the last one.

    Raises NotImplementedError if one of them trains a weight that cannot ride in a joined product.
    """

    def __init__(self, models: Sequence[Model], route: Route) -> None:
        host, weights = models[-1], [weight for model in models for weight in model.trainable.values()]
        self.route, self._networks = route, [model.network for model in models]
        self._names = {module: name for name, module in host.network.named_modules()}
        self._columns = cache(lambda owners: to_device(owners, host.device))
        self._owners: dict[int, np.ndarray] = {}  # of the tokens in this pass, by their count
        self._masks: dict[tuple[tuple[int, ...], int], Tensor] = {}
        self._is_crowded = False
        self.flat = FlatWeights(weights, host.device)
        layers = {block: found for block in host.network.modules() if (found := linears_of(block))}
        self.joined = JoinedBlocks(layers, self.flat, host.dtype, route.kernels, self)
        if len(self.joined.adapters) < len(weights):
            raise NotImplementedError("some of their weights are not plain adapters on attention and MLP layers")
        self._carrier = Model(host.module, host.device, host.dtype, flat=self.flat, joined=self.joined)
        self.trials = [TrialModel(model, self, number) for number, model in enumerate(models)]

    def of(self, layer: nn.Module) -> list[Projection]:
        own: Any = [as_projection(network.get_submodule(self._names[layer])) for network in self._networks]
        return own

    def foreign(self, owners: tuple[int, ...], tokens: int) -> Tensor:
        if (owners, tokens) not in self._masks:
            of_tokens = to_device(self._owners[tokens][:, None], self._carrier.device)
            self._masks[owners, tokens] = of_tokens != self._columns(owners)
        return self._masks[owners, tokens]

    @contextmanager
    def using(self, route: Route) -> Iterator[None]:
        if self._carrier.route.joined:
            yield
            return
        with self._carrier.using(route):
            yield

    def scores(self, batches: Sequence[tuple["TrialModel", Batch]]) -> Sequence[Tensor]:
        """What `score` gives for each batch under its trial's adapter, from one pass."""
        whole = end_to_end([batch for _, batch in batches])
        owners = np.repeat([trial.number for trial, _ in batches], [batch.computed_tokens for _, batch in batches])
        # The last layer takes only the sources, if those are fewer.
        self._owners, self._masks = {len(whole.sources): owners[whole.sources.numpy()], len(owners): owners}, {}
        self._carrier.resize(batches[-1][0].route)
        return score(self._carrier, whole).split([len(batch.targets) for _, batch in batches])

    def refresh(self) -> None:
        self.joined.refresh(self.flat.values)

    def only(self, trial: "TrialModel", values: Tensor) -> Tensor:
        """The buffer with these values for one trial, and zeros for the others, which may not even be finite."""
        whole, first = torch.zeros_like(self.flat.values), self.flat.starts[next(iter(trial.flat.starts))]
        if self._is_crowded:
            whole.add_(torch.arange(len(whole), device=whole.device).remainder(17) - 8, alpha=0.01)
        whole[first : first + len(values)] = values
        return whole

    def score_alone(self, trial: "TrialModel", batch: Batch) -> Tensor:
        others = [each for each in self.trials if self._is_crowded and each is not trial]
        return self.scores([(each, batch) for each in (*others, trial)])[-1]

    @contextmanager
    def crowded(self) -> Iterator[None]:
        """Makes a leak visible: inside the block, every pass also has the others' rows, under made-up adapters."""
        self._is_crowded = True
        try:
            yield
        finally:
            self._is_crowded = False


class TrialModel(Model):
    """One trial's model, whose passes on a joined route go through `shared`."""

    flat: FlatWeights

    def __init__(self, model: Model, shared: SharedPass, number: int) -> None:
        super().__init__(model.module, model.device, model.dtype, flat=shared.flat.part(model.trainable.values()))
        self.shared, self.number = shared, number

    @property
    def joined_adapters(self) -> list[Tensor]:
        return list(self.flat.starts)

    @contextmanager
    def using(self, route: Route) -> Iterator[None]:
        if not route.joined:
            with super().using(route):
                yield
            return
        before = self.route, self.scores
        self.route, self.scores = route, self._score
        try:
            with self.shared.using(route):
                self.refresh()
                yield
        finally:
            self.route, self.scores = before

    def refresh(self) -> None:
        self.shared.joined.refresh(self.shared.only(self, self.flat.values))

    @contextmanager
    def given(self, scores: Tensor) -> Iterator[None]:
        """Inside the block, the policy's scores are these, which a shared pass has computed."""
        self.scores = lambda batch: self._score(batch) if self.is_reference else scores
        try:
            yield
        finally:
            self.scores = self._score

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        is_new = self._idle_weights.issuperset(self.flat.starts)
        values = None if is_new else self.shared.only(self, self._flat_reference)
        self.is_reference = True
        try:
            with self.shared.joined.reading(values), torch.no_grad():
                yield
        finally:
            self.is_reference = False

    def _score(self, batch: Batch) -> Tensor:
        if torch.is_grad_enabled():
            self.flat.mark_used(self.flat.starts)
        return self.shared.score_alone(self, batch)
