"""Finds the checkpoint that a run goes back to, for the parts that transformers does not load and no run saves."""

from pathlib import Path

from transformers import AutoConfig

from ft.engine.core.events import Notice, Report
from ft.engine.model.hub import explaining_load_errors, hub_options
from ft.engine.model.lineage import Lineage
from ft.engine.model.published import take_published_format
from ft.engine.model.source import SourceModel
from ft.engine.store.folder import RunFolder
from ft.engine.store.run import StoredRun
from ft.errors import UserError
from ft.recipes.schema import Model
from ft.tools.export.quantized import Dequantizer
from ft.tools.trained import Trained


def original_tensors(trained: Trained) -> Dequantizer | None:
    """None if the run loads that checkpoint itself, or if it cannot be read any more."""
    try:
        if (settings := first_model(trained.spec.weights, trained.report)).name == trained.base.settings.name:
            return None
        with explaining_load_errors(settings):
            config = AutoConfig.from_pretrained(settings.name, **hub_options(settings))
        stored = take_published_format(config, settings)
        tensors = Dequantizer(SourceModel(settings), config, stored, trained.base.skeleton)
        tensors.keys()
    except UserError as error:
        lost = "So the export lacks any parts of it that training does not load, such as a vision tower."
        trained.report(
            Notice(f"The model that training started from cannot be read ({error.problems[0].cause}). {lost}")
        )
        return None
    return tensors


def first_model(settings: Model, report: Report | None = None) -> Model:
    """Follows a model that is an earlier run's `model/` back to the one that the first run started from.

    With `report`, it gives a warning for each one on the way that has changed since.
    """
    seen = set()
    while (path := Path(settings.name)).is_absolute() and path.name == "model" and path not in seen:
        if not RunFolder(path.parent).record():
            break
        seen.add(path)
        settings = (run := StoredRun.open(path.parent)).recipe.model
        if report:
            settings = Lineage(run.path, run.record, True, report).checked_base(settings)
    return settings
