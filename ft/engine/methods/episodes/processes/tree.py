"""Starts one of this package's programs, and ends a process with all that it started."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

# Not multiprocessing: it would run the user's main script again, and its daemons may have no children.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {package}.{name} import main; main({owner})"


def start(name: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs `main(our id)` of the module `name` with our import path, out of the reach of the terminal's Ctrl-C."""
    program = _PROGRAM.format(package=__package__, name=name, owner=os.getpid())
    command = [sys.executable, "-P", "-c", program, *map(str, sys.path)]
    own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # Windows
    return subprocess.Popen(command, start_new_session=True, creationflags=own_group, **options)


def kill_descendants(process: psutil.Process) -> bool:
    """Returns whether any was still running."""
    found = False
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                is_running = child.status() != psutil.STATUS_ZOMBIE
                child.kill()
                found |= is_running
    return found


def kill_tree(leader: psutil.Process) -> None:
    """Kills the leader of a process group, its descendants, and the orphans in its group."""
    kill_descendants(leader)
    with suppress(psutil.Error):
        leader.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(leader.pid, signal.SIGKILL)
