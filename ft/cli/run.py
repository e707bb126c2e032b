import shlex
import sys
from typing import Annotated

import typer

from ft.cli.display import Display
from ft.cli.options import Overrides, RecipePath
from ft.cli.terminal import plain
from ft.engine.events import Summary
from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe

_TRY_IT = (
    "import sys, peft, transformers as t; path, text = sys.argv[1:]; "
    "ask = t.pipeline('text-generation', {model}, tokenizer=path); "
    "print(ask([dict(role='user', content=text)] if ask.tokenizer.chat_template else text, return_full_text=False))"
)


def run(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that is in the output folder.")
    ] = False,
) -> None:
    """Train a model as the recipe says."""
    valid = load_recipe(recipe, overrides or [])
    from ft.engine.run import run_recipe

    with Display() as display:
        summary = run_recipe(valid, overwrite=overwrite, report=display)
    _print_ending(display, summary, valid)


def _print_ending(display: Display, summary: Summary, recipe: Recipe) -> None:
    console, last_step = display.console, display.last_step or f"loss {summary.loss:.4f}"
    evaluation = "" if summary.eval_loss is None else f"  eval loss {summary.eval_loss:.4f}"
    console.print(plain(f"\nFinished {summary.steps} steps: {last_step}{evaluation}.", "bold green"))
    console.print(plain(f"The {'adapter' if recipe.lora else 'model'} is in {summary.model}"), soft_wrap=True)
    code = _TRY_IT.format(model="peft.AutoPeftModelForCausalLM.from_pretrained(path)" if recipe.lora else "path")
    command = f'{shlex.quote(sys.executable)} -c "{code}" {shlex.quote(str(summary.model))} "Your question"'
    console.print(plain(f"It loads without ft. To try it, type:\n  {command}"), soft_wrap=True)
