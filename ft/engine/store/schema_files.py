"""A task's schema as an export carries it: one file for any program, and one with its spelling for ft."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from ft.engine.core.task import Spelling, Task
from ft.errors import UserError

SCHEMA = "schema.json"
_SPELLING = "ft-spelling.json"


def write_schema(task: Task, file: Path) -> None:
    _write(file, task.schema)


def write_spelling(task: Task, folder: Path) -> None:
    _write(folder / _SPELLING, asdict(task.spelling))


def with_exported_schema(task: Task, folder: Path) -> Task:
    """A `schema.json` that ft has not written may mean anything, and is left alone."""
    if not ((folder / _SPELLING).is_file() and (folder / SCHEMA).is_file()):
        return task
    try:
        spelling = Spelling(**json.loads((folder / _SPELLING).read_bytes()))
        return replace(task, schema=dict(json.loads((folder / SCHEMA).read_bytes())), spelling=spelling)
    except (OSError, ValueError, TypeError):
        raise UserError(str(folder), f"its {SCHEMA} or {_SPELLING} is damaged", "export the run again") from None


def _write(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
