from typing import Annotated

import typer

from ft.cache import cache_root
from ft.cli.terminal import new_console, print_table
from ft.engine.store import eviction
from ft.recipes.units import fitting_size


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running command reads.")] = False,
) -> None:
    """Show the cache's place, size and limit."""
    limit = eviction.cache_limit()
    if clear:
        eviction.clear()
    size = sum(entry.size for entry in eviction.entries())
    rows = {
        "place": f"{cache_root()} (FT_CACHE_DIR)",
        "size": fitting_size(size) + ", which running commands read" * bool(clear and size),
        "limit": f"{fitting_size(limit)} ({eviction.LIMIT_VARIABLE}), and {eviction.KEPT_DAYS} days without use",
    }
    print_table(new_console(), "Cache", rows.items())
