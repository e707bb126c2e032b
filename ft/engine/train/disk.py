"""Refuses a run whose checkpoints would not fit on the disk."""

from ft.engine.plan.estimate import OPTIMIZER_BYTES
from ft.engine.store.folder import RunFolder
from ft.engine.train.job import Job
from ft.errors import UserError
from ft.recipes.units import fitting_size

_SMALL_FILES = 10e6  # the tokenizer, the metrics and the rest


def check_disk(job: Job, folder: RunFolder) -> None:
    recipe, model, train = job.recipe, job.planner.model, job.recipe.train
    trained = model.adapter_parameters if recipe.lora else model.parameters
    optimizer = (trained - model.frozen_parameters) * OPTIMIZER_BYTES[train.optimizer]
    checkpoint = trained * (4 + 4 * bool(recipe.lora)) + optimizer
    steps = len(job.schedule)
    saves = -(-steps // train.save_every) if isinstance(train.save_every, int) and not job.eval_every else steps
    kept = min(saves, train.keep_checkpoints + bool(job.eval_every))
    # An old checkpoint goes only once the new one is whole.
    needed = max(min(saves, kept + 1) * checkpoint, kept * checkpoint + 4 * trained) + _SMALL_FILES
    free = folder.free_bytes() + folder.checkpoints.bytes_used()
    if needed > free:
        cause = f"the disk has {fitting_size(free)} free, and checkpoints and the model need {fitting_size(needed)}"
        fewer = ", lower `train.keep_checkpoints`," * (train.keep_checkpoints > 1)
        raise UserError(str(folder.path), cause, f"free some space{fewer} or put `output` on another disk")
