"""Keeps a model in memory between questions: its tuned side or its base, one at a time."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple

from ft.engine.generation.engine import Room
from ft.engine.model.model import Model
from ft.tools.generator import Generator, generating
from ft.tools.options import Side
from ft.tools.trained import Trained


class Runner:
    def __init__(self, trained: Trained) -> None:
        self.trained = trained
        self._models: dict[Side, Model] = {}
        self._generator: Generator | None = None
        self._route = ExitStack()
        self._engine = ExitStack()
        # The collector would end their contexts in any order.
        weakref.finalize(self, _close, self._engine, self._route)

    def take_media(self, media: tuple[str, ...]) -> None:
        """Opens the model again, if it was opened for text alone."""
        if media and not self.trained.spec.media:
            trained = self.trained.with_media(media)
            _ = trained.base  # if that is refused, the loaded model stays
            self._unload()
            self.trained = trained

    def model(self, side: Side) -> Model:
        """The model on its fastest route."""
        if side not in self._models:
            if side == "base":
                _ = self.trained.untuned  # likewise
            self._unload()
            model = self.trained.load(side)
            self._route.enter_context(model.using(self.trained.fastest_route(model)))
            self._models[side] = model
        return self._models[side]

    @contextmanager
    def generator(self, side: Side, room: Room) -> Iterator[Generator]:
        """The engine stays for the next block, unless that needs more room, or this one is cut short."""
        model = self.model(side)
        if self._generator and any(x < y for x, y in zip(astuple(self._generator.room), astuple(room), strict=True)):
            self._stop_engine()
        self._generator = self._generator or self._engine.enter_context(generating(model, room))
        try:
            yield self._generator
        except BaseException:
            self._stop_engine()
            raise

    def _stop_engine(self) -> None:
        self._generator = None
        self._engine.close()

    def _unload(self) -> None:
        self._stop_engine()
        self._route.close()
        if self._models:
            self._models.clear()
            gc.collect()


def _close(*stacks: ExitStack) -> None:
    for stack in stacks:
        stack.close()
