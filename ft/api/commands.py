"""What the commands and the Python functions both call. Each checks its input before it imports torch."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ft.engine.core.events import Report, Summary
from ft.engine.model.libraries import use_huge_pages
from ft.engine.store.run import StoredRun
from ft.errors import UserError, quoted
from ft.recipes.schema import Recipe, method_of
from ft.tools.export.order import Order
from ft.tools.options import EvalOptions, ExportOptions
from ft.tools.stored import Named, open_run_or_model
from ft.tools.table.output import check_output

if TYPE_CHECKING:
    from ft.tools.audit.job import Audit
    from ft.tools.evaluate.compare import Evaluation
    from ft.tools.export.ship import Shipped
    from ft.tools.runner import Runner


@dataclass(frozen=True)
class Caller:
    report: Report
    importing: Callable[[], AbstractContextManager[None]]  # the block in which torch and transformers are imported


@dataclass(frozen=True)
class Exported:
    order: Order
    shipped: "Shipped"

    def upload(self) -> str | None:
        """Pushes it to the Hub, if that was asked for, and returns its address."""
        push = self.order.push
        return push.upload(self.shipped.files, f"Export {self.order.name}") if push else None


def run(recipe: Recipe, caller: Caller, *, overwrite: bool, accept_changes: bool) -> Summary:
    use_huge_pages()
    with caller.importing():
        from ft.engine.train.run import run_recipe

    return run_recipe(recipe, overwrite=overwrite, accept_changes=accept_changes, report=caller.report)


def find(model: Any, *, accept_changes: bool = False, trust: bool = False, checkpoint: int | None = None) -> Named:
    if not isinstance(model, str | os.PathLike):
        fix = "give a run's folder, such as `summary.output`, a model's folder or a Hub name"
        raise UserError("model", f"{quoted(model)} is not a path or a name", fix)
    return open_run_or_model(model, accept_changes=accept_changes, trust=trust, checkpoint=checkpoint)


def new_runner(model: Named, caller: Caller, media: tuple[str, ...] = ()) -> "Runner":
    """What `chat` and `predict` ask. It loads the weights when they are first needed."""
    with caller.importing():
        from ft.tools.runner import Runner
        from ft.tools.trained import Trained

    return Runner(Trained.open(model, caller.report).with_media(media))


def evaluate(
    model: Any, caller: Caller, *, accept_changes: bool = False, trust: bool = False, **values: Any
) -> "Evaluation":
    options = EvalOptions.of(**values)
    named = find(model, accept_changes=accept_changes, trust=trust, checkpoint=options.checkpoint)
    is_local = options.against and options.url is None
    other = find(options.against, accept_changes=accept_changes, trust=trust) if is_local else None
    if runs := [each for each in (named, other) if isinstance(each, StoredRun)]:
        runs[0].check_rewards_can_run()  # its rewards and tools serve both models
    with caller.importing():
        from ft.tools.evaluate import compare

    return compare.evaluate(named, options, caller.report, other)


def export(model: Any, caller: Caller, *, accept_changes: bool = False, trust: bool = False, **values: Any) -> Exported:
    options = ExportOptions.of(**values)
    order = Order.of(find(model, accept_changes=accept_changes, trust=trust, checkpoint=options.checkpoint), options)
    with caller.importing():
        from ft.tools.export import ship

    return Exported(order, ship.export(order, caller.report))


def audit(run: Any, caller: Caller, out: Path | None, *, overwrite: bool, accept_changes: bool, trust: bool) -> "Audit":
    named = find(run, accept_changes=accept_changes, trust=trust)
    if isinstance(named, str):
        raise UserError(named, "this is not a run, so it has no training rows", "give the folder that `ft run` wrote")
    if method_of(named.recipe).generates:
        fix = "audit a run whose rows have answers, pairs or ratings"
        raise UserError(str(named.path), "its rows are only prompts, so they have no answers that could be wrong", fix)
    if out:
        data = named.recipe.data
        check_output(out, *data.train, *(data.eval if isinstance(data.eval, list) else []), overwrite=overwrite)
    with caller.importing():
        from ft.tools.audit import job

    return job.audit(named, out, caller.report)
