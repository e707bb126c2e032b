from pathlib import Path
from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import AcceptChanges, ApiKeyEnv, Concurrency, ModelName, SchemaFile, Trust, Url
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain, spent
from ft.engine.core.imports import heavy_imports
from ft.recipes.schema import Source
from ft.tools.options import USUAL_REQUESTS, PredictOptions, given_source
from ft.tools.table.output import check_output


def predict(
    model: ModelName,
    data: Annotated[str, typer.Option(metavar="FILE", help="The rows to answer.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .xlsx, .jsonl or .parquet.", show_default=False)],
    base: Annotated[bool, typer.Option("--base", help="Ask the base model.")] = False,
    choices: Annotated[
        str, typer.Option(metavar="auto|off|A,B,C", help="Answer only with one of these. `auto`: the run's labels.")
    ] = "auto",
    schema: SchemaFile = "auto",
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Another system prompt than the run's; an empty one is none.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Cut an answer off here.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, max=10, metavar="T", help="Sample free answers.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For sampling.")] = 0,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook to answer.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of a text file, such as cp1250.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
    url: Url = None,
    api_key_env: ApiKeyEnv = None,
    concurrency: Concurrency = USUAL_REQUESTS,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Answer each row of a file. Run again, it goes on where it stopped."""
    source = given_source(data)
    options = PredictOptions.of(
        base=base,
        choices=choices,
        schema=schema,
        system=system,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        sheet=sheet,
        encoding=encoding,
        url=url,
        api_key_env=api_key_env,
        concurrency=concurrency,
    )
    if url is not None:
        _predict_remotely(model, source, out, options, overwrite=overwrite)
        return
    named = commands.find(model, accept_changes=accept_changes, trust=trust)
    check_output(out, source, overwrite=overwrite)
    with heavy_imports():
        from ft.tools.predict.job import predict_file

    with StatusLine() as status:
        made = predict_file(commands.new_runner(named, Caller(status, heavy_imports)), source, out, options)
    *first, last = (f"`{name}`" for name in made.added)
    among = f", each the likeliest of {made.choices} answers" * bool(made.choices)
    text = f"Wrote {made.rows:,} rows to {near(out.absolute())}, with {', '.join(first)} and {last}{among}."
    text += f" {made.cut_off:,} answers were cut off; `--max-new-tokens` allows more." * bool(made.cut_off)
    new_console().print(plain(text), soft_wrap=True)


def _predict_remotely(name: str, source: Source, out: Path, options: PredictOptions, *, overwrite: bool) -> None:
    from ft.tools.remote.client import RemoteModel
    from ft.tools.remote.predict import predict_file

    with StatusLine() as status:
        model = RemoteModel(name, options, status)
        made = predict_file(model, source, out, options, overwrite=overwrite)
    *first, last = (f"`{name}`" for name in made.added)
    text = f"Wrote {made.rows:,} rows to {near(out.absolute())}, with {', '.join(first)} and {last}."
    text += f" {made.cut_off:,} answers were cut off; `--max-new-tokens` allows more." * bool(made.cut_off)
    text += f" {made.failed:,} rows failed; the same command asks only those again." * bool(made.failed)
    new_console().print(plain(text + spent(model.tokens)), soft_wrap=True)
