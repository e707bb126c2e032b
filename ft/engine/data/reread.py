"""Reads a source's rows again as chats and text, for commands that need more of them than their tokens."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from ft.engine.data.columns import named_in
from ft.engine.data.formats import Row, RowFormat
from ft.engine.data.read.inputs import FileSettings, Input, find_inputs
from ft.engine.data.read.record import BadRow, Note
from ft.engine.data.records import MappedRecord, mapped_records
from ft.recipes.schema import Data, Recipe, Source, method_of

OWN_SETTINGS = ("columns", "system", "chat", "train_on", "max_rows")


def settings_for(data: Data, source: Source) -> Data:
    """The `data` block with the source's own settings over it."""
    own = {name: getattr(source, name) for name in OWN_SETTINGS}
    return data.model_copy(update={name: value for name, value in own.items() if value is not None})


def inputs_of(data: Data, source: Source, note: Note) -> list[Input]:
    columns = named_in(source.columns or data.columns)
    return find_inputs(source, note, FileSettings(data.documents == "text_files", data.code_page, columns))


def reread(
    recipe: Recipe,
    inputs: list[Input],
    *,
    has_template: bool,
    only: Container[int] | None = None,
    is_wanted: Callable[[MappedRecord], bool] = lambda record: True,
) -> Iterator[tuple[int, Row]]:
    """Yields each valid row with its number among all that the source holds, as `Tokens` counts them."""
    data, method = settings_for(recipe.data, inputs[0].source), method_of(recipe)
    row_format = RowFormat(method, data.system, has_template and bool(data.chat), 2**31, data.json_as_text)
    for number, record in enumerate(mapped_records(inputs, data, method, lambda note: None)):
        if not isinstance(record.columns, BadRow) and (only is None or number in only) and is_wanted(record):
            with suppress(BadRow):  # the first reading has reported it
                yield number, row_format.read(record.fields, record.columns, inputs[record.input_index].folder)
