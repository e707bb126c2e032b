"""What happens around the steps: metrics, evaluations, checkpoints, stopping, and the model at the end."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ft.engine.core.batch import Step
from ft.engine.core.events import Evaluated, Notice, Report, Stepped, Working
from ft.engine.core.stop import StopRequest
from ft.engine.data.schedule import make_step
from ft.engine.model.save import model_from_checkpoint
from ft.engine.store.atomic import is_failed_write
from ft.engine.store.folder import Pause, RunFolder
from ft.engine.train.arguments import warmup_steps
from ft.engine.train.common import NOTHING_IN_COMMON
from ft.engine.train.job import Job
from ft.engine.train.optimizer import OptimizerWrapper
from ft.engine.train.resume import Start
from ft.engine.train.shipping import Shipping
from ft.engine.train.state import TrainingState
from ft.engine.train.step import Evaluation, Stepper
from ft.engine.train.symptoms import Symptoms
from ft.errors import NotFinite, RunError, UserError
from ft.recipes.schema import method_of
from ft.recipes.units import duration_in_seconds

_EVALUATION_ROWS = 64


class _EvaluationInterrupted(Exception):
    """A signal came during an evaluation, which is repeated on resuming."""


class Supervisor:
    """Runs on every rank and decides the same on each. Only rank 0 touches the run folder."""

    def __init__(
        self,
        job: Job,
        stepper: Stepper,
        folder: RunFolder,
        start: Start,
        stop: StopRequest,
        report: Report,
        pause: Pause | None = None,
    ) -> None:
        self.job, self.stepper, self.folder, self.start, self.stop = job, stepper, folder, start, stop
        self.report, self.train, self.process_group = report, job.recipe.train, job.process_group
        self.done = self._saved = start.step
        self.was_stopped, self.pause = False, pause or Pause(-1)
        self._at_pause: dict[str, Any] | None = None
        self._evaluations = [line for line in start.evaluations if line["step"] not in start.uncounted]
        warmup, steps = warmup_steps(job.recipe, len(job.schedule)), [x for x in start.lines if "loss" in x]
        self._symptoms = Symptoms(report, warmup, self.train.ship, job.criterion.figure, steps, start.evaluations)
        self._saved_at = time.monotonic()
        self._state: TrainingState | None = None
        self._track: Callable[[dict[str, Any]], None] = lambda figures: None

    @property
    def has_steps_left(self) -> bool:
        return self.done < len(self.job.schedule) and not self._should_stop_early()

    @property
    def _is_paused(self) -> bool:
        return self.done == self.pause.step and self.has_steps_left

    def begin(self, wrapper: OptimizerWrapper, track: Callable[[dict[str, Any]], None]) -> None:
        self._state, self._track = TrainingState(self.stepper, wrapper), track
        if self.start.checkpoint:
            self._state.restore(self.start.checkpoint)
        self._evaluate_if_due()
        self._saved_at = time.monotonic()
        if self._is_paused:
            self._evaluate_for_pause()
        if self.was_stopped or self._is_paused or not self.has_steps_left:
            raise NoMoreSteps

    def needs_pause(self, step: int) -> bool:
        """Whether the device must catch up after this step: to save, evaluate, stop, or show the first line."""
        is_due = self._is_save_due(step, self._sync_stop_and_save()) or self._is_evaluation_due(step)
        return is_due or self.was_stopped or step in (self.start.step + 1, len(self.job.schedule), self.pause.step)

    def record_step(self, line: Stepped) -> None:
        """Logs a finished step. It reads no weights, so the next step may be running."""
        self.done = line.step
        self._record(line)

    def record_episodes(self, episodes: list[dict[str, Any]]) -> None:
        with self.explaining_failed_writes():
            self.folder.append_episodes(episodes)

    def after_step(self, line: Stepped) -> bool:
        self.record_step(line)
        is_time = self._sync_stop_and_save()
        if not self.was_stopped:
            self._evaluate_if_due()
        if self._is_paused and not self.was_stopped:
            self._evaluate_for_pause()
        goes_on = self.has_steps_left and not (self.was_stopped or self._is_paused)
        if not goes_on or self.done == self._best() or self._is_save_due(self.done, is_time):
            self._save()
        return goes_on

    def abandon_step(self, cause: BaseException | None) -> None:
        """Saves the steps before one that could not be finished. Raises its cause, unless the run was told to stop."""
        self._sync_stop_and_save()
        if self.done > self._saved:
            self._save()

        def fail() -> None:
            self.report(Notice(self._how_to_resume()))
            raise cause or RunError("A step was abandoned.")

        if not self.was_stopped:
            self.process_group.on_main(fail)

    def give_up(self, error: UserError) -> None:
        """Ends the process from another thread, while the main one is stuck in the user's code."""
        with suppress(RunError, OSError):
            if self._state and self.done > self._saved and not self.stepper.model.parallelism.is_sharded:
                self._write_checkpoint(self._state)
            self.folder.end("stopped" if self.stop.number else "failed")
        self.report(
            Notice(
                f"{error.problems[0].cause.replace('the', 'The', 1)}, and ignores interrupts. {self._how_to_resume()}"
            )
        )
        os._exit(128 + self.stop.number if self.stop.number else 2)

    def end(self) -> None:
        """Records how the run ended, after making `model/` if it finished."""
        if self._at_pause:
            self.process_group.on_main(lambda: self.folder.end("stopped", paused=self._at_pause))
            return
        if self.has_steps_left and not self.was_stopped:
            raise RunError(f"The Trainer left its loop after {self.done:,} of {len(self.job.schedule):,} steps.")
        self.process_group.on_main(self._record_the_stop if self.was_stopped else self._finish)
        if not self.was_stopped:
            self.stop.run_finished()

    @contextmanager
    def explaining_failed_writes(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_failed_write(error):
                raise
            whole = next((each.path for each in self.folder.checkpoints if each.step == self._saved), None)
            kept = f"The checkpoint {whole} is intact, and the same command resumes from it." if whole else ""
            cause = getattr(error, "strerror", None) or error
            text = f"Cannot write to {self.folder.path} after step {self.done:,}: {cause}. Fix that or free some space."
            raise RunError(f"{text} {kept}".strip()) from None

    def _record(self, line: Stepped | Evaluated) -> None:
        if self.process_group.is_main:
            with self.explaining_failed_writes():
                self.folder.append(line)
            self._track(line.as_json())
            self.report(line)
            self._symptoms.add(line.as_json())

    def _sync_stop_and_save(self) -> bool:
        """Agrees across ranks on stopping. Returns whether a timed checkpoint is due."""
        is_time = time.monotonic() - self._saved_at >= (duration_in_seconds(self.train.save_every) or math.inf)
        numbers, times = zip(*self.process_group.gather((self.stop.number, is_time)), strict=True)
        if any(numbers):
            self.was_stopped, self.stop.number = True, self.stop.number or max(numbers)
        return any(times)

    def _is_save_due(self, step: int, is_time: bool) -> bool:
        every = self.train.save_every
        return step % every == 0 if isinstance(every, int) else is_time

    def _is_evaluation_due(self, step: int) -> bool:
        every = self.job.eval_every
        is_due = step in (0, len(self.job.schedule)) or (every and step % every == 0)
        is_made = step in self.start.uncounted or any(line["step"] == step for line in self._evaluations)
        return bool(self.job.corpus.eval and is_due) and not is_made

    def _evaluate_if_due(self) -> None:
        if not (self._is_evaluation_due(self.done) and (evaluation := self._evaluate())):
            return
        line = self._line(evaluation)
        self._evaluations.append(line.as_json())
        if self.train.ship == "auto" and self.done and self.process_group.is_main:
            with self.explaining_failed_writes():
                self.folder.append_row_figures(self.done, evaluation.row_figures)
        self._record(line)

    def _evaluate_for_pause(self) -> None:
        """It is logged only if it takes all rows, and cannot change when the run stops or which weights it ships."""
        is_whole = self.pause.stride == 1
        self._at_pause = next((line for line in self._evaluations if is_whole and line["step"] == self.done), None)
        if not self._at_pause and (evaluation := self._evaluate(self.pause.stride)):
            self._at_pause = self._line(evaluation).as_json()
            is_harmless = self.train.ship != "best" and not self.train.patience
            if is_whole and is_harmless and self.done not in self.start.uncounted:
                self._record(self._line(evaluation))

    def _line(self, evaluation: Evaluation) -> Evaluated:
        return Evaluated(self.done, evaluation.loss, {f"eval_{name}": x for name, x in evaluation.metrics.items()})

    def _evaluate(self, stride: int = 1) -> Evaluation | None:
        """None if a signal came."""
        common = NOTHING_IN_COMMON if self.done else self.job.common
        evaluate = partial(self.stepper.evaluate, self._evaluation_steps(stride))
        try:
            evaluation = common.once("first evaluation", self._evaluation_key, evaluate)
        except _EvaluationInterrupted:
            return None
        if not math.isfinite(evaluation.loss):
            self.process_group.on_main(lambda: self._fail(f"The eval loss after step {self.done:,} is not finite"))
        return evaluation

    @property
    def _evaluation_key(self) -> object:
        recipe = self.job.recipe
        others = recipe.model_dump(exclude={"lora", "train", "engine", "output", "report_to"})
        return self.job.start_key, others, recipe.train.seed, self._evaluation_rows, bool(self.job.labels)

    @property
    def _evaluation_rows(self) -> int:
        return self.train.batch_size if method_of(self.job.recipe).runs_model_to_prepare else _EVALUATION_ROWS

    def _evaluation_steps(self, stride: int) -> Iterator[Step]:
        rows, size = self.job.corpus.eval, self._evaluation_rows
        assert rows is not None
        taken = range(0, len(rows), stride)
        for first in range(0, len(taken), size):
            self._sync_stop_and_save()
            if self.was_stopped:
                raise _EvaluationInterrupted
            yield make_step(rows, 0, taken[first : first + size])

    def _best(self) -> int | None:
        """The step with the best evaluation, leaving out step 0."""
        best = self.job.criterion.best(self._evaluations, after=0)
        return best["step"] if best else None

    def _should_stop_early(self) -> bool:
        if not (self.train.patience and (best := self.job.criterion.best(self._evaluations))):
            return False
        return sum(line["step"] > best["step"] for line in self._evaluations) >= self.train.patience

    def _save(self) -> None:
        state = self._state
        assert state is not None
        if not state.is_finite():
            self.process_group.on_main(lambda: self._fail(f"Step {self.done:,} left weights that are not finite"))
        if self.process_group.is_main:
            self._write_checkpoint(state)
        else:
            state.send_to_main()
        self.process_group.gather(None)  # the others wait for the disk here, where they may for hours
        self._saved, self._saved_at = self.done, time.monotonic()

    def _write_checkpoint(self, state: TrainingState) -> None:
        progress = {"checkpoint": self.done, "steps": self.done}
        with self.explaining_failed_writes():
            self.folder.sync_logs()
            with self.folder.checkpoints.new(self.done) as folder:
                state.write(folder, self.done, {**self.start.record, **(self.folder.record() or {}), **progress})
            self._saved = self.done
            self.folder.update(**progress)
            self._prune()

    def _prune(self) -> None:
        newest = [each.step for each in self.folder.checkpoints][: self.train.keep_checkpoints]
        self.folder.checkpoints.keep_only({*newest, self._best() or 0})

    def _fail(self, what: str) -> None:
        raise NotFinite(f"{what}, so the run stopped and saved no model.\n  likely: `train.learning_rate` is too high.")

    def _record_the_stop(self) -> None:
        self.folder.end("stopped")
        self.report(Notice(self._how_to_resume()))

    def _how_to_resume(self) -> str:
        saved = f"Step {self._saved:,} of {len(self.job.schedule):,} is saved" if self._saved else "No step was taken"
        return f"{saved}. To resume, run the same command again, without `--overwrite`."

    def _finish(self) -> None:
        is_early = self.done < len(self.job.schedule)
        if is_early:
            why = f"the last {self.train.patience} evaluations were no better than the best"
            self.report(Notice(f"Stopping early: {why}."))
        shipping = Shipping(self.job, self.folder, self._evaluations, self.report)
        step = shipping.step(self.done)
        self.report(Working("Saving the model"))
        checkpoint = self.folder.checkpoints.whole(step, "train.ship")
        with self.explaining_failed_writes():
            with self.folder.new_model() as folder:
                model_from_checkpoint(checkpoint, folder, trust_remote_code=self.job.recipe.model.trust_remote_code)
                self.job.base.save_preprocessing(folder)
            self._prune()
            patience = self.train.patience if is_early else None
            self.folder.end("finished", model_step=step, patience=patience, has_helped=shipping.has_helped(step))
        self._symptoms.conclude(step)


class NoMoreSteps(Exception):
    """Leaves the Trainer's loop before its first step."""
