"""What a model was trained to answer, and how it is asked."""

from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]  # a JSON Schema


@dataclass(frozen=True)
class Spelling:
    """How a model was trained to write its JSON."""

    comma: str = ", "
    colon: str = ": "
    has_free_space: bool = False  # the answers are indented, or differ in their separators
    is_ascii: bool = False  # other letters are escaped
    is_padded: bool = False  # white space stands before some
    reasons: bool | None = None  # whether reasoning stands before some. None: as the chat template allows


@dataclass(frozen=True)
class Task:
    """Found in the training rows and stored in run.json, so that no command reads those rows to ask the model."""

    # For each layout of the training rows: from each role to its column, or to text with {column}s.
    # Empty for a model that is not a run, whose columns are detected.
    columns: list[dict[str, str]] = field(default_factory=list)
    is_chat: bool = False
    system: str | None = None  # the system prompt that all rows share, or else `data.system`
    tools: list[dict[str, Any]] | None = None  # those that all rows share
    uses_tools: bool = False  # also where the rows differ in their tools
    question: str | None = None  # what was asked of every picture, which may be nothing
    choices: list[str] = field(default_factory=list)  # the closed set of answers; empty if they are free text
    schema: Schema | None = None  # that every answer follows, with its keys in their trained order
    spelling: Spelling = Spelling()
    stop_tokens: list[int] = field(default_factory=list)  # the end of a turn is first, as some programs read only one
    end_of_turn: int | None = None  # the token that ends the rows' turns; None if no row is a chat
    template_args: dict[str, Any] = field(default_factory=dict)
    control_tokens: str = "auto"
    json_as_text: bool = False
    has_model_written_rows: bool = False  # some have the columns of `ft synth` or `ft predict`
    reset_columns: dict[str, Any] = field(default_factory=dict)  # the first row's, to reset an environment for a chat
