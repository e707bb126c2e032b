"""Turns Ctrl-C, SIGTERM and their kin into a request to stop at the end of the step, and makes sure of the exit."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType

from ft.engine.core.events import Notice, Report

# SIGHUP comes when a terminal closes, and job schedulers warn with the three after it. SIGBREAK is Windows'.
_NAMES = ("SIGINT", "SIGTERM", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SECONDS_FOR_THREADS = 5.0


def stop_signals() -> list[int]:
    """The signals that ask a process to end, without those that it was told to ignore, as by `nohup`."""
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


def exit_despite_threads(status: int) -> None:
    """Call before exiting. Python would wait for ever for a thread that a reward or a metric has left running."""

    def leave() -> None:
        if _has_lasting_threads():
            atexit._run_exitfuncs()
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)

    if _has_lasting_threads():
        deadline = threading.Timer(_SECONDS_FOR_THREADS, leave)
        deadline.daemon = True
        deadline.start()


def _has_lasting_threads() -> bool:
    return any(not each.daemon for each in threading.enumerate() if each is not threading.main_thread())


class StopRequest:
    def __init__(self, report: Report, *, announces: bool = True, more_follows: bool = False) -> None:
        self.report, self.announces, self.more_follows = report, announces, more_follows
        self.number = 0  # of the signal that asked

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside the block a signal only sets `number`, but a second Ctrl-C raises KeyboardInterrupt at once."""
        with ExitStack() as undo:
            for number in stop_signals() if threading.current_thread() is threading.main_thread() else []:
                undo.callback(signal.signal, number, before := signal.getsignal(number))
                signal.signal(number, partial(self._asked, before))
            yield

    def run_finished(self) -> None:
        """Forgets a signal that came too late to matter."""
        if not self.more_follows:
            self.number = 0

    def pass_on(self) -> None:
        """Raises the deferred signal again, once the run has stopped cleanly."""
        if self.number:
            signal.raise_signal(self.number)

    def _asked(self, before: object, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number = number
            with suppress(RuntimeError, OSError):  # the signal may have come in the middle of another message
                if self.announces:
                    self.report(Notice("Stopping once this step is saved. A second Ctrl-C leaves at once."))
        elif number == signal.SIGINT:
            (before if callable(before) else signal.default_int_handler)(number, frame)
