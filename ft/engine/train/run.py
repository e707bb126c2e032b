"""The whole job: recipe, data, plan, model, comparison, training, saving."""

from contextlib import ExitStack, suppress
from pathlib import Path

from ft.engine.core.events import Event, Notice, Report, Summary, Working
from ft.engine.core.process_group import OtherProcessFailed
from ft.engine.core.stop import StopRequest
from ft.engine.device.memory import is_out_of_memory
from ft.engine.parallel.environment import exit_quietly, find_launch
from ft.engine.parallel.join import is_connection_error, joined
from ft.engine.store.folder import Pause, RunFolder, StartFlags
from ft.engine.train.disk import check_disk
from ft.engine.train.job import Job, prepare
from ft.engine.train.resume import Start, find_start
from ft.errors import RunError, UserError
from ft.recipes.schema import Recipe, method_of

_OUT_OF_MEMORY = (
    "The device ran out of memory. Set a lower `engine.memory_limit`, or `engine.offload: all`: neither changes the "
    "result. `model.quantize: 4bit` and a lower `data.max_length` save more."
)


def run_recipe(recipe: Recipe, *, overwrite: bool, report: Report, accept_changes: bool = False) -> Summary:
    refuse_without_rewards(recipe)
    stop = StopRequest(report, announces=not (place := find_launch()) or place.rank == 0)
    flags = StartFlags(overwrite, accept_changes)
    try:
        summary = (run_as_rank if place else _run_or_launch)(recipe, flags, report, stop)
    except Exception as error:
        if not place or not (isinstance(error, OtherProcessFailed) or is_connection_error(error)):
            raise
        exit_quietly(getattr(error, "exit_status", 1))
    stop.pass_on()
    return summary


def run_as_rank(recipe: Recipe, flags: StartFlags, report: Report, stop: StopRequest) -> Summary:
    place, folder = find_launch(), RunFolder(Path(str(recipe.output)))
    assert place is not None
    with joined(place, recipe.engine.device, report) as process_group:
        report = report if process_group.is_main else lambda event: None
        process_group.on_main(lambda: check_folder(folder, flags, report))
        job = prepare(recipe, report, process_group, flags)
        first, *others = process_group.gather(job.identity)
        if any(other != first for other in others):
            process_group.on_main(_refuse_unequal_machines)
        return _run(job, folder, flags, report, stop)


def _run_or_launch(recipe: Recipe, flags: StartFlags, report: Report, stop: StopRequest) -> Summary:
    folder, report = RunFolder(Path(str(recipe.output))), without_repeats(report)
    check_folder(folder, flags, report)
    return run_job(prepare(recipe, report, flags=flags), flags, report, stop)


def run_job(job: Job, flags: StartFlags, report: Report, stop: StopRequest) -> Summary:
    """Trains a prepared job, here or in as many processes as its plan has."""
    folder = RunFolder(Path(str(job.recipe.output)))
    # With no lock, so that nothing is written to a finished run.
    if (folder.record() or {}).get("status") == "finished" and find_start(job, folder, flags, report).is_finished:
        return folder.summary()
    if (processes := job.planner.mesh.processes) == 1:
        return _run(job, folder, flags, report, stop)
    from ft.engine.parallel.launch import launch

    report(Working(f"Starting {processes} processes"))
    try:
        with stop.deferred():
            launch("ft.engine.train.worker", job.recipe, processes, flags, report, stop)
    finally:
        _close_abandoned(folder, "stopped" if stop.number else "failed")
    if stop.number and folder.record() is None:
        stop.pass_on()
    return folder.summary()


def refuse_without_rewards(recipe: Recipe) -> None:
    if method_of(recipe).needs_rewards and not recipe.grpo.environment:  # which may have a reward of its own
        _require_rewards(recipe.grpo.rewards)


def _require_rewards(rewards: object) -> None:
    if not rewards:
        fix = "add one, as in `grpo: {rewards: [exact_match]}`; an environment may have `get_reward` instead"
        raise UserError("grpo.rewards", "GRPO needs at least one reward", fix)


def check_folder(folder: RunFolder, flags: StartFlags, report: Report) -> None:
    if not flags.overwrite and folder.restore_record():
        report(Notice(f"Warning: {folder.path / 'run.json'} was damaged, and is restored from the newest checkpoint."))
    folder.check_usable(overwrite=flags.overwrite)


def _run(job: Job, folder: RunFolder, flags: StartFlags, report: Report, stop: StopRequest) -> Summary:
    if job.code.toolbox:
        job.process_group.on_main(lambda: _require_rewards(job.code.rewards))
    with ExitStack() as stack:

        def lock_and_find_start() -> Start:
            stack.enter_context(folder.locked())
            if not (start := find_start(job, folder, flags, report)).is_finished:
                folder.refuse_to_replace(job.more_files)
                check_disk(job, folder)
            return start

        if not (start := job.process_group.on_main(lock_and_find_start)).is_finished:
            try:
                _train(job, folder, start, report, stop, flags.pause)
            except Exception as error:
                if is_out_of_memory(error):
                    raise RunError(_OUT_OF_MEMORY) from None
                raise
        return job.process_group.on_main(folder.summary)


def _train(job: Job, folder: RunFolder, start: Start, report: Report, stop: StopRequest, pause: Pause | None) -> None:
    # Importing TRL takes seconds, so bad input is refused first.
    from ft.engine.train.retained_text import retained_text
    from ft.engine.train.training import Training, load_and_compare

    text = retained_text(job, folder, start, report)
    training = Training(job, folder, start, *load_and_compare(job, start, report), report, stop, pause, text)
    with stop.deferred(), training.trainer() as trainer:
        trainer.train()


def without_repeats(report: Report) -> Report:
    """Drops repeated messages, because the processes that ft starts check the recipe and folder again."""
    said: set[Event] = set()

    def say(event: Event) -> None:
        if isinstance(event, Notice | Working):
            if event in said:
                return
            said.add(event)
        report(event)

    return say


def _close_abandoned(folder: RunFolder, status: str) -> None:
    """Records the end of a run whose rank 0 was killed before it could."""
    if (folder.record() or {}).get("status") == "running":
        with suppress(UserError, OSError), folder.locked():
            folder.end(status)


def _refuse_unequal_machines() -> None:
    cause = "the processes do not all have the same recipe, model and data"
    raise UserError("engine.processes", cause, "give every machine the same files")
