"""Where rows that were given in Python lie: `ARGUMENT-HASH.rows.jsonl`, in a run's `rows/` or a temporary folder.

Beside each file, `ARGUMENT-HASH.rows.folder` names the working folder of the call, which paths in the rows start from.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ft.recipes.paths import GIVEN_ROWS, ROWS_FOLDER


def path_for(folder: Path, argument: str, digest: str) -> Path:
    return folder / f"{argument}-{digest[:16]}{GIVEN_ROWS}"


def folder_note(path: Path) -> Path:
    return path.with_suffix(".folder")


def is_given(path: Path) -> bool:
    return path.name.endswith(GIVEN_ROWS) and folder_note(path).is_file()


def argument_of(path: Path) -> str:
    return path.name.rpartition("-")[0]


def files(run: Path) -> list[Path]:
    return list(filter(is_given, (run / ROWS_FOLDER).glob(f"*{GIVEN_ROWS}")))


def remove_unused(run: Path, candidates: Iterable[Path]) -> None:
    """Removes those that the run's recipe does not name."""
    recipe = b""
    with suppress(FileNotFoundError, NotADirectoryError):
        recipe = (run / "recipe.yaml").read_bytes()
    for path in candidates:
        if path.name.encode() not in recipe:
            path.unlink(missing_ok=True)
            folder_note(path).unlink(missing_ok=True)
