"""ft's end of a worker process."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any

import psutil

from ft.engine.methods.episodes.processes import tree
from ft.engine.methods.episodes.processes.messages import Failure, Result, send

ENDED = Failure("The tool's process ended.", "its process ended")
# Workers run side by side, and a library's idle threads would rule out forking.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ONE_THREAD["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # of PyArrow, which pandas imports
_USES_SOCKETS = sys.platform == "linux"  # which can carry a fork's connection


class Worker:
    """Every request gets a `Result`. If the process ends first, its failure is `ENDED`."""

    def __init__(self, connection: socket.socket | None, keeper: Any = None) -> None:
        """Without a `connection`, it talks through the pipes of the keeper's process."""
        self._connection = connection
        self._keeper = keeper
        self._reader: IO[bytes] = connection.makefile("rb") if connection else keeper.stdout
        self._writer: IO[bytes] = connection.makefile("wb") if connection else keeper.stdin
        self._sending = threading.Lock()
        self._unanswered: deque[Future[Result]] = deque()
        self._greeting = self._expect()
        self.ready = self._greeting  # done once it can take calls
        self.gone: Future[None] = Future()
        self.process: psutil.Process | None = None
        self.is_alive = True
        self.is_template = False
        threading.Thread(target=self._read, name="ft-worker", daemon=True).start()

    @classmethod
    def start(cls) -> "Worker":
        """A new interpreter under a keeper."""
        environment = os.environ | _ONE_THREAD
        if not _USES_SOCKETS:
            return cls(None, tree.start("keeper", stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment))
        ours, theirs = socket.socketpair()
        with theirs:
            return cls(ours, tree.start("keeper", stdin=theirs, stdout=theirs, env=environment))

    def fork(self) -> "Worker":
        """A copy of this worker, which has become a template."""
        assert self._connection is not None
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # then the copy has ended
            socket.send_fds(self._connection, [b"f"], [theirs.fileno()])
        return Worker(ours)

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def ask(self, request: str, *arguments: Any) -> Future[Result]:
        with self._sending:
            result = self._expect()
            with suppress(OSError, ValueError):  # it has ended, and the stream may be closed
                send(self._writer, (request, arguments))
        if not self.is_alive:
            self._fail_unanswered()
        return result

    def kill(self) -> None:
        """Ends it and all that it has started."""
        self.is_alive = False
        self._greeting.add_done_callback(lambda greeting: self._kill_tree())

    def _expect(self) -> Future[Result]:
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()  # so that nobody can cancel it
        self._unanswered.append(result)
        return result

    def _read(self) -> None:
        with suppress(Exception):  # the stream's end, or whatever a broken process wrote
            greeting = pickle.load(self._reader)
            self.process = psutil.Process(greeting.value)
            self._unanswered.popleft().set_result(greeting)
            while True:
                result = pickle.load(self._reader)
                self._unanswered.popleft().set_result(result)
        self.is_alive = False
        self._kill_tree()
        self.process = None  # its id may now be given to another
        self._fail_unanswered()
        streams: list[Any] = [self._reader, self._writer, self._connection]
        for stream in filter(None, streams):
            with suppress(OSError):
                stream.close()
        if self._keeper:
            self._keeper.wait()
        self.gone.set_result(None)

    def _kill_tree(self) -> None:
        if process := self.process:
            tree.kill_tree(process)

    def _fail_unanswered(self) -> None:
        with suppress(IndexError):
            while True:
                self._unanswered.popleft().set_result(Result(failure=ENDED))
