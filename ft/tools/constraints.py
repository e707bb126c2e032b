"""The schema that a command holds a model's answers to."""

from ft.engine.core.task import Schema
from ft.engine.data.render import Renderer
from ft.engine.data.schema.checked import BadSchema
from ft.engine.data.schema.constraint import Constraint
from ft.engine.data.schema.shape import in_order_of
from ft.errors import UserError
from ft.tools.options import SchemaOptions
from ft.tools.trained import Trained


def schema_for(trained: Trained, options: SchemaOptions) -> Schema | None:
    """The one that `--schema` gives, or else the model's own."""
    if (given := options.given_schema()) is None:
        return trained.task.schema if options.schema == "auto" else None
    trained.require_text("`--schema`")
    if trained.run and trained.run.recipe.grpo.has_tools:
        raise UserError("--schema", "this run calls tools, which a schema would forbid", "remove it")
    return given


def constraint_for(renderer: Renderer, schema: Schema | None) -> Constraint | None:
    """Keys that the model was trained on come in their trained order."""
    if schema is None:
        return None
    own = renderer.task.schema
    try:
        return Constraint.of_schema(renderer, schema if schema is own else in_order_of(own or {}, schema))
    except BadSchema as error:
        raise error.at("--schema") from None
