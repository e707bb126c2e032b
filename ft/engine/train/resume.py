"""Where a run starts, given what its folder holds. It changes nothing there."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.model.lineage import changed_parts
from ft.engine.store.checkpoint import Checkpoint
from ft.engine.store.folder import OVERWRITE_OR_MOVE, RunFolder, StartFlags
from ft.engine.store.identity import changed_keys
from ft.engine.store.run import StoredRun
from ft.engine.train.criterion import Criterion
from ft.engine.train.job import Job
from ft.errors import UserError, quoted
from ft.recipes.schema import generation_settings

_BY_CONTENT = {
    "model.name": "the model (`model.name`, or its files)",
    "model.revision": "the model's commit (`model.revision` was {})",
    "distill.teacher": "the teacher (`distill.teacher`, or its files)",
    "grpo.reward_models": "the `model` reward (its `run`, or its files)",
    "lora.start_from": "`lora.start_from` (or its files)",
    "data.schema": "`data.schema` (or its file)",
    "model.chat_template": "`model.chat_template` (or its file)",
}


@dataclass(frozen=True)
class Start:
    """Where a run starts. `record` is the run.json to resume from; for a new run it has only an `id`."""

    record: dict[str, Any] = field(default_factory=lambda: {"id": uuid.uuid4().hex})
    checkpoint: Checkpoint | None = None
    is_finished: bool = False
    lines: list[dict[str, Any]] = field(default_factory=list)  # of the metrics, up to the checkpoint
    uncounted: frozenset[int] = frozenset()  # steps whose evaluations have no say in which weights ship

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "eval_loss" in line]

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(job: Job, folder: RunFolder, flags: StartFlags, report: Report) -> Start:
    run = None if flags.overwrite else StoredRun.read(folder, job.recipe)
    if not (run and run.has_trained):
        return Start()  # it has nothing to lose
    record = run.record
    steps = len(job.schedule)
    planned = record["planned_steps"]
    _refuse_changes(job, folder, record, planned)
    ended_early = record.get("patience")
    if run.is_finished and (job.recipe.train.patience == ended_early if ended_early else steps == planned):
        if not (damage := run.model_damage()):
            report(Notice(f"This run has already finished in {folder.path}. Add `--overwrite` to train it again."))
            return Start(record, is_finished=True)
        report(Notice(f"This run has finished, but {folder.model} is damaged: {damage}. It is written again."))
    if (checkpoint := _newest_valid(folder, record, report)) is None:
        report(Notice(f"The run in {folder.path} ended before its first checkpoint, so it starts again from step 1."))
        return Start()
    if checkpoint.step < steps:
        _check_tokens(job, run, flags.accept_changes, report)
        report(Notice(f"Resuming from the checkpoint of step {checkpoint.step:,}."))
    if steps > planned:
        report(Notice(_extension_notice(job, planned, checkpoint.step)))
    start = Start(record, checkpoint, lines=[line for line in run.metrics if line["step"] <= checkpoint.step])
    if job.recipe.train.ship == "best":
        _check_best(folder, start, job.criterion)
    if job.recipe.train.ship == "auto":  # it cannot compare those made for a sweep's pause, or under another `ship`
        evaluated = {line["step"] for line in start.evaluations} - {0}
        return replace(start, uncounted=frozenset(evaluated - folder.row_figures(evaluated).keys()))
    return start


def _check_best(folder: RunFolder, start: Start, criterion: Criterion) -> None:
    """Finds now what would otherwise be found after the last step."""
    best = criterion.best(start.evaluations, after=0)
    if not best or (step := best["step"]) == start.step:
        return
    kept = next((each for each in folder.checkpoints if each.step == step), None)
    if problem := kept.damage() if kept else "it is missing":
        cause = f"the checkpoint of step {step:,}, which is the best so far, is damaged: {problem}"
        raise UserError(str(folder.path), cause, "restore it; or go on with `train.ship=last`; or add `--overwrite`")


def _refuse_changes(job: Job, folder: RunFolder, record: dict[str, Any], planned: int) -> None:
    now = job.identity
    changed = changed_keys(record["learned"], now["learned"])
    changed = {key.removesuffix("_checksums"): was for key, was in changed.items()}
    changed |= dict.fromkeys(changed_parts(record["origin"], job.origin))
    changes = [_BY_CONTENT.get(key, f"`{key}` (it was {{}})").format(_shown(was)) for key, was in changed.items()]
    if record.get("data") != now["data"]:
        changes.append("the data (the content of its files)")
    if not changes and now["planned_steps"] < planned:
        changes = [f"`train.max_steps` or `train.epochs` (it has {planned:,} steps, and can only be made longer)"]
    if changes:
        kind = "a finished" if record["status"] == "finished" else "an unfinished"
        cause = f"this folder holds {kind} run that differs in {', '.join(changes)}"
        raise UserError(str(folder.path), cause, f"undo the change to resume it; or {OVERWRITE_OR_MOVE}")


def _check_tokens(job: Job, run: StoredRun, is_accepted: bool, report: Report) -> None:
    """The same files give other tokens or masks once ft, or a library, has been corrected."""
    before = run.record["tokens"]
    now = job.corpus.token_digest
    if before == now or (before is None and _has_logged_counts(job, run)):
        return
    cause = "this version of ft or of its libraries makes other tokens or masks from the data than the run began with"
    if not is_accepted:
        fix = f"add `--accept-changes` to go on with the new ones; or {OVERWRITE_OR_MOVE}"
        raise UserError(str(run.path), cause, fix)
    report(Notice(f"Warning: {cause}. It goes on with the new ones."))


def _has_logged_counts(job: Job, run: StoredRun) -> bool:
    """Whether the rows of each step so far have as many tokens as it logged. Sampled ones are not counted."""
    if job.recipe.grpo.skip_idle:  # its steps have only some of their rows
        return True
    rows = job.corpus.train
    sampling = generation_settings(job.recipe)
    logged = [line for line in run.metrics if "loss" in line]
    for line, indices in zip(logged, job.schedule.row_indices(), strict=False):
        supervised = int(rows.supervised[indices].sum())
        given = (int(rows.tokens[indices].sum()) - supervised) * (sampling.generations if sampling else 1)
        if line["tokens"] - line["supervised_tokens"] != given:
            return False
        if not sampling and line["supervised_tokens"] != supervised:
            return False
    return True


def _shown(value: object) -> str:
    return "another" if isinstance(value, list | dict) or value == "block" else quoted(value).replace("None", "null")


def _newest_valid(folder: RunFolder, record: dict[str, Any], report: Report) -> Checkpoint | None:
    """The newest undamaged checkpoint, or None if the run never had one. If all are lost, it refuses."""
    for checkpoint in folder.checkpoints:
        if damage := checkpoint.damage():
            report(Notice(f"Warning: the checkpoint {checkpoint.path} is damaged ({damage}), and is skipped."))
        elif checkpoint.state()["run"] == record.get("id"):
            return checkpoint
    if record["status"] == "finished":
        fix = f"train on from its result with `model={folder.path} output=FOLDER`; or {OVERWRITE_OR_MOVE}"
        raise UserError(str(folder.path), "this finished run has no usable checkpoint to resume from", fix)
    if record["checkpoint"]:
        raise UserError(str(folder.path), "this unfinished run has no usable checkpoint", OVERWRITE_OR_MOVE)
    return None


def _extension_notice(job: Job, planned: int, done: int) -> str:
    steps, scheduler = len(job.schedule), job.recipe.train.scheduler
    text = f"The run grows from {planned:,} to {steps:,} steps. Its {scheduler} schedule is recomputed"
    rises = ", so the learning rate rises again" * (scheduler != "constant")
    return f"{text}{rises}: step {done + 1:,} has the rate that it would have in a new run of that length."
