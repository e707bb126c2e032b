"""`drift`: KL(base, tuned) for each token of general text that the base wrote.

The base's logits wait on the host, so that the two models never have to be in memory together.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Step
from ft.engine.core.events import Notice, Working
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.device.memory import free_memory
from ft.engine.methods.retain import general_text
from ft.engine.model.lineage import origin_of
from ft.engine.model.model import Model
from ft.engine.model.teacher import logits_at_sources
from ft.errors import UserError
from ft.kernels.divergence import Divergence, divergence_
from ft.kernels.logprobs import LogitTransform
from ft.tools.options import Side
from ft.tools.trained import Trained

ROWS = 12
_FORWARD_KL = Divergence(0.0, LogitTransform(), LogitTransform())


@dataclass(frozen=True)
class Drift:
    """For each row of general text, its summed divergence and its tokens."""

    sums: np.ndarray
    tokens: np.ndarray

    def of_rows(self, rows: np.ndarray | slice = np.s_[:]) -> float:
        return float(self.sums[rows].sum() / self.tokens[rows].sum())


def no_drift() -> Drift:
    return Drift(np.zeros(ROWS), np.ones(ROWS))


class DriftMeter:
    """Holds each run against its own base. Two runs on one base share its text, which is written once."""

    def __init__(self) -> None:
        self._key: object = None
        self._logits: dict[Example, Tensor] = {}

    def prepare(self, trained: Trained) -> None:
        """Call it before the tuned model is loaded. It loads the base, unless that has been measured."""
        if not _has_drift(trained):
            return
        try:
            if self._key == _base_key(trained):
                return
            self._load_and_keep(trained)
        except UserError as error:
            self._logits = {}
            self._key = None
            trained.report(Notice(f"There is no drift for {trained.name}: {error.problems[0].cause}."))
        free_memory(torch.device(trained.hardware.device))

    def measure(self, trained: Trained, side: Side, model: Model) -> Drift | None:
        """The model must be on its fastest route."""
        if not _has_drift(trained):
            return None
        if side == "base":
            self._keep(trained, model)
            return no_drift()
        if not self._logits:
            return None
        sums = {
            row: float(divergence_(logits, self._logits[row].to(logits.device), _FORWARD_KL, None).sum())
            for row, logits in _logits_by_row(model, list(self._logits))
        }
        in_order = np.array([sums[row] for row in self._logits]).clip(min=0)  # rounding can leave a sum below 0
        return Drift(in_order, np.array([row.supervised_tokens for row in self._logits]))

    def _load_and_keep(self, trained: Trained) -> None:
        model = trained.load("base")
        with model.using(trained.fastest_route(model)):
            self._keep(trained, model)

    def _keep(self, trained: Trained, model: Model) -> None:
        trained.report(Working("The base is writing general text, to measure drift on"))
        self._logits = {}
        rows = general_text.write(model, trained.base_as_found, general_text.Purpose.DRIFT, range(ROWS))
        found = {row: logits.cpu() for row, logits in _logits_by_row(model, rows)}
        self._logits = {row: found[row] for row in rows}
        self._key = _base_key(trained)


def is_base_of(other: Trained, trained: Trained) -> bool:
    """Whether a model that is not a run is the one that this run started from."""
    if other.run or not (trained.run and _has_drift(trained)):
        return False
    return origin_of(other.spec) == trained.run.record["origin"]


def _has_drift(trained: Trained) -> bool:
    return bool(trained.run) and trained.base.head.writes_text


def _base_key(trained: Trained) -> object:
    return general_text.writer_key(trained.base_as_found, origin_of(trained.untuned), trained.dtype)


def _logits_by_row(model: Model, rows: list[Example]) -> Iterator[tuple[Example, Tensor]]:
    for batch in micro_batches(Step.of(rows), model.route):
        sizes = [row.supervised_tokens for row in batch.examples]
        yield from zip(batch.examples, logits_at_sources(model, batch).split(sizes), strict=True)
