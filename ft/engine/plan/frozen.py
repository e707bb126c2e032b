"""A second model that a run only asks: a teacher, or a reward model. It is known before any weights load."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ft.backends.hardware import Hardware
from ft.engine.core.events import Report
from ft.engine.core.facts import FrozenFacts, ModelFacts
from ft.engine.core.plan import PLAIN_ROUTE, Route
from ft.engine.model.base import Base, inspect_base
from ft.engine.model.hub import cached_commit
from ft.engine.model.load import leaves_base_alone, load_model
from ft.engine.model.modalities import with_media_settings
from ft.engine.model.model import Model
from ft.engine.model.origin import find_model
from ft.engine.plan.dtype import choose_dtype
from ft.engine.plan.probe import ChildProbe
from ft.engine.plan.route import RouteChooser
from ft.engine.plan.verify import Comparison
from ft.engine.store.run import StoredRun
from ft.errors import RunError, UserError
from ft.recipes.schema import Engine, Recipe


def inference_route(model: Model, facts: ModelFacts, hardware: Hardware, *, may_join: bool = True) -> Route:
    """The fastest route that gives plain PyTorch's answer here, for passes without gradients."""
    dtype = str(model.dtype).removeprefix("torch.")
    chooser = RouteChooser(Engine(), hardware, facts, dtype, ChildProbe(hardware).for_use)
    with suppress(RunError, UserError):  # a model whose values are not finite has nothing to be compared with
        return chooser.for_inference(Comparison(model, "inference", backward=False), may_join=may_join)
    return PLAIN_ROUTE


@dataclass(frozen=True)
class Frozen:
    """`key` is where the run's recipe names it."""

    key: str
    name: str
    base: Base

    @classmethod
    def inspect(cls, key: str, name: str, run: Recipe, report: Report, quantize: Any, **changes: Any) -> "Frozen":
        """It has the run's dtype. `changes` replace fields of its own spec.

        The run's trust in remote code extends to a plain model, and not to another run, which has its own.
        """
        with _blaming(key):
            found = find_model(name, report, accept_changes=True)  # a command that trains or scores has checked it
            spec = replace(found, **changes)
            if not found.media:
                spec = with_media_settings(spec, run)
            shared = {"dtype"} if StoredRun.named(name) else {"dtype", "trust_remote_code"}
            settings = run.model.model_dump(include=shared)
            spec = spec.with_weights(quantize=quantize or spec.weights.quantize, **settings)
            return cls(key, name, inspect_base(spec))

    def has_the_base_of(self, other: Base) -> bool:
        """Whether it stands on the same frozen weights as the run's model, and neither adapter changes those."""

        def stored(base: Base) -> tuple[Any, ...]:
            model = base.settings
            weights = model.name, cached_commit(model.name, model.revision), model.quantize, base.storage
            return weights, type(base.skeleton), base.new_token_ids

        both_do = all(leaves_base_alone(x.spec.adapter, x) for x in (other, self.base) if x.spec.adapter)
        return bool(other.spec.adapter) and stored(other) == stored(self.base) and both_do

    def facts(self, *, is_shared: bool = False) -> FrozenFacts:
        return FrozenFacts(self.base.facts(), self.base.settings.quantize, is_shared)

    def load(self, device: str, hardware: Hardware, weights: Any = None) -> Model:
        """The model, which stays on its fastest route. `weights` are those of a base that it shares."""
        facts = self.base.facts()
        with _blaming(self.key):
            dtype = str(choose_dtype(self.base.settings.dtype, hardware, facts.overflows_in_float16).choice)
            model = load_model(self.base, device, dtype, trains=False, weights=weights)
        model.tower.use_cache(model.tower.new_cache(hardware.local_processes or 1))
        model.settle_on(inference_route(model, facts, hardware, may_join=weights is None))
        return model


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Points errors at the key that names this model, and not at the run's own."""
    try:
        yield
    except UserError as error:
        is_ours = ("model.", "lora")
        problems = [replace(x, where=key) if x.where.startswith(is_ours) else x for x in error.problems]
        raise UserError.of(problems) from None
