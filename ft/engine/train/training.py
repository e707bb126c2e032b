"""A loaded model's way from its start to its end: the comparison, the method, the run's record and the Trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from ft.engine.core.events import Planned, Report, Working
from ft.engine.core.plan import Plan
from ft.engine.core.stop import StopRequest
from ft.engine.methods.method import StepAbandoned
from ft.engine.methods.retain.retention import Retention
from ft.engine.methods.rewards.patience import Patience
from ft.engine.model.model import Model
from ft.engine.model.teacher import ReferenceTeacher
from ft.engine.plan.reload import refuse_unloadable_adapter
from ft.engine.plan.verify import Comparison
from ft.engine.store.cache import versions
from ft.engine.store.folder import Pause, RunFolder
from ft.engine.store.trust import Trust
from ft.engine.train.fallback import OutOfMemoryFallback, set_allocator_limit
from ft.engine.train.job import Job
from ft.engine.train.load import load_for_training
from ft.engine.train.method import build_method
from ft.engine.train.resume import Start
from ft.engine.train.retained_text import RetainedText
from ft.engine.train.step import Stepper, StepTooLarge
from ft.engine.train.supervisor import NoMoreSteps, Supervisor
from ft.engine.train.trainer import Trainer
from ft.recipes.load import dump_recipe


def load_and_compare(job: Job, start: Start, report: Report) -> tuple[Model, Plan]:
    planner = job.planner
    planner.follow(start.record)
    set_allocator_limit(planner.memory)
    report(Working("Loading the weights"))
    model = load_for_training(job)
    new_cache = partial(model.tower.new_cache, job.process_group.local_size)
    model.tower.use_cache(job.common.latest("features", (job.start_key, job.base.modality.key), new_cache))
    report(Working("Comparing the fast path with plain PyTorch"))
    refuse_unloadable_adapter(model, job.base)
    compare = Comparison(model, "training")
    return model, planner.reused(start.record, compare) or planner.verified(compare)


class Training:
    """The folder must be locked. Nothing is written to it before `trainer` is entered."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        start: Start,
        model: Model,
        plan: Plan,
        report: Report,
        stop: StopRequest,
        pause: Pause | None,
        text: RetainedText | None = None,
    ) -> None:
        self.job, self.folder, self.start, self.model, self.report = job, folder, start, model, report
        with model.using(plan.route):
            method, self.plan = build_method(job, model, plan, folder.append_sample, report)
            self._shares_passes = bool(model.scores)
            if text:
                weight = job.recipe.train.retain
                method.retention = Retention(ReferenceTeacher(model), text.examples, job.rotation, weight)
        self._text = text
        save_plan = (lambda plan: folder.update(**_stored(plan))) if job.process_group.is_main else lambda plan: None
        fallback = OutOfMemoryFallback(model, job.planner.memory, self.plan, report, save_plan)
        self.stepper = Stepper(model, method, job.recipe.train, None if self._shares_passes else fallback)
        self.supervisor = Supervisor(job, self.stepper, folder, start, stop, report, pause)
        method.save_episodes = self.supervisor.record_episodes
        timeout = job.recipe.grpo.timeout_seconds
        job.code.wait_with(Patience(timeout, report, lambda: stop.number > 0, self.supervisor.give_up))

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        """Yields the Trainer to take the steps with, and records how they end. Signals must be deferred."""
        job, supervisor = self.job, self.supervisor
        with ExitStack() as stack:
            stack.callback(job.code.end_processes)
            if job.process_group.is_main:
                with supervisor.explaining_failed_writes():
                    self.folder.begin(dump_recipe(job.recipe), self._record(), self.start.step)
                    job.corpus.prompts.write(self.folder.path)
                    if self._text:
                        self.folder.write_general_text(self._text.lines)
                Trust(self.folder.path, self.start.record["id"], job.recipe).give_as_maker()
                stack.enter_context(self.folder.recording_failure())
            self.report(Planned(self._description(), self.plan, len(job.schedule), self.start.step))
            with self.model.using(self.plan.route), suppress(NoMoreSteps):
                try:
                    yield Trainer(job.recipe, job.base.tokenizer, self.stepper, job.schedule, supervisor)
                except StepAbandoned as abandoned:
                    supervisor.abandon_step(abandoned.cause)
                except StepTooLarge as error:
                    if job.process_group.size > 1:  # the others are in the middle of the step
                        raise
                    supervisor.abandon_step(error)
            supervisor.end()

    def _record(self) -> dict[str, Any]:
        job, start = self.job, self.start
        record: dict[str, Any] = {"id": start.record["id"], "checkpoint": start.step or None, "versions": versions()}
        # A plan for shared passes is not the one to go on with alone.
        record |= _stored(self.plan) | {"planned_for": None if self._shares_passes else job.planner.settings()}
        record |= job.identity | {"origin": job.origin, "model": job.base.spec.as_json()}
        record["more_files"] = job.more_files
        if self._text:
            record["general_text"] = self._text.digests
        corpus = job.corpus
        record["split_by"] = corpus.split_by
        if corpus.eval:
            record["eval"] = {"rows": len(corpus.eval), "trained_rows": corpus.trained_rows}
            record["eval"]["is_held_out"] = corpus.is_held_out
        return record | {"answers": job.base.task.choices or None} | dict.fromkeys(job.base.media.kinds, True)

    def _description(self) -> dict[str, str]:
        trained = f"{sum(weight.numel() for weight in self.model.trainable.values()):,} weights"
        if self.model.trained_tokens:
            trained += f", with the embeddings of {' '.join(self.model.trained_tokens)}"
        return {**self.job.description(), "trained": trained}


def _stored(plan: Plan) -> dict[str, Any]:
    return {"plan": plan.as_json(), "route": asdict(plan.route), "memory": plan.memory.as_json()}
