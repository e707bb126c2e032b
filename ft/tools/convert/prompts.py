"""Other tools' ways to make a prompt from several columns, as text for `data.columns`."""

import re

# The two openings of Stanford Alpaca's prompt.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
ALPACA_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
ALPACA_WITHOUT_INPUT = f"{_TASK}. {_REQUEST}"
_MARK = "\0"


def when_filled(column: str, then: str, otherwise: str = "") -> str:
    return f"{{if {column}}}{then}{'{else}' * bool(otherwise)}{otherwise}{{endif}}"


def alpaca(style: str) -> str | None:
    """The prompt in one of Axolotl's styles, or None if ft does not know that style."""
    opening = when_filled("input", ALPACA_WITH_INPUT, ALPACA_WITHOUT_INPUT)
    section = when_filled("input", "### Input:\n{input}\n\n")
    line = when_filled("input", "{input}\n")
    styles = {
        "instruct": f"{opening}\n\n### Instruction:\n{{instruction}}\n\n{section}### Response:\n",
        "chat": f"SYSTEM: {opening}\nUSER: {{instruction}}\n{line}ASSISTANT:",
    }
    return styles.get(style or "instruct")


def on_two_lines(first: str, second: str) -> str:
    """An empty column gives no line."""
    line_break = when_filled(f"{first}, {second}", "\n")
    return f"{{{first}}}{line_break}{{{second}}}"


def from_python_format(text: str, columns: dict[str, str]) -> str:
    """`columns` has the column for each field. Raises as `str.format` does."""
    marked = text.format(**{field: f"{_MARK}{column}{_MARK}" for field, column in columns.items()})
    return re.sub(f"{_MARK}(.*?){_MARK}", r"{\1}", literal(marked))


def literal(text: str) -> str:
    """Doubles the braces that ft would take for a column's."""
    return re.sub(r"\{\w[\w .-]*\}", r"{\g<0>}", text)
