from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.display import Display, grpo_headline
from ft.cli.options import Overrides, RecipePath, Trust
from ft.cli.terminal import near, plain, print_table, typed
from ft.engine.core.events import Summary
from ft.engine.core.imports import heavy_imports
from ft.engine.parallel.environment import exit_quietly, find_launch
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe, method_of
from ft.tools.trusting import admit_recipe
from ft.tools.vllm_advice import vllm_advice


def run(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that is in the output folder.")
    ] = False,
    accept_changes: Annotated[
        bool,
        typer.Option(
            "--accept-changes",
            help="Go on although an upgrade has changed the rows' tokens, or the run to start from has changed.",
        ),
    ] = False,
    trust: Trust = False,
) -> None:
    """Train a model as the recipe says."""
    place = find_launch()
    try:
        valid = load_recipe(recipe, overrides or [])
        admit_recipe(valid, recipe, trust=trust)
    except UserError:
        if place and place.local_rank:  # the machine's first process reads the same file
            exit_quietly(2)
        raise
    with Display() as display:
        summary = commands.run(
            valid, Caller(display, heavy_imports), overwrite=overwrite, accept_changes=accept_changes
        )
    if not place or place.rank == 0:
        _print_ending(display, summary, valid)


def _outcome(summary: Summary, last_step: str) -> str:
    """The figures of the weights that ship."""
    is_earlier = summary.model_step not in (None, summary.steps)
    stored = grpo_headline(vars(summary)) or f"loss {summary.loss:.4f}"
    figures = [last_step if last_step and not is_earlier else stored]
    if summary.eval_loss is not None and summary.eval_reward is None:
        figures.append(f"eval loss {summary.eval_loss:.4f}")
    if summary.eval_accuracy is not None:
        figures.append(f"eval accuracy {summary.eval_accuracy:.3f}")
    if summary.eval_reward is not None:
        figures.append(f"eval reward {summary.eval_reward:.3f} (sampled)")
    shipped = f", and kept step {summary.model_step}" * is_earlier
    return f"Finished {summary.steps} steps{shipped}: {'  '.join(figures)}."


def _print_ending(display: Display, summary: Summary, recipe: Recipe) -> None:
    console = display.console
    console.print(plain(f"\n{_outcome(summary, display.last_step)}", "bold green"), soft_wrap=True)
    if summary.has_helped is False:
        console.print(
            plain("The run did not help: on the eval rows, the model is no better than before.", "bold yellow")
        )
    console.print(plain(f"The {'adapter' if recipe.lora else 'model'} is in {near(summary.model)}"), soft_wrap=True)
    folder = typed(summary.output)
    next_steps = {
        f"ft eval {folder}{'' if recipe.data.eval else ' --data FILE'}": "# did it help?",
        f"ft chat {folder}": "# talk to it",
        f"ft export {folder} --format merged": "# or gguf",
    }
    if not method_of(recipe).writes_text:
        del next_steps[f"ft chat {folder}"]
        next_steps[f"ft export {folder} --format merged"] = "# for transformers"
        next_steps[f"ft predict {folder} --data FILE --out FILE"] = "# score rows"
    print_table(console, "\nNext", next_steps.items())
    if advice := vllm_advice(summary.model):
        console.print(plain(advice, "dim"), soft_wrap=True)
