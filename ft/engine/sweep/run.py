"""A whole sweep: its trials' jobs, the rounds of halving, and the winner."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.engine.core.stop import StopRequest
from ft.engine.device.detect import detect
from ft.engine.model.origin import resolve_origin
from ft.engine.parallel.environment import find_launch
from ft.engine.store import atomic
from ft.engine.store.folder import Pause, RunFolder, StartFlags
from ft.engine.store.run import StoredRun
from ft.engine.store.sweep import BEST_RECIPE, SweepFolder, SweepRecord, Trial
from ft.engine.sweep import halving
from ft.engine.sweep.board import Board
from ft.engine.sweep.events import SweepReport, Turn
from ft.engine.sweep.measure import choose_measure, unseen_by_all
from ft.engine.sweep.runner import Runner
from ft.engine.sweep.workers import Workers, gpu_names
from ft.engine.train.arguments import warmup_steps
from ft.engine.train.job import Job
from ft.engine.train.resume import find_start
from ft.engine.train.run import check_folder, refuse_without_rewards, without_repeats
from ft.engine.train.settings import with_started_values
from ft.errors import RunError, UserError
from ft.recipes.grid import Combination
from ft.recipes.load import dump_recipe
from ft.recipes.rates import effective_alpha
from ft.recipes.schema import Recipe
from ft.recipes.secrets import hidden_overrides

_SHARED_KEYS = ("data.", "train.eval_every", "train.ship")
_START_ANEW = "give the same lists to resume it; or add `--overwrite` to replace it, or `output=FOLDER` to keep it"


def run_sweep(grid: Sequence[Combination], flags: StartFlags, report: SweepReport, *, keep_all: bool) -> SweepRecord:
    folder, say = SweepFolder(Path(str(grid[0].recipe.output))), without_repeats(report)
    _refuse_early(grid)
    folder.check_usable()
    names = [f"trial-{number:0{len(str(len(grid)))}}" for number in range(1, len(grid) + 1)]
    trials = [Trial(folder=name, overrides=hidden_overrides(x.overrides)) for name, x in zip(names, grid, strict=True)]
    if (stored := folder.record()) and not flags.overwrite:
        if [each.overrides for each in stored.trials] != [each.overrides for each in trials]:
            raise UserError(str(folder.path), "this folder holds a sweep over other keys or values", _START_ANEW)
        trials = stored.trials
    recipes = [x.recipe.model_copy(update={"output": str(folder.path / y)}) for x, y in zip(grid, names, strict=True)]
    if stored and not flags.overwrite:
        recipes, flags = _like_started_trials(recipes, flags)
    stop = StopRequest(report, more_follows=True)
    runner = Runner(lambda *event: board(*event), stop)
    turns, gpus = _first_turns(runner, recipes, flags, say)
    jobs = [runner.job(turn, say) for turn in turns]
    if (scored := unseen_by_all(jobs, say)) is not None:
        flags = flags._replace(scored=scored)
        runner.forget_jobs()
        jobs = [runner.job(replace(turn, flags=flags), say) for turn in turns]
    measure = choose_measure(jobs, say, keep_all=keep_all)
    _refuse_own_trials(folder, jobs)
    board = Board(folder, SweepRecord(measure=str(measure), trials=trials), jobs, measure, report)
    with ExitStack() as stack:
        stack.enter_context(RunFolder(folder.path).locked())
        if flags.overwrite:
            folder.remove({*names, *(each.folder for each in (stored.trials if stored else ()))})
            flags, stored = flags._replace(overwrite=False), None
        done = [_resume(board, number, flags) for number in range(len(jobs))]
        board.save()
        train = stack.enter_context(Workers(gpus, board, stop)).train if gpus else runner.train
        rounds = _Rounds(board, [replace(turn, flags=flags) for turn in turns], done, train, stop)
        try:
            best = rounds.winner(keep_all=keep_all)
        except KeyboardInterrupt:
            report(Notice("To resume, run the same command again, without --overwrite."))
            raise
        finally:
            board.close()
        is_as_before = stored and stored.best == names[best] and done[best] == trials[best].steps
        if not (is_as_before and (folder.path / BEST_RECIPE).exists()):  # it may have been edited since
            winner = grid[best].recipe.model_copy(update={"output": f"{folder.path}-best"})
            winner = resolve_origin(winner, lambda event: None, accept_changes=flags.accept_changes)
            winner = with_started_values(winner, StoredRun.open(folder.path / names[best]), lambda event: None)
            atomic.write_text(folder.path / BEST_RECIPE, dump_recipe(winner))
        board.record.best = names[best]
        board.save()
    return board.record


@dataclass
class _Rounds:
    """Every decision follows from the trials' marks, so a resumed sweep makes the same ones again."""

    board: Board
    turns: list[Turn]
    done: list[int]  # the steps that each trial had when this process found it
    train: Callable[[Sequence[Turn]], None]
    stop: StopRequest

    def winner(self, *, keep_all: bool) -> int:
        trials, cost = self.board.record.trials, self.board.measure.cost
        going = set(range(len(trials)))
        for share in () if keep_all else halving.SHARES:
            going -= self._halve(going, share)
        self._train(dict.fromkeys(going))
        # If those all failed, the one that came nearest takes their place.
        stopped = set(range(len(trials))) - going
        for number in sorted(stopped, key=lambda x: (-trials[x].steps, cost(trials[x].score or 0))):
            if not any(trial.status == "finished" for trial in trials):
                self._train({number: None})
        if not (finished := [number for number, trial in enumerate(trials) if trial.status == "finished"]):
            message = f"Every trial failed. {trials[0].folder}: {trials[0].error}"
            raise UserError("", message) if self.board.has_bad_input else RunError(message)
        return min(finished, key=lambda number: cost(trials[number].score or 0))

    def _halve(self, going: set[int], share: float) -> set[int]:
        """Trains up to this share of the steps. Returns the trials that stop there."""
        trials, jobs, compared = self.board.record.trials, self.board.jobs, list[dict[int, Pause]]()
        for peers in _equally_long(jobs):
            racing = [number for number in peers if number in going and trials[number].status != "failed"]
            pauses = {number: pause for number in racing if (pause := _pause(jobs[number], share, len(peers)))}
            if len(pauses) == len(racing) > 1:
                compared.append(pauses)
        unmarked = {x: pause for each in compared for x, pause in each.items() if pause.step not in trials[x].marks}
        self._train({number: pause for number, pause in unmarked.items() if self.done[number] <= pause.step})
        worse: set[int] = set()
        for pauses in compared:
            marks = {x: trials[x].marks[pause.step] for x, pause in pauses.items() if pause.step in trials[x].marks}
            worse |= halving.clearly_worse({x: self.board.measure.cost(mark) for x, mark in marks.items()})
        for number in sorted(worse):
            if trials[number].status == "stopped" and not trials[number].stopped_early:
                trials[number].stopped_early = True
                self.board.save(number)
        return worse

    def _train(self, pauses: Mapping[int, Pause | None]) -> None:
        trials = self.board.record.trials
        due = [self.turns[number] for number in sorted(pauses) if trials[number].status in ("waiting", "stopped")]
        self.train([replace(turn, flags=turn.flags._replace(pause=pauses[turn.trial])) for turn in due])
        self.stop.pass_on()


