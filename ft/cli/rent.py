"""Prints what `ft check --gpu` finds."""

from typing import TYPE_CHECKING

from rich.console import Console

from ft.cli.terminal import plain, print_table
from ft.recipes.units import gigabytes
from ft.tools.rent.cards import Rental

if TYPE_CHECKING:
    from ft.tools.rent.quote import Quote


def print_quote(console: Console, quote: "Quote", price: float | None, others: list[Rental]) -> None:
    rental = quote.rental
    rows = [("fits", "yes" if quote.job else "no")]
    if quote.memory and quote.host_memory:
        least = "" if quote.job else "at least "
        assumed = "" if rental.stated_host_memory else ", which is assumed (`--host-memory`)"
        rows.append(
            ("each card", f"{least}{gigabytes(quote.memory.peak)} of {gigabytes(rental.hardware().free_memory)} free")
        )
        rows.append(("host", f"{gigabytes(quote.host_memory)} of {gigabytes(rental.host_memory)}{assumed}"))
    if quote.hours:
        rows.append(("hours", _span(quote.hours)))
    if cost := quote.cost(price):
        rows.append(("cost", f"{cost[0]:,.2f} to {cost[1]:,.2f}, at {price:g} an hour for all cards"))
    if problem := quote.problem:
        rows += [("why", f"{problem.where}: {problem.cause}"), ("fix", problem.fix)]
    if others:
        rows.append(("fits on", "\n".join(f"`{flags(each)}`" for each in others)))
    print_table(console, f"\nOn {rental}", rows)


def print_quotes(console: Console, quotes: list["Quote"], price: float | None) -> None:
    rows = [("card", "has", "fits", "peak", "host", "hours", *["cost"] * (price is not None), "how")]
    for quote in quotes:
        peak, host = (gigabytes(x) if x else "" for x in (quote.memory and quote.memory.peak, quote.host_memory))
        has = f"{quote.rental.card.gigabytes} GB"
        spans = [_span(quote.hours), *[_span(quote.cost(price))] * (price is not None)]
        rows.append((str(quote.rental), has, "yes" if quote.job else "no", peak, host, *spans, _how(quote)))
    print_table(console, "\nCards", rows)
    if not (rental := quotes[0].rental).stated_host_memory:
        console.print(plain(f"\nThe host is taken to have {gigabytes(rental.host_memory)}; see `--host-memory`."))


def flags(rental: Rental) -> str:
    host = f" --host-memory {rental.host_memory / 1e9:g}GB" if rental.stated_host_memory else ""
    return f"--gpu {rental}{host}"


def _span(pair: list[float] | None) -> str:
    return f"{pair[0]:,g} to {pair[1]:,g}" if pair else ""


def _how(quote: "Quote") -> str:
    """The choices that cost time, or the key that rules the card out."""
    if not quote.job:
        return "" if quote.memory or not quote.problem else f"see `{quote.problem.where}`"
    choices = quote.job.provisional_plan.choices
    costly = (key for key in ("parallel", "recompute", "offload") if key in choices and choices[key].choice != "none")
    return ", ".join(f"{key} {choices[key].choice}" for key in costly)
