"""ft's side of the benchmark: an ordinary run."""

from typing import Any

from ft.engine.events import Event, Stepped
from ft.recipes.load import load_recipe
from ft.tools.bench.child import serve, tell_step


def train(task: dict[str, Any]) -> None:
    from ft.engine.run import run_recipe

    def report(event: Event) -> None:
        if isinstance(event, Stepped):
            tell_step(task["device"], event.loss)

    run_recipe(load_recipe(task["recipe"]), overwrite=True, report=report)


if __name__ == "__main__":
    serve(train)
