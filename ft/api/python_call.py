"""Around each call from Python: nothing is printed, notices are warnings, and messages name Python's arguments."""

import inspect
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ft.api.commands import Caller
from ft.api.wording import for_python, problem_for_python
from ft.engine.core.events import Event, Notice
from ft.engine.model.libraries import keep_bitsandbytes_off_the_hub
from ft.errors import RunError, UserError


@dataclass
class PythonCall:
    undo: ExitStack
    names: dict[str, str] = field(default_factory=dict)  # as `for_python` takes them
    _said: set[str] = field(default_factory=set)

    @property
    def caller(self) -> Caller:
        return Caller(self.report, self.importing)

    def report(self, event: Event) -> None:
        if isinstance(event, Notice) and event.text not in self._said:
            self._said.add(event.text)
            warnings.warn(for_python(event.text, self.names), stacklevel=_callers_level())

    @contextmanager
    def importing(self) -> Iterator[None]:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        keep_bitsandbytes_off_the_hub()
        self.quieten_libraries()
        yield

    def quieten_libraries(self) -> None:
        """Turns their progress bars and advice off, until the call ends."""
        import datasets
        from transformers.utils import logging

        if "TRANSFORMERS_VERBOSITY" not in os.environ:
            self.undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # for the processes that ft starts
            self.undo.callback(os.environ.pop, "TRANSFORMERS_VERBOSITY", None)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()  # the Hub's too
            self.undo.callback(logging.enable_progress_bar)
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            self.undo.callback(datasets.enable_progress_bars)


def _callers_level() -> int:
    """The `stacklevel` of the user's line that called ft, for the function that calls this."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return 1 + max(level for level, name in enumerate(modules) if name.partition(".")[0] == "ft")


@contextmanager
def python_call() -> Iterator[PythonCall]:
    with ExitStack() as undo:
        call = PythonCall(undo)
        try:
            yield call
        except UserError as error:
            raise UserError.of([problem_for_python(each, call.names) for each in error.problems]) from None
        except RunError as error:
            error.args = (for_python(str(error), call.names),)
            raise
