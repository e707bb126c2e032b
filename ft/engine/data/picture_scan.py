"""Finds out whether a recipe's rows have pictures, before its model is opened."""

from ft.engine.data.columns import Columns
from ft.engine.data.read.inputs import Input
from ft.engine.data.records import MappedRecord
from ft.engine.data.reread import inputs_of, reread, settings_for
from ft.engine.store import cache
from ft.recipes.schema import Recipe


def has_pictures(recipe: Recipe) -> bool:
    held_out = recipe.data.eval if isinstance(recipe.data.eval, list) else []
    sources = [*recipe.data.train, *held_out]
    return any(_scan(recipe, inputs_of(recipe.data, source, lambda note: None)) for source in sources)


def _scan(recipe: Recipe, inputs: list[Input]) -> bool:
    """Rows of text are read to their end, so the answer is kept."""
    source = inputs[0].source
    settings = settings_for(recipe.data, source).model_dump(exclude={"train", "eval"}), source.model_dump()
    content = [each.content_digest() for each in inputs]
    key = content, settings, recipe.method, recipe.distill.on_policy, cache.source_digest("engine/data")
    if (found := cache.recall("pictures", key)) is None:
        rows = reread(recipe, inputs, has_template=True, is_wanted=_may_have_one)
        found = any(row.attachments for _, row in rows)
        cache.remember(found, "pictures", key)
    return bool(found)


def _may_have_one(record: MappedRecord) -> bool:
    """Every spelling of a picture's part has this word in its type."""
    has_column = isinstance(record.columns, Columns) and "images" in record.columns.roles
    return has_column or "image" in str(record.fields).lower()
