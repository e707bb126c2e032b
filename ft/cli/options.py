"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from ft.recipes.shape import keys_under


def complete_key(incomplete: str) -> list[str]:
    blocks = {block: keys_under((block,)) for block in keys_under(())}
    keys = [f"{block}.{name}=" if name else f"{block}=" for block, names in blocks.items() for name in names or [""]]
    return [key for key in keys if key.startswith(incomplete)]


RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Dotted overrides, such as train.max_steps=20.",
        show_default=False,
        autocompletion=complete_key,
    ),
]
MODEL_HELP = "A run's or a sweep's folder, a model's folder, or a Hub name."
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Go on although the run's weights, or its base, have changed.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let the run's code run, and its judge be reached, from now on.")]
Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The model is behind OpenAI's API here, and gets your data.")
]
ApiKeyEnv = Annotated[
    str | None, typer.Option(metavar="VARIABLE", help="The environment variable that holds the key for --url.")
]
Concurrency = Annotated[int, typer.Option(min=1, metavar="N", help="How many requests --url gets at once.")]
SchemaFile = Annotated[
    str, typer.Option(metavar="auto|off|FILE", help="Hold answers to this JSON Schema. `auto`: the model's own.")
]
LlamaCppFolder = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where llama.cpp is, if it is not on PATH.")
]
