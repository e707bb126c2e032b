"""Gives a run's `Task` its schema: the user's own, or the one that its answers show."""

from dataclasses import replace

from ft.engine.core.events import Notice, Report
from ft.engine.core.task import Schema, Spelling, Task
from ft.engine.data.render import Renderer
from ft.engine.data.rows import Rows
from ft.engine.data.schema.answers import JsonAnswers
from ft.engine.data.schema.checked import BadSchema, load_schema
from ft.engine.data.schema.constraint import Constraint
from ft.engine.data.schema.shape import in_order_of
from ft.engine.data.traits import Traits
from ft.recipes.schema import Recipe, method_of

KEY = "data.schema"


def own_schema(recipe: Recipe, task: Task) -> Schema | None:
    """The one that `data.schema` names. A stored run has it in its task, and needs the file no more."""
    if not recipe.data.names_schema:
        return None
    return load_schema(recipe.data.schema, KEY) if task.schema is None else task.schema


def with_schema(task: Task, recipe: Recipe, rows: Rows, renderer: Renderer, started: Spelling, report: Report) -> Task:
    """`started` is the spelling of the model that the run starts from, which stays if the rows have no answers."""
    answers = _json_answers(rows) if method_of(recipe).writes_text else None
    shown = answers.shape.schema() if answers else {}
    task = replace(task, spelling=answers.spelling if answers else started)
    if (schema := own_schema(recipe, task)) is not None:
        schema = in_order_of(shown, schema)
    elif recipe.data.schema == "auto" and shown.get("type") == "object" and not task.choices:
        schema = shown
    else:
        return task
    try:
        Constraint.of_schema(renderer.with_task(**vars(task)), schema)
    except BadSchema as error:
        if recipe.data.names_schema:
            raise error.at(KEY) from None
        report(Notice(f"The answers are JSON objects, but the run gets no schema, because {error.cause}."))
        return task
    return replace(task, schema=schema, choices=[])


def _json_answers(rows: Rows) -> JsonAnswers | None:
    """None if there are no answers, or if some are other text."""
    merged = JsonAnswers()
    for part in rows.parts:
        if (own := Traits.from_json(part.report.traits).json_answers) is None:
            return None
        merged.merge(own)
    return merged if merged.shape.count else None
