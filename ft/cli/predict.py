from pathlib import Path
from typing import Annotated

import typer

from ft.cli.options import AcceptChanges
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain
from ft.engine.core.events import Notice
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.tools.predict.write import WRITERS
from ft.tools.stored import given_source, open_run_or_model


def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder that `ft run` wrote, or any model.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The rows to answer.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .xlsx, .jsonl or .parquet.", show_default=False)],
    base: Annotated[bool, typer.Option("--base", help="Ask the base model.")] = False,
    choices: Annotated[
        str, typer.Option(metavar="auto|off|A,B,C", help="Answer only with one of these. `auto`: the run's labels.")
    ] = "auto",
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Another system prompt than the run's; an empty one is none.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Cut a free answer off here.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, max=10, metavar="T", help="Sample free answers.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For sampling.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Answer each row of a file. Run again, it goes on where it stopped."""
    source, listed = given_source(data), _choices(choices)
    opened = open_run_or_model(run, accept_changes=accept_changes)
    _check_out(out, Path(source.path), overwrite=overwrite)
    if temperature and isinstance(listed, list):
        raise UserError("--temperature", "the likeliest of the choices is taken, so nothing is sampled", "remove one")
    with heavy_imports():
        from ft.engine.data.read.inputs import find_inputs
        from ft.tools.predict import job
        from ft.tools.trained import Trained

    with StatusLine() as status:
        inputs = find_inputs(source, lambda text: status(Notice(text)))
        trained = Trained.open(opened, status)
        settings = job.Settings("base" if base else "tuned", listed, system, max_new_tokens, temperature, seed)
        made = job.predict(trained, inputs, out, settings, status)
    among = f", each the likeliest of {made.choices} answers" * bool(made.choices)
    text = f"Wrote {made.rows:,} rows to {near(out.absolute())}, with `{made.names[0]}` and `{made.names[1]}`{among}."
    new_console().print(plain(text), soft_wrap=True)


def _choices(text: str) -> list[str] | bool:
    if text in ("auto", "off"):
        return text == "auto"
    listed = [each.strip() for each in text.split(",")]
    if len(set(listed)) < max(2, len(listed)) or not all(listed):
        raise UserError(
            "--choices", "it needs two or more different answers", "write it like `yes,no`; or `auto`, `off`"
        )
    return listed


def _check_out(out: Path, data: Path, *, overwrite: bool) -> None:
    if out.suffix.lower() not in WRITERS or out.is_dir():
        raise UserError("--out", "its name does not say what format to write", f"end it in {', '.join(WRITERS)}")
    if out.exists() and data.exists() and out.samefile(data):
        raise UserError("--out", "this is the input", "choose another file")
    if out.exists() and not overwrite:
        raise UserError(str(out), "this file exists", "add `--overwrite` to replace it, or choose another `--out`")
