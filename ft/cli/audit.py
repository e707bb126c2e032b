from pathlib import Path
from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import AcceptChanges, Trust
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain
from ft.engine.core.imports import heavy_imports


def audit(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's or a sweep's folder.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .xlsx, .jsonl or .parquet.", show_default=False)],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Write a run's training rows with the likeliest wrong answer first."""
    with StatusLine() as status:
        caller = Caller(status, heavy_imports)
        found = commands.audit(run, caller, out, overwrite=overwrite, accept_changes=accept_changes, trust=trust)
    added = " and ".join(f"`{name}`" for name in found.added)
    text = f"Wrote {found.count:,} training rows to {near(out.absolute())}, with {added}."
    text += f" The first {found.suspicious:,} have a suspicion over 0.5." * bool(found.suspicious)
    new_console().print(plain(text), soft_wrap=True)
