"""What the keeper and the workers do to their own process."""

import ctypes
import os
import signal
import sys
from functools import partial

from ft.engine.core.stop import stop_signals

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, a descendant whose parent ends becomes this process's child, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def leave_stopping_to_ft() -> None:
    """A scheduler signals all of a job's processes, and ft needs its tools to finish the step that it then saves."""
    for number in stop_signals():
        before = signal.signal(number, lambda *unused: None)  # a program that is started would inherit `SIG_IGN`
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=partial(signal.signal, number, before))


def release_standard_streams() -> None:
    """From here on nothing can be read, and what is printed goes to standard error."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
