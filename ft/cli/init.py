import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ft.cli.status import StatusLine
from ft.cli.terminal import new_console, plain, typed
from ft.errors import UserError
from ft.recipes.methods import METHODS

_Method = StrEnum("_Method", list(METHODS))  # type: ignore[misc]


def init(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A file, glob, folder or Hub data set.", show_default=False)
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to start from; else one that fits this machine.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The recipe; else named after the data.")] = None,
    method: Annotated[_Method | None, typer.Option(help="Else the one that the columns suggest.")] = None,
    answer: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to learn to write; or A,B,C for one JSON object.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="NAME", help="For `distill`: a model or run; else a larger one of the series.")
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="An Axolotl, LLaMA-Factory or TRL YAML file to convert."),
    ] = None,
) -> None:
    """Write a short recipe that fits the data and this machine, or convert another tool's."""
    with StatusLine() as status:
        if source:
            from ft.tools.convert.convert import write_converted

            for name, value in {"DATA": data, "--model": model, "--answer": answer, "--teacher": teacher}.items():
                if value:
                    raise UserError(name, "`--from` takes this from its file", "remove it, and edit the recipe")
            recipe = write_converted(source, method and method.value, out, status)
        else:
            from ft.tools.init.start import Options, write_recipe

            ask = partial(_ask, status) if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
            recipe = write_recipe(Options(data, model, out, method and method.value, answer, teacher), ask, status)
    console = new_console()
    console.print(plain(f"Wrote {recipe}:\n", "bold"), soft_wrap=True)
    console.print(plain(text := recipe.read_text(encoding="utf-8")), soft_wrap=True)
    first = "settle each FILL_IN, then " * ("FILL_IN" in text)
    console.print(plain("Next: ", "bold") + plain(f"{first}ft run {typed(recipe)}"), soft_wrap=True)


def _ask(status: StatusLine, question: str, choices: list[str]) -> str:
    status.clear()
    by_number = {str(number): choice for number, choice in enumerate(choices, start=1)}
    listed = "".join(f"\n  {number}. {choice}" for number, choice in by_number.items())
    status.console.print(plain(question, "bold") + plain(listed), soft_wrap=True)
    while True:
        reply = typer.prompt("Number", default="1", err=True).strip()
        if reply in by_number or reply in choices:
            return by_number.get(reply, reply)
