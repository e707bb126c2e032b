import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ft.cli.display import Display, print_plan
from ft.cli.options import Json, Overrides, RecipePath, Trust
from ft.cli.terminal import only_json_on_stdout, plain, print_json, print_table
from ft.engine.core.imports import heavy_imports
from ft.recipes.load import load_recipe
from ft.recipes.schema import method_of
from ft.tools.trusting import admit_recipe

_REPEATED = re.compile(r"([<\[][^<>\[\]\s]{1,40}[>\]])\1{3,}")  # an attachment's tokens
_BAR_WIDTH = 30
_OPEN, _CLOSE = "[[", "]]"


def check(
    recipe: RecipePath,
    overrides: Overrides = None,
    show: Annotated[
        int, typer.Option(min=0, metavar="N", help="Print N rows with their supervised tokens marked.")
    ] = 0,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the tokens and labels as JSON lines.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let `--dump` replace another file.")] = False,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Do all that `run` would before loading weights: the recipe, a report on the data, and the plan."""
    valid = load_recipe(recipe, overrides or [])
    admit_recipe(valid, recipe, trust=trust)
    with heavy_imports():
        from ft.engine.train.job import prepare
        from ft.tools.check import check_dump_path, dump_rows, show_rows, summarise

    if dump:
        check_dump_path(dump, valid, overwrite=overwrite)
    with only_json_on_stdout(as_json), Display() as display:
        job = prepare(valid, display)
        if dump:
            dump_rows(job, dump)
        summary, shown = summarise(job), list(show_rows(job, show))
    if as_json:
        print_json({**summary, "shown": shown})
        return
    console = display.console
    print_table(console, "\nJob", job.description().items())
    _print_data(console, summary)
    print_plan(console, job.provisional_plan)
    _print_rows(console, shown)
    if dump:
        console.print(plain(f"\nThe tokens are in {dump}"), soft_wrap=True)
    if method_of(valid).needs_rewards and not job.code.rewards:
        console.print(plain("\nTo train, add at least one reward under `grpo.rewards`."))


def _print_data(console: Console, summary: dict[str, Any]) -> None:
    train, saved = summary["train"], summary["savings"]
    counts = "{read:,} read, {skipped:,} skipped, {left_out:,} left out, {cut:,} cut: {path}"
    rows = [("rows", counts.format(**each)) for each in summary["sources"]]
    rows.append(("duplicates", f"{train['duplicate_rows']:,} rows repeat an earlier one"))
    if summary["eval"]:
        rows.append(("leaks", f"{summary['rows_in_train_and_eval']:,} eval rows have a prompt that is trained"))
    padding, planned = (1 - saved[name] / saved["padded"] for name in ("padding_free", "planned"))
    first_steps = f"of the tokens that padded steps compute (first {saved['steps']} steps)"
    rows.append(("savings", f"no padding saves {padding:.0%}, and the plan {planned:.0%}, {first_steps}"))
    rows.append(("lengths", "{min:,} to {max:,} tokens, median {median:,}".format(**train["lengths"])))
    most = max(each["rows"] for each in train["histogram"])
    for each in train["histogram"]:
        bar = "#" * -(-each["rows"] * _BAR_WIDTH // most)
        rows.append(("", f"{each['from']:>6,} to {each['to']:<6,} {bar:<{_BAR_WIDTH}} {each['rows']:,}"))
    print_table(console, "\nData", rows)


def _print_rows(console: Console, shown: list[dict[str, Any]]) -> None:
    if shown:
        console.print(plain(f"\nRows (supervised tokens are between {_OPEN} and {_CLOSE})", "bold"))
    for sequence in shown:
        side = f", {sequence['side']}" if sequence["side"] else ""
        console.print(plain(f"\n--- {sequence['where']}{side}, {sequence['tokens']:,} tokens", "cyan"), soft_wrap=True)
        for attachment in sequence["attachments"]:
            about = "{name}: {size}, {tokens:,} tokens".format(**attachment)
            console.print(plain(about, "cyan"), soft_wrap=True)
        if sequence["attachments"]:
            sequence["parts"] = [x | {"text": _REPEATED.sub(_counted, x["text"])} for x in sequence["parts"]]
        parts = (
            plain(f"{_OPEN}{part['text']}{_CLOSE}", "bold green") if part["supervised"] else plain(part["text"])
            for part in sequence["parts"]
        )
        console.print(Text().join(parts), soft_wrap=True)


def _counted(repeated: re.Match[str]) -> str:
    return f"{repeated[1]}x{len(repeated[0]) // len(repeated[1])}"
