"""A sheet's cells as XML. openpyxl's writer would round a float to 16 digits, and take text for a formula."""

import datetime
import math
import re
from collections.abc import Callable, Iterable
from typing import Any
from xml.sax.saxutils import escape

from ft.errors import UserError
from ft.tools.table.values import as_text, stored

CELL_CHARACTERS = 32_767
OTHER_FORMAT = "choose a .csv, .jsonl or .parquet `--out`"
_EXACT_INTEGERS = 10**15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_DATE_FORMATS = {datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.date: "yyyy-mm-dd", datetime.time: "hh:mm:ss"}
_FIRST_YEAR = 1901  # a sheet has no days before 1900, and miscounts that year

Style = Callable[[str], int]  # from a number format to its index in the workbook


def cells_xml(row: int, first_column: int, values: Iterable[Any], style: Style, prefix: str = "") -> str:
    """`prefix` is the namespace's, with its colon."""
    from openpyxl.utils import get_column_letter

    cells = []
    for column, value in enumerate(values, start=first_column):
        plain = stored(value)
        if plain is None or (isinstance(plain, float) and math.isnan(plain)):
            continue
        number, number_format = _as_number(value)
        if number is None:
            kind = "inlineStr"
            content = f'<{prefix}is><{prefix}t xml:space="preserve">{_text_xml(value)}</{prefix}t></{prefix}is>'
        else:
            kind = "b" if isinstance(plain, bool) else "n"
            content = f"<{prefix}v>{number}</{prefix}v>"
        attributes = f'r="{get_column_letter(column)}{row}" s="{style(number_format)}" t="{kind}"'
        cells.append(f"<{prefix}c {attributes}>{content}</{prefix}c>")
    return "".join(cells)


def escaped(text: str) -> str:
    return escape(text, {"\r": "&#13;"})


def _as_number(value: Any) -> tuple[int | float | None, str]:
    """With its format. None for a value that a sheet can hold exactly only as text."""
    from openpyxl.utils.datetime import to_excel

    plain = stored(value)
    number_format = getattr(value, "number_format", _DATE_FORMATS.get(type(plain), "General"))
    if isinstance(plain, int) and abs(plain) < _EXACT_INTEGERS:
        return int(plain), number_format
    if isinstance(plain, float) and math.isfinite(plain):
        return float(plain), number_format
    is_time = isinstance(plain, datetime.date | datetime.time | datetime.timedelta) and number_format != "General"
    is_exact = not getattr(plain, "tzinfo", None) and getattr(plain, "microsecond", 0) % 1000 == 0
    if is_time and is_exact and getattr(plain, "year", _FIRST_YEAR) >= _FIRST_YEAR:
        return to_excel(plain), number_format
    return None, "General"


def _text_xml(value: Any) -> str:
    text = as_text(value)
    if len(text) > CELL_CHARACTERS:
        raise UserError("--out", f"a text is longer than a cell's {CELL_CHARACTERS:,} characters", OTHER_FORMAT)
    return escaped(_NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
