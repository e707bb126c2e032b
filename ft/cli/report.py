from pathlib import Path
from typing import Annotated

import typer

from ft.cli.options import Trust
from ft.cli.terminal import near, new_console, plain
from ft.engine.store.folder import REPORT
from ft.engine.store.run import StoredRun
from ft.tools.trusting import trust_run


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Folders that `ft run` wrote.", show_default=False)
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Else report.html: in the run's folder, or for several, here.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that is not a report.")] = False,
    trust: Trust = False,
) -> None:
    """Write one self-contained HTML page of curves, plan and samples."""
    from ft.tools.report.page import write_report

    stored = list({each.path: each for each in map(StoredRun.open, runs)}.values())
    for run in stored if trust else ():
        trust_run(run)
    out = out or (stored[0].path if len(stored) == 1 else Path()) / REPORT
    write_report(stored, out, overwrite=overwrite)
    new_console().print(plain(f"Wrote {near(out)}"), soft_wrap=True)
