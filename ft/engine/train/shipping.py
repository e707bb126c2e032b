"""Which step's weights become `model/`, and whether they are better than those that the run began with."""

from dataclasses import dataclass

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.store.folder import RunFolder
from ft.engine.train.criterion import Line
from ft.engine.train.job import Job


@dataclass(frozen=True)
class Shipping:
    job: Job
    folder: RunFolder
    evaluations: list[Line]
    report: Report

    def step(self, last: int) -> int:
        criterion = self.job.criterion
        ship = self.job.recipe.train.ship
        best = criterion.best(self.evaluations, after=0)
        if ship == "last" or not best:
            return last
        step = best["step"]
        if ship == "best":
            self.report(Notice(f"The model is that of step {step:,}, whose evaluation was the best."))
            return step
        if step == last or not self._is_clearly_better(step, last):
            return last
        figures = f"{criterion.of(best):.4g}, against {criterion.of(self.evaluations[-1]):.4g} at the end"
        if not any(each.step == step and not each.damage() for each in self.folder.checkpoints):
            lost = "but its checkpoint is missing or damaged. The model is that of the last step"
            self.report(Notice(f"Warning: step {step:,} had a clearly better {criterion} ({figures}), {lost}."))
            return last
        self.report(Notice(f"The model is that of step {step:,}, whose {criterion} was clearly better: {figures}."))
        return step

    def has_helped(self, step: int) -> bool | None:
        """None without evaluations to compare."""
        criterion = self.job.criterion
        by_step = {line["step"]: line for line in criterion.comparable(self.evaluations)}
        if not {0, step} <= by_step.keys():
            return None
        if criterion.has_helped(by_step[0], by_step[step]):
            return True
        before = max(criterion.of(by_step[0]), criterion.chance)
        figures = f"{criterion.of(by_step[step]):.4g}, against {before:.4g} before training"
        self.report(Notice(f"Warning: the run did not help. Its {criterion} is {figures}."))
        return False

    def _is_clearly_better(self, step: int, last: int) -> bool:
        rows = self.job.corpus.eval
        assert rows is not None
        figures = self.folder.row_figures({step, last})
        if [len(each) for each in figures.values()] != [len(rows)] * 2:  # `train.ship` or the tokens have changed
            return False
        one, other = (np.array(figures[each], float) for each in (step, last))
        return self.job.criterion.is_clearly_better(one, other, rows.column("prompts"))
