"""A worker's main loop. The first worker may instead become the template that the others are forked from."""

import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

from ft.engine.core.output import surviving_closed_output
from ft.engine.methods.episodes.processes.host import Host
from ft.engine.methods.episodes.processes.messages import Result, send
from ft.engine.methods.episodes.processes.prepare import adopt_orphans, leave_stopping_to_ft, release_standard_streams


def main(keeper_id: int) -> None:
    requests = os.dup(0)
    results = os.dup(1)
    release_standard_streams()
    sys.stdout = sys.stderr  # which is written line by line, so that a kill loses nothing
    with surviving_closed_output():
        _serve(Host(), requests, results)


def _serve(host: Host, requests: int, results: int) -> None:
    """Answers until it is told to exit, or ft is gone. The streams close only with the process."""
    leave_stopping_to_ft()
    adopt_orphans()
    if sys.platform != "win32":  # so that ft notices our end at once, even if a tool has forked
        os.register_at_fork(after_in_child=partial(_close_once, {requests, results}))
    reader = os.fdopen(requests, "rb", closefd=False)
    writer = os.fdopen(results, "wb", closefd=False)
    files = _open_files()
    with suppress(EOFError, ConnectionError):
        send(writer, Result(os.getpid()))
        while (request := host.wait(partial(pickle.load, reader)))[0] != "exit":
            if request[0] != "become_template":
                send(writer, host.answer(*request))
                continue
            can_fork = _can_fork(files)
            send(writer, Result(can_fork))
            if can_fork:
                if (connection := _fork_on_request(requests)) is not None:
                    _serve(host, connection, connection)
                return


def _can_fork(files_before_loading: set[str]) -> bool:
    """A fork would lose the threads that the user's code has started, and share the connections that it has opened."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1 and _open_files() == files_before_loading  # noqa: PTH208


def _open_files() -> set[str]:
    return set(os.listdir("/proc/self/fd")) if sys.platform == "linux" else set()  # noqa: PTH208


def _fork_on_request(requests: int) -> int | None:
    """Forks for each connection that ft sends, and returns that in the fork. Any other message ends the template."""
    gc.freeze()  # a collection would copy the pages that the forks share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # they leave no zombies
    with socket.socket(fileno=os.dup(requests)) as control:
        while connections := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                os.setsid()
                os.set_inheritable(connections[0], False)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connections[0]
            os.close(connections[0])
    return None


def _close_once(descriptors: set[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
