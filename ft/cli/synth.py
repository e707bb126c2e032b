from pathlib import Path
from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import MODEL_HELP, AcceptChanges, ApiKeyEnv, Concurrency, Trust, Url
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain, spent, typed
from ft.engine.core.events import Notice, Working
from ft.engine.core.imports import heavy_imports
from ft.tools.options import USUAL_REQUESTS, SynthOptions, given_source
from ft.tools.table.output import check_output


def synth(
    documents: Annotated[
        str, typer.Argument(metavar="DOCUMENTS", help="A folder, pattern or file of documents.", show_default=False)
    ],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP, show_default=False)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl, .csv, .xlsx or .parquet.", show_default=False)],
    rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="In all; else three for each passage.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Drop a reply that is longer.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, max=2, metavar="T", help="For sampling.")] = 0.7,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For sampling.")] = 0,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of the text files, such as cp1250.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
    url: Url = None,
    api_key_env: ApiKeyEnv = None,
    concurrency: Concurrency = USUAL_REQUESTS,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Have a model write questions and answers about documents. Run again, it goes on where it stopped."""
    from ft.tools.remote.client import RemoteModel
    from ft.tools.synth.job import synthesize
    from ft.tools.synth.passages import read_passages
    from ft.tools.synth.writers import RemoteWriter, Writer

    source = given_source(Path(documents), "DOCUMENTS").model_copy(update={"encoding": encoding})
    options = SynthOptions.of(
        rows=rows,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        url=url,
        api_key_env=api_key_env,
        concurrency=concurrency,
    )
    check_output(out, source, overwrite=overwrite)
    with StatusLine() as status:
        status(Working(f"Reading {documents}"))
        passages = read_passages(source, lambda text: status(Notice(text)))
        remote = None if url is None else RemoteModel(model, options, status)
        writer: Writer
        if remote:
            writer = RemoteWriter(remote, options)
        else:
            named = commands.find(model, accept_changes=accept_changes, trust=trust)
            with heavy_imports():
                from ft.tools.synth.local import LocalWriter

            writer = LocalWriter(commands.new_runner(named, Caller(status, heavy_imports)), options)
        made = synthesize(passages, writer, out, options, status)
    text = f"Wrote {made.rows:,} rows on {made.covered:,} of {made.passages:,} passages to {near(out.absolute())}."
    text += f" That is fewer than {made.wanted:,}, because the model found no more." * (made.rows < made.wanted)
    text += f"\n{made.dropped_text}{spent(remote.tokens if remote else None)}"
    text += f"\nA model wrote them, so read some. Then: ft init {typed(out.absolute())}"
    new_console().print(plain(text), soft_wrap=True)
