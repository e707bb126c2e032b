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
from ft.engine.plan.estimate import frozen_width
from ft.engine.plan.probe import ChildProbe
from ft.engine.plan.route import RouteChooser
from ft.engine.plan.verify import Comparison
from ft.engine.store.run import StoredRun
from ft.errors import RunError, UserError
from ft.recipes.schema import Engine, Recipe
from ft.recipes.units import size_in_bytes

_ROOM = 1.2  # times the weights


def streams_for_inference(base: Base, hardware: Hardware, dtype: str, engine: Engine) -> bool:
    """Whether the weights are too large for the device, and the host or the disk can hold them.

    `engine` is that of the model's run. On a GPU, streaming makes sampling so slow that only need is a reason for it.
    """
    facts, width, on_cpu = base.facts(), 4 if dtype == "float32" else 2, hardware.device == "cpu"
    in_layers = (facts.parameters - facts.embedding_parameters) * frozen_width(facts, base.settings.quantize, width)
    weights = in_layers + facts.embedding_parameters * width
    if facts.streaming_problem or engine.offload == "none" or weights > max(hardware.host_memory, hardware.free_disk):
        return False
    limit = size_in_bytes(engine.memory_limit)
    room = min(hardware.free_memory, limit - on_cpu * hardware.resident) if limit else hardware.free_memory
    return _ROOM * weights > room or (on_cpu and engine.offload in ("weights", "all"))


def inference_route(
    model: Model, facts: ModelFacts, hardware: Hardware, *, may_join: bool = True, tiles: int | None = None
) -> Route:
    """The fastest route that gives plain PyTorch's answer here, for passes without gradients.

    With `tiles`, long rows go through the layers so many tokens at a time.
    """
    dtype = str(model.dtype).removeprefix("torch.")
    chooser = RouteChooser(Engine(), hardware, facts, dtype, ChildProbe(hardware).for_use)
    with suppress(RunError, UserError):  # a model whose values are not finite has nothing to be compared with
        compare = Comparison(model, "inference", backward=False)
        route = chooser.for_inference(compare, may_join=may_join and not model.stream)
        leaner = [replace(route, streams_weights=True)] * bool(model.stream)
        if tiles and route.kernels != "off":
            leaner.insert(0, replace(route, streams_weights=bool(model.stream), tiled=True, mlp_tokens=tiles))
        return next((each for each in leaner if not compare(each)), route)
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

    def load(self, device: str, hardware: Hardware, weights: Any = None, *, streams: bool = False) -> Model:
        """The model, which stays on its fastest route. `weights` are those of a base that it shares."""
        facts = self.base.facts()
        with _blaming(self.key):
            dtype = str(choose_dtype(self.base.settings.dtype, hardware, facts.overflows_in_float16).choice)
            streams = streams and not facts.streaming_problem
            model = load_model(self.base, device, dtype, trains=False, weights=weights, streams=streams)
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