def _pause(job: Job, share: float, trials: int) -> Pause | None:
    steps = len(job.schedule)
    return halving.pause_at(share, trials, steps, warmup_steps(job.recipe, steps), len(job.corpus.eval or ()))


def _equally_long(jobs: Sequence[Job]) -> list[list[int]]:
    """Trials are compared only with those that see about as many rows, or the longest would always be ahead."""
    lengths: dict[int, list[int]] = {}
    for number, job in enumerate(jobs):
        rows = sum(map(len, job.schedule.row_indices()))
        lengths.setdefault(next((x for x in lengths if abs(x - rows) <= 0.05 * x), rows), []).append(number)
    return list(lengths.values())


def _like_started_trials(recipes: list[Recipe], flags: StartFlags) -> tuple[list[Recipe], StartFlags]:
    """Trials that have not begun treat their rows as the others did and take their rate, whatever today's defaults."""
    runs = [StoredRun.read(RunFolder(Path(str(recipe.output))), recipe) for recipe in recipes]
    if not (first := next((run for run in runs if run and run.has_trained), None)):
        return recipes, flags
    alike = [
        recipe if run and run.has_trained else with_started_values(recipe, first, lambda event: None, _SHARED_KEYS)
        for recipe, run in zip(recipes, runs, strict=True)
    ]
    started = {_rate_key(x): run for x, run in zip(recipes, runs, strict=True) if run and run.has_trained}
    for number, recipe in enumerate(alike):
        if peer := started.get(_rate_key(recipe)):
            alike[number] = with_started_values(recipe, peer, lambda event: None, ("train.learning_rate",))
    return alike, flags._replace(split_by=first.record["split_by"])


