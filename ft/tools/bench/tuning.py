"""Finds a peer's fastest settings. Each is timed as the contest times it: in a new process, after a step of warm-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ft.errors import RunError

Settings = dict[str, Any]
_CLOSE = 1.1  # times this near the best may be noise
_FINALISTS = 3


@dataclass
class Tuner:
    """`time` gives the seconds of a step with some settings, or raises `RunError`."""

    time: Callable[[Settings], float]
    trials: list[Settings] = field(default_factory=list)
    failure: RunError | None = None

    def tune(self, candidates: Sequence[Settings], switches: Sequence[str] = ()) -> Settings | None:
        """The best of `candidates`, which are in order of micro-batch, or None if none runs.

        Each of `switches` is an environment variable, and is tried as 0 and as 1.
        """
        switched = self._switch(candidates[0], switches)
        if switched is None:
            return None
        self._climb([each | switched for each in candidates])
        finalists = [each for each in self._ranking()[:_FINALISTS] if self._is_close(self._best_time(each))]
        if len(finalists) > 1:
            for settings in reversed(finalists):
                self._lap(settings)
        return self._ranking()[0]

    def _switch(self, settings: Settings, switches: Sequence[str]) -> Settings | None:
        """Turns on each switch that makes these settings faster."""
        switched = dict.fromkeys(switches, "0")
        if not self._lap(settings | switched):
            return None
        for name in switches:
            seconds = self._lap(settings | switched | {name: "1"})
            if seconds and seconds < self._best_time(settings | switched):
                switched[name] = "1"
        return switched

    def _climb(self, candidates: Sequence[Settings]) -> None:
        """Tries larger micro-batches until one is clearly slower, or fails."""
        for _, same_size in groupby(candidates, key=lambda settings: settings["micro_batch"]):
            times = [self._best_time(each) or self._lap(each) for each in same_size]
            if not any(seconds and self._is_close(seconds) for seconds in times):
                return

    def _lap(self, settings: Settings) -> float | None:
        try:
            seconds = self.time(settings)
        except RunError as error:
            self.failure = error
            return None
        self.trials.append(settings | {"seconds": seconds})
        return seconds

    def _best_time(self, settings: Settings) -> float:
        """Noise only ever slows a lap. Settings that have not run get 0."""
        return min((trial["seconds"] for trial in self.trials if _without_time(trial) == settings), default=0.0)

    def _is_close(self, seconds: float) -> bool:
        return seconds <= _CLOSE * min(trial["seconds"] for trial in self.trials)

    def _ranking(self) -> list[Settings]:
        ranked = [_without_time(trial) for trial in sorted(self.trials, key=lambda trial: trial["seconds"])]
        return [settings for place, settings in enumerate(ranked) if settings not in ranked[:place]]


def _without_time(trial: Settings) -> Settings:
    return {name: value for name, value in trial.items() if name != "seconds"}
