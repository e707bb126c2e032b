"""The models that a server offers. Runs on one base share its weights, and their rows one batch where they can."""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, count, starmap
from typing import Any

import torch

from ft.engine.core.events import Report
from ft.engine.core.plan import PLAIN_ROUTE
from ft.engine.core.tolerances import tolerance
from ft.engine.data.pack import micro_batches
from ft.engine.generation.engine import Room
from ft.engine.model.adapter import brings_embeddings
from ft.engine.model.comparison_inputs import short_rows
from ft.engine.model.load import load_weights, sharing_weights
from ft.engine.model.modalities import media_offered
from ft.engine.model.model import Model
from ft.engine.model.row_adapters import RowAdapters, plain_adapter
from ft.engine.model.score import score
from ft.errors import UserError
from ft.recipes.shareable import without_folders
from ft.tools.generator import Generator, generating, plan_room
from ft.tools.stored import Named, short_name
from ft.tools.trained import Trained


@dataclass(eq=False)
class Host:
    """One engine, which is started when it is first asked."""

    trained: Trained
    load: Callable[[], Model]
    may_join: bool  # joining makes a copy of weights that other hosts share
    room: Room = field(init=False)
    generator: Generator | None = None
    _open: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def model(self) -> Model:
        return self.load()

    def start(self) -> Generator:
        if self.generator is None:
            self._open.enter_context(self.model.using(self.trained.fastest_route(self.model, may_join=self.may_join)))
            self.generator = self._open.enter_context(generating(self.model, self.room))
        return self.generator

    def stop(self) -> None:
        self.generator = None
        self._open.close()


@dataclass(frozen=True)
class Served:
    name: str
    trained: Trained
    host: Host
    adapter: int = 0

    @property
    def place(self) -> str:
        """Its folder or Hub name, which no client is told."""
        trained = self.trained
        return str(trained.run.path if trained.run else trained.spec.saved_adapter or trained.spec.weights.name)


def open_all(models: Sequence[Named], report: Report) -> dict[str, Trained]:
    """Each model once, by its short name."""
    opened: dict[str, Trained] = {}
    for model in {each if isinstance(each, str) else str(each.path): each for each in models}.values():
        trained = Trained.open(model, report)
        trained.require_text("`ft serve`")
        opened[_free_name(short_name(model), opened)] = trained if trained.run else _with_offered_media(trained)
    return opened


def start_all(models: Sequence[Served], named: int) -> None:
    """Starts the first `named` models, and each base that shares their weights, so that no request waits for it."""
    for number, served in enumerate(models):
        if number < named or not served.host.may_join:
            served.host.start()


def _free_name(name: str, taken: Container[str]) -> str:
    return next(each for each in chain([name], (f"{name}-{number}" for number in count(2))) if each not in taken)


def _with_offered_media(trained: Trained) -> Trained:
    """No run says what this model takes. It gets the media of its checkpoint, if it has a processor for them."""
    if media := media_offered(trained.base.config):
        with suppress(UserError):
            if (whole := trained.with_media(media)).base.media:
                return whole
    return trained


def offer(runs: dict[str, Trained]) -> list[Served]:
    """The runs in their order, then each of their bases."""
    groups: dict[tuple[Any, ...], dict[str, Trained]] = {}
    for name, run in runs.items():
        weights = run.base.settings.model_dump(include={"name", "revision", "quantize"}).values()
        shared = (run.dtype, run.base.auto_class, run.base.storage) if _shares_a_base(run) else (name,)
        groups.setdefault((*weights, run.spec.media, *shared), {})[name] = run
    found = [each for group in sorted(groups.values(), key=_has_no_adapter) for each in _on_one_base(group)]
    offered = {each.name: each for each in found if each.trained is runs.get(each.name)}
    offered = {name: offered[name] for name in runs}
    for base in found:
        if base.place not in (each.place for each in offered.values()):
            name = _free_name(without_folders(base.name), offered)
            offered[name] = replace(base, name=name)
    served = list(offered.values())
    for host in (hosts := {each.host for each in served}):
        host.room = plan_room(host.trained, engines=len(hosts))
    return served


def _shares_a_base(trained: Trained) -> bool:
    return bool(trained.run and trained.spec.adapter)


def _has_no_adapter(group: dict[str, Trained]) -> bool:
    return not _shares_a_base(next(iter(group.values())))


def _alone(name: str, trained: Trained) -> Served:
    return Served(name, trained, Host(trained, partial(trained.load, "tuned"), True))


def _on_one_base(runs: dict[str, Trained]) -> list[Served]:
    name, first = next(iter(runs.items()))
    if not first.run:
        return [_alone(name, first)]
    base = first.bare_base()
    if not first.spec.adapter or first.streams_weights:
        return [*starmap(_alone, runs.items()), _alone(base.spec.weights.name, base)]
    weights = cache(lambda: load_weights(first.base, first.hardware.device, getattr(torch, first.dtype)))

    def load(run: Trained) -> Model:
        lora = run.spec.adapter
        changes_embeddings = lora and (run.base.new_token_ids or brings_embeddings(lora, run.base))
        return run.load("tuned", weights=sharing_weights(weights(), with_embeddings=not changes_embeddings))

    models = {name: load(run) for name, run in runs.items()}
    plain = {
        name: model for name, model in models.items() if not (runs[name].base.new_token_ids or model.has_own_embeddings)
    }
    plain = {name: model for name, model in plain.items() if plain_adapter(model.network) and not model.tower.media}
    mixed = _mixed(load(base), list(plain.values())) if len(plain) > 1 else None
    base_host = Host(base, (lambda: mixed) if mixed else partial(load, base), False)
    numbers = {name: number for number, name in enumerate(plain, start=1) if mixed}
    served = [
        Served(name, runs[name], base_host, numbers[name])
        if name in numbers
        else Served(name, runs[name], Host(runs[name], partial(models.__getitem__, name), len(runs) == 1))
        for name in runs
    ]
    return [*served, Served(base.spec.weights.name, base, base_host)]


@torch.no_grad()
def _mixed(base: Model, models: Sequence[Model]) -> Model | None:
    """The base with all their adapters, if it gives for each what that model gives."""

    def log_probs(model: Model) -> torch.Tensor:
        with model.using(PLAIN_ROUTE):
            return torch.cat([score(model, batch) for batch in micro_batches(short_rows(model), PLAIN_ROUTE)])

    with suppress(RuntimeError, AttributeError):  # the model reads a layer's weight, or gives it only some tokens
        adapters = RowAdapters(base.network, [plain_adapter(x.network) or {} for x in models], base.dtype)
        base = replace(base, row_adapters=adapters)
        for number, model in enumerate(models, start=1):
            with adapters.choosing(torch.tensor([number], device=base.device)):
                if not (log_probs(base) - log_probs(model)).abs().mean() <= tolerance("sampler", base.dtype):
                    return None
        return base
    return None
