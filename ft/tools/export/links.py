"""A folder from elsewhere may hold a link to a private file here, under a name that an export copies."""

import re
from collections.abc import Iterable
from pathlib import Path

from ft.errors import UserError

_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")  # in the names that the Hub's cache, git-annex and DVC give files


def refuse_linked_files(export: Path, sources: Iterable[str | None]) -> None:
    """Refuses an export with a file whose namesake in a source folder links to quite another file outside it."""
    names = [file.relative_to(export) for file in export.rglob("*") if file.suffix != ".safetensors"]
    for folder in (Path(each) for each in sources if each and Path(each).is_absolute()):
        for link in (folder / name for name in names if (folder / name).is_file()):
            target = link.resolve()
            is_own = target.name == link.name or target.is_relative_to(folder.resolve())
            if not (is_own or _CONTENT_HASH.search(target.name)):
                cause = f"this links to {target}, which the export would then hold"
                raise UserError(str(link), cause, "remove the link; or if that is meant, put a copy in its place")
