"""Reads a recipe's rows for a model."""

from ft.engine.core.events import Report
from ft.engine.data.corpus import Corpus, CorpusLoader
from ft.engine.data.formats import Offered
from ft.engine.data.split import History
from ft.engine.data.task_schema import own_schema
from ft.engine.model.base import Base
from ft.errors import UserError
from ft.recipes.schema import Recipe, generation_settings


def read_corpus(recipe: Recipe, base: Base, report: Report, history: History, offered: Offered | None = None) -> Corpus:
    """A prompt to sample from has to leave room for its completion. No code of the recipe's is run."""
    room = base.context - sampled_tokens(recipe)
    if room <= 1:
        cause = f"this leaves no room in the model's context of {base.context:,}"
        raise UserError(f"{recipe.method}.max_new_tokens", cause, "lower it")
    max_length = min(recipe.data.max_length or room, room)
    options = offered, base.media, base.task.stop_tokens, history, own_schema(recipe, base.task)
    return CorpusLoader(recipe, base.tokenizer, base.vocabulary, max_length, report, *options).load()


def sampled_tokens(recipe: Recipe) -> int:
    return settings.max_new_tokens if (settings := generation_settings(recipe)) else 0
