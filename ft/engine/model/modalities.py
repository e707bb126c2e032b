"""The table of what a model can take beside text. A new kind is a `Modality`, and an entry here."""

from collections.abc import Sequence
from typing import Any

from ft.engine.model.modality import NO_MODALITY, Modality
from ft.engine.model.vision.modality import Pictures
from ft.engine.store.spec import ModelSpec
from ft.recipes.schema import Recipe

MODALITIES = {Pictures.name: Pictures}


def media_offered(config: Any) -> tuple[str, ...]:
    """The kinds that a checkpoint can take."""
    return tuple(name for name, kind in MODALITIES.items() if kind.is_in(config))


def media_needed(recipe: Recipe, config: Any) -> tuple[str, ...]:
    """The kinds that a recipe's keys or rows call for. Rows are read only if the checkpoint can take more than text."""
    spec = ModelSpec.of(recipe)
    kinds = MODALITIES.items()
    return tuple(x for x, kind in kinds if kind.settings(spec) or (kind.is_in(config) and kind.is_in_rows(recipe)))


def media_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe's keys that concern only media, where they are set."""
    return {key: value for kind in MODALITIES.values() for key, value in kind.settings(ModelSpec.of(recipe)).items()}


def with_media_settings(spec: ModelSpec, run: Recipe) -> ModelSpec:
    """A model that has no settings of its own for its media, with the ones under the run's `model`."""
    names = [key.removeprefix("model.") for key in media_settings(run) if key.startswith("model.")]
    return spec.with_weights(**{name: getattr(run.model, name) for name in names if spec.media})


def trains_media(recipe: Recipe) -> bool:
    return any(kind.is_trained(ModelSpec.of(recipe)) for kind in MODALITIES.values())


def open_modality(spec: ModelSpec, config: Any, options: dict[str, Any]) -> Modality:
    """`options` are those that the config was loaded with."""
    return MODALITIES[spec.media[0]].open(spec, config, options) if spec.media else NO_MODALITY


def plain_processor(media: Sequence[str], folder: str, config: Any, options: dict[str, Any]) -> Any:
    """transformers' own processor for these kinds, or None."""
    return MODALITIES[media[0]].plain_processor(folder, config, options) if media else None
