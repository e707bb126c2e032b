from pathlib import Path
from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import AcceptChanges, ModelName
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain
from ft.engine.core.events import Notice
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.tools.options import PredictOptions, given_source
from ft.tools.predict.write import WRITERS


def predict(
    model: ModelName,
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
    source = given_source(data)
    options = PredictOptions.of(
        base=base, choices=choices, system=system, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
    )
    named = commands.find(model, accept_changes=accept_changes)
    _check_out(out, Path(source.path), overwrite=overwrite)
    with heavy_imports():
        from ft.engine.data.read.inputs import find_inputs
        from ft.tools.predict.job import predict_file

    with StatusLine() as status:
        inputs = find_inputs(source, lambda text: status(Notice(text)))
        made = predict_file(commands.new_runner(named, Caller(status, heavy_imports)), inputs, out, options)
    added = " and ".join(f"`{name}`" for name in made.names)
    among = f", each the likeliest of {len(made.reader.choices)} answers" * bool(made.reader.choices)
    text = f"Wrote {made.columns.rows:,} rows to {near(out.absolute())}, with {added}{among}."
    new_console().print(plain(text), soft_wrap=True)


def _check_out(out: Path, data: Path, *, overwrite: bool) -> None:
    if out.suffix.lower() not in WRITERS or out.is_dir():
        raise UserError("--out", "its name does not say what format to write", f"end it in {', '.join(WRITERS)}")
    if out.exists() and data.exists() and out.samefile(data):
        raise UserError("--out", "this is the input", "choose another file")
    if out.exists() and not overwrite:
        raise UserError(str(out), "this file exists", "add `--overwrite` to replace it, or choose another `--out`")