def _rate_key(recipe: Recipe) -> object:
    """Equal for trials that get the same learning rate."""
    return recipe.train.learning_rate, recipe.model.name, recipe.lora and effective_alpha(recipe.lora)


def _first_turns(
    runner: Runner, recipes: list[Recipe], flags: StartFlags, report: Report
) -> tuple[list[Turn], list[str]]:
    """Also returns the GPUs that get trials of their own. None do if a trial needs or asks for several."""
    for recipe in recipes:
        check_folder(RunFolder(Path(str(recipe.output))), flags, report)
    hardware = detect(recipes[0].engine.device)
    is_free = all(x.engine.processes == "auto" and x.engine.device == recipes[0].engine.device for x in recipes)
    if hardware.count > 1 and is_free and len(recipes) > 1:
        engines = (recipe.engine.model_copy(update={"processes": 1}) for recipe in recipes)
        single = [recipe.model_copy(update={"engine": engine}) for recipe, engine in zip(recipes, engines, strict=True)]
        turns = [Turn(number, recipe, flags) for number, recipe in enumerate(single)]
        if runner.all_fit(turns, report):
            return turns, gpu_names(hardware.count)
    return [Turn(number, recipe, flags) for number, recipe in enumerate(recipes)], []


def _resume(board: Board, number: int, flags: StartFlags) -> int:
    """Holds a trial's folder against its recipe, and returns the steps that it has. One that failed is tried again."""
    trial, job = board.record.trials[number], board.jobs[number]
    start = find_start(job, RunFolder(Path(str(job.recipe.output))), flags, lambda event: None)
    trial.planned_steps = len(job.schedule)
    if start.is_finished or start.step:
        board.read(number)
    else:
        trial.marks, trial.score, trial.eval_loss, trial.steps = {}, None, None, 0
    trial.status = "finished" if start.is_finished else "stopped" if start.step else "waiting"
    return trial.steps if start.is_finished else start.step


def _refuse_early(grid: Sequence[Combination]) -> None:
    if find_launch():
        raise UserError("ft sweep", "a sweep starts its own processes", "run it without torchrun or srun's tasks")
    for recipe in (each.recipe for each in grid):
        refuse_without_rewards(recipe)
        if others := [name for name in recipe.report_to if name != "tensorboard"]:
            cause = f"`{others[0]}` takes one run from a process, and would mix the trials up"
            raise UserError("report_to", cause, "add `report_to=[]` or `report_to=tensorboard`")


def _refuse_own_trials(folder: SweepFolder, jobs: Sequence[Job]) -> None:
    for recipe in (job.recipe for job in jobs):
        starts = {"model.name": recipe.model.name, "lora.start_from": recipe.lora and recipe.lora.start_from}
        for key, path in starts.items():
            if path and Path(path).parent.parent == folder.path and Path(path).parent.name.startswith("trial-"):
                raise UserError(key, "the sweep would replace the model that it starts from", "choose another `output`")
