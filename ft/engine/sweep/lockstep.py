"""Trains a group of trials side by side: one pass makes every trial's gradient, and each then takes its own step."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ft.engine.core.batch import Batch, Step
from ft.engine.core.plan import Choice, Plan
from ft.engine.core.stop import StopRequest
from ft.engine.methods.method import StepAbandoned
from ft.engine.model.shared_pass import SharedPass, TrialModel
from ft.engine.plan.graphs import without_training_graphs
from ft.engine.plan.verdicts import fingerprint
from ft.engine.plan.verify import Comparison
from ft.engine.store.folder import RunFolder
from ft.engine.sweep.events import TrialReport, Turn, TurnEnded
from ft.engine.sweep.groups import takes_shared_passes
from ft.engine.train.disk import check_disk
from ft.engine.train.job import Job
from ft.engine.train.resume import find_start
from ft.engine.train.step import Losses, StepResult, run_passes
from ft.engine.train.training import Training, load_and_compare

_Steps = Generator[Step, StepResult | None, None]


class Lockstep:
    """`train` reports the end of each turn. If it raises, the trials that are left have saved their steps."""

    def __init__(self, turns: Sequence[tuple[Turn, Job]], report: TrialReport, stop: StopRequest) -> None:
        self.turns, self.report, self.stop = turns, report, stop
        self._trainings: dict[TrialModel, Training] = {}
        self._loops: dict[TrialModel, _Steps] = {}
        self._next: dict[TrialModel, Step] = {}

    def train(self) -> None:
        with ExitStack() as stack:
            shared = self._open(stack)
            stack.enter_context(self.stop.deferred())
            stack.enter_context(shared.using(shared.route))
            try:
                for trial, training in self._trainings.items():
                    self._loops[trial] = _loop(training)
                    self._advance(trial, None)
                while self._next:
                    results = self._shared_step(shared)
                    for trial in list(self._next):
                        self._advance(trial, results[trial] if results else None)
            except BaseException as error:
                for loop in self._loops.values():
                    with suppress(Exception, KeyboardInterrupt):
                        loop.throw(StepAbandoned(error) if isinstance(error, Exception) else error)
                raise

    def _open(self, stack: ExitStack) -> SharedPass:
        opened = []
        for turn, job in self.turns:
            folder, report = RunFolder(Path(str(job.recipe.output))), partial(self.report, turn.trial)
            stack.enter_context(folder.locked())
            start = find_start(job, folder, turn.flags, report)
            check_disk(job, folder)
            model, plan = load_and_compare(job, start, report)
            model = replace(model, joined=None)  # the shared matrices replace the comparison's
            if not takes_shared_passes(plan.route):
                raise NotImplementedError("this model does not take flat rows and joined products")
            opened.append((turn, job, folder, start, model, self._shared_plan(job, plan), report))
        shared = SharedPass([each[4] for each in opened], opened[-1][5].route)
        host = shared.trials[-1]
        with shared.crowded():
            if problem := Comparison(host, list(map(fingerprint, shared.trials)))(shared.route):
                raise NotImplementedError(f"a shared pass {problem}")
        for trial, (turn, job, folder, start, _, plan, report) in zip(shared.trials, opened, strict=True):
            self._trainings[trial] = Training(job, folder, start, trial, plan, report, self.stop, turn.flags.pause)
        return shared

    def _shared_plan(self, job: Job, plan: Plan) -> Plan:
        if plan.route.graphs:
            plan = without_training_graphs(plan, job.recipe.engine, "it is shared with other trials")
        return replace(plan, choices=plan.choices | {"sweep": Choice(len(self.turns), "trials share each pass")})

    def _advance(self, trial: TrialModel, result: StepResult | None) -> None:
        """Has a trial take its step, up to where it asks for the next gradient."""
        try:
            self._next[trial] = self._loops[trial].send(result)
            return
        except StopIteration:
            ending = TurnEnded()
        except Exception as error:  # whatever it is, the other trials go on
            ending = TurnEnded.by(error)
        self._next.pop(trial, None)
        del self._loops[trial]
        trial.flat.values.zero_()  # they stay in the products, and may not be finite
        self.report(self.turns[trial.number][0].trial, ending)

    def _shared_step(self, shared: SharedPass) -> dict[TrialModel, StepResult] | None:
        """None if a value is not finite. That spoils all the pass's gradients, so each trial then makes its own."""
        shared.refresh()
        steppers = {trial: self._trainings[trial].stepper for trial in self._next}
        prepared = {trial: stepper.prepared(self._next[trial]) for trial, stepper in steppers.items()}

        def losses(batches: list[tuple[TrialModel, Batch]]) -> Losses:
            found = []
            for (trial, batch), scores in zip(batches, shared.scores(batches), strict=True):
                with trial.given(scores):
                    found.append((steppers[trial], prepared[trial].objective.micro_batch_loss(batch)))
            return found

        shared.flat.clear()
        passes = _passes({trial: each.batches for trial, each in prepared.items()}, shared.route.micro_batch_tokens)
        totals = run_passes(steppers.values(), map(losses, passes))
        queued = {}
        for trial, stepper in steppers.items():
            trial.flat.used.update(trial.flat.starts)
            queued[trial] = stepper.clipped(prepared[trial], totals[stepper])
        results = {trial: each.result() for trial, each in queued.items()}
        if not all(math.isfinite(each.loss + each.grad_norm) for each in results.values()):
            return None
        return {x: steppers[x].accepted(self._next[x], prepared[x], result) for x, result in results.items()}


def _loop(training: Training) -> _Steps:
    with training.trainer() as trainer:
        yield from trainer.step_by_step()


def _passes(batches: Mapping[TrialModel, list[Batch]], budget: int) -> Iterator[list[tuple[TrialModel, Batch]]]:
    together: list[tuple[TrialModel, Batch]] = []
    for trial, batch in ((trial, batch) for trial, own in batches.items() for batch in own):
        if together and batch.computed_tokens + sum(each.computed_tokens for _, each in together) > budget:
            yield together
            together = []
        together.append((trial, batch))
    yield together
