"""The whole job: recipe, data, plan, model, comparison, training, saving."""

from pathlib import Path

import torch

from ft.engine.data.corpus import Rows
from ft.engine.data.schedule import make_step
from ft.engine.events import Evaluated, Notice, Planned, Report, Stepped, Summary, Working
from ft.engine.job import Job, prepare
from ft.engine.losses import sft_loss
from ft.engine.model.load import load_model
from ft.engine.model.model import Model
from ft.engine.model.save import save_model
from ft.engine.plan.plan import Plan
from ft.engine.plan.verify import Comparison
from ft.engine.step import Stepper
from ft.engine.store.folder import RunFolder
from ft.engine.trainers.sft import SftTrainer
from ft.errors import RunError
from ft.recipes.schema import Recipe

_EVALUATION_ROWS = 64
_OUT_OF_MEMORY = (
    "The device ran out of memory. Lower `engine.micro_batch_tokens`, or set `engine.recompute: all`: "
    "neither changes the result. `model.quantize: 4bit` and a lower `data.max_length` save more."
)


def run_recipe(recipe: Recipe, *, overwrite: bool, report: Report) -> Summary:
    folder = RunFolder(Path(str(recipe.output)))
    folder.check_usable(overwrite=overwrite)
    job = prepare(recipe, report)
    with folder.locked():
        if not overwrite and folder.holds_finished(job.recipe, job.corpus.digest):
            report(Notice(f"This run has already finished in {folder.path}. Add --overwrite to train it again."))
            return folder.summary()
        try:
            model, plan = _load_and_compare(job, report)
            folder.begin(job.recipe, plan.as_json(), job.corpus.digest)
            with folder.recording_the_end():
                report(Planned(_description(job, model), plan, len(job.schedule)))
                with model.taking(plan.route):
                    _train(job, model, folder, report)
                report(Working("Saving the model"))
                save_model(model, job.base.tokenizer, folder.model)
        except (torch.OutOfMemoryError, MemoryError):
            raise RunError(_OUT_OF_MEMORY) from None
    return folder.summary()


def _load_and_compare(job: Job, report: Report) -> tuple[Model, Plan]:
    recipe, planner = job.recipe, job.planner
    report(Working("Loading the weights"))
    model = load_model(recipe, job.base, planner.hardware.device, planner.needs.dtype, job.end_of_turn)
    report(Working("Comparing the fast path with plain PyTorch"))
    device = planner.hardware.name, planner.hardware.triton_interpreter
    weights = recipe.model.name, recipe.model.quantize, job.base.config.to_dict(), planner.needs.dtype
    return model, planner.verified(Comparison(model, (device, weights, list(model.trainable))))


def _description(job: Job, model: Model) -> dict[str, str]:
    trained = f"{sum(weight.numel() for weight in model.trainable.values()):,} weights"
    if model.trained_tokens:
        trained += f", with the embeddings of {' '.join(model.trained_tokens)}"
    return {**job.description(), "trained": trained}


def _train(job: Job, model: Model, folder: RunFolder, report: Report) -> None:
    train = job.recipe.train
    stepper = Stepper(model, sft_loss, train, job.corpus.train.where)

    def record(line: Stepped | Evaluated) -> None:
        folder.append(line)
        report(line)

    def evaluate(step: int) -> None:
        is_due = step in (0, len(job.schedule)) or (train.eval_every and step % train.eval_every == 0)
        if job.corpus.eval and is_due:
            record(Evaluated(step, _evaluation_loss(stepper, job.corpus.eval)))

    def after_step(line: Stepped) -> None:
        record(line)
        evaluate(line.step)

    trainer = SftTrainer(job.recipe, job.base.tokenizer, stepper, job.schedule, after_step)
    evaluate(0)
    trainer.train()
    if not all(weight.isfinite().all() for weight in model.trainable.values()):
        raise RunError(
            "The last step left weights that are not finite, so no model was saved. Lower `train.learning_rate`."
        )


def _evaluation_loss(stepper: Stepper, rows: Rows) -> float:
    """The mean over all supervised tokens of the set."""
    total = 0.0
    for start in range(0, len(rows), _EVALUATION_ROWS):
        step = make_step(rows, 0, range(start, min(start + _EVALUATION_ROWS, len(rows))))
        total += stepper.measure(step) * step.supervised_tokens
    return total / int(rows.supervised.sum())
