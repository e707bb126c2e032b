import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ft.cli.display import Display, print_plan
from ft.cli.options import Json, Overrides, RecipePath, Trust
from ft.cli.rent import flags, print_quote, print_quotes
from ft.cli.terminal import only_json_on_stdout, plain, print_json, print_table
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.schema import method_of
from ft.tools.rent.cards import Rental, rentals
from ft.tools.trusting import admit_recipe

if TYPE_CHECKING:
    from ft.engine.train.job import Job, Survey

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
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME[xN]", help="Plan for cards that are not here: `H100x2`, `4090`, `all`.")
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="With `--gpu`: the machine's memory. 256GB a card if not given.")
    ] = None,
    price: Annotated[
        float | None, typer.Option(metavar="PER_HOUR", help="With `--gpu`: what an hour of all the cards costs.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Do all that `run` would before loading weights: the recipe, a report on the data, and the plan."""
    rented = _rented(gpu, host_memory, price)
    valid = load_recipe(recipe, overrides or [])
    admit_recipe(valid, recipe, trust=trust)
    with heavy_imports():
        from ft.engine.train.job import survey
        from ft.tools.check import check_dump_path, dump_rows, show_rows
        from ft.tools.rent.quote import survey_for

    if dump:
        check_dump_path(dump, valid, overwrite=overwrite)
    with only_json_on_stdout(as_json), Display() as display:
        found = survey_for(rented[0], valid, display) if rented else survey(valid, display)
        if dump:
            dump_rows(found, dump)
        shown = list(show_rows(found, show))
    if rented:
        _check_elsewhere(found, rented, price, shown, display.console, as_json=as_json)
    else:
        _check_here(found, shown, display, as_json=as_json)
    if as_json:
        return
    console = display.console
    _print_rows(console, shown)
    if dump:
        console.print(plain(f"\nThe tokens are in {dump}"), soft_wrap=True)
    if method_of(valid).needs_rewards and not found.code.rewards:
        console.print(plain("\nTo train, add at least one reward under `grpo.rewards`."))


def _rented(gpu: str | None, host_memory: str | None, price: float | None) -> list[Rental]:
    if price is not None and not 0 <= price < math.inf:
        raise UserError("--price", f"{price} is not a price", "give a number such as 2.5")
    if gpu is not None:
        return rentals(gpu, host_memory)
    if host_memory is not None or price is not None:
        flag = "--price" if host_memory is None else "--host-memory"
        raise UserError(flag, "this describes a rented machine", "add `--gpu NAME`")
    return []


def _check_here(found: "Survey", shown: list[dict[str, Any]], display: Display, *, as_json: bool) -> None:
    from ft.engine.plan.memory import DoesNotFit
    from ft.engine.train.job import planner_here
    from ft.tools.check import summarise, summarise_data

    try:
        with only_json_on_stdout(as_json), display:
            job = found.job(planner_here(found, display))
    except DoesNotFit as refusal:
        if as_json:
            answer = {"plan": None, "memory": refusal.needs.as_json(), "problem": vars(refusal.problems[0])}
            print_json({**summarise_data(found), "fits": False, **answer, "shown": shown})
        raise
    if as_json:
        print_json({**summarise(job), "shown": shown})
    else:
        _print_job(display.console, job, summarise(job))


def _check_elsewhere(
    found: "Survey",
    rented: list[Rental],
    price: float | None,
    shown: list[dict[str, Any]],
    console: Console,
    *,
    as_json: bool,
) -> None:
    from ft.tools.check import summarise, summarise_data
    from ft.tools.rent.quote import BASIS, quote, rentals_that_fit

    first, *others = quotes = [quote(found, each) for each in rented]
    job = None if others else first.job
    summary = summarise(job) if job else summarise_data(found)
    fitting = [] if others or job else rentals_that_fit(found, first.rental)
    if as_json:
        answer = {"cards": [each.as_json(price) for each in quotes]} if others else first.as_json(price)
        answer |= {} if others else {"fits_on": list(map(flags, fitting))}
        print_json({**summary, **answer, "estimate": BASIS, "shown": shown})
        return
    if job:
        _print_job(console, job, summary)
    if others:
        print_quotes(console, quotes, price)
    else:
        print_quote(console, first, price, fitting)
    console.print(plain(f"\n{BASIS}"))


def _print_job(console: Console, job: "Job", summary: dict[str, Any]) -> None:
    print_table(console, "\nJob", job.description().items())
    _print_data(console, summary)
    print_plan(console, job.provisional_plan)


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
