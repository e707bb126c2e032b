"""ft from Python. Keyword arguments are the commands' flags, and wrong input raises `UserError`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ft.api import commands
from ft.api.model import Model, ModelAtUrl
from ft.api.python_call import python_call
from ft.api.rows import recipe_with_stored_rows, stored_for_now
from ft.engine.core.events import Summary
from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe
from ft.tools.trusting import admit_recipe

Name = str | os.PathLike[str]


def run(
    recipe: Name | Mapping[str, Any] | Recipe,
    *,
    overwrite: bool = False,
    accept_changes: bool = False,
    trust: bool = False,
) -> Summary:
    """Train as the recipe says, or resume. In a mapping, `data`, `data.train` and `data.eval` may be rows."""
    with python_call() as call, recipe_with_stored_rows(recipe, call.names) as stored:
        valid = load_recipe(stored)
        admit_recipe(valid, recipe, trust=trust)
        return commands.run(valid, call.caller, overwrite=overwrite, accept_changes=accept_changes)


def load(model: Name, **options: Any) -> Model:
    """Load a run, a sweep, a model's folder or a Hub name, for `chat` and `predict`.

    `base`, `system`, `max_new_tokens` and `temperature` become the defaults of those.
    With `url`, `model` is the name of one behind OpenAI's API.
    """
    return (Model if options.get("url") is None else ModelAtUrl)(model, **options)


def evaluate(model: Name, data: Any = None, **options: Any) -> dict[str, Any]:
    """Score a model on `data`, which is a file or rows, or else on its held-out rows. Returns `ft eval`'s JSON."""
    with python_call() as call, stored_for_now(data, "data", call.names) as source:
        return commands.evaluate(model, call.caller, data=source, **options).as_json()


def export(model: Name, format: str = "merged", out: Name | None = None, **options: Any) -> Path:
    """Write the model in a form that runs without ft. Returns the folder or file."""
    with python_call() as call:
        exported = commands.export(model, call.caller, format=format, out=out, **options)
        exported.upload()
    return exported.order.target.path


def audit(run: Name, *, accept_changes: bool = False, trust: bool = False) -> list[dict[str, Any]]:
    """A run's training rows with `suspicion` and `suggested`, the likeliest wrong answer first."""
    with python_call() as call:
        return commands.audit(run, call.caller, None, overwrite=False, accept_changes=accept_changes, trust=trust).rows
