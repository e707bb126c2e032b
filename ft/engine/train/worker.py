"""One of the processes that `launch.py` starts."""

import os
import socket
import sys
import traceback
from pathlib import Path

from ft.engine.core.imports import heavy_imports
from ft.engine.core.output import surviving_closed_output
from ft.engine.core.stop import StopRequest, exit_despite_threads
from ft.engine.parallel.mailbox import Mailbox
from ft.errors import RunError, UserError, hide_secrets


def work(mailbox: Mailbox) -> int:
    task, rank = mailbox.task(), int(os.environ["RANK"])
    if task.threads:
        os.environ["OMP_NUM_THREADS"] = str(task.threads)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # they would draw over the one display
    if loopback := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback[0])
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback[0])
    with heavy_imports():
        from ft.engine.core.process_group import OtherProcessFailed
        from ft.engine.parallel.join import is_connection_error
        from ft.engine.train.run import run_as_rank

    try:
        stop = StopRequest(mailbox.post_event if rank == 0 else lambda event: None, announces=False)
        run_as_rank(task.recipe, task.flags, mailbox.post_event, stop)
        mailbox.post_stop(rank, stop.number)
        return 0
    except OtherProcessFailed:
        return 0  # so that the launcher waits for the one that has the error
    except (UserError, RunError, OSError) as error:
        mailbox.post_error(rank, error)
    except Exception as error:
        if not is_connection_error(error):
            mailbox.post_error(rank, RunError(f"Process {rank} failed:\n{hide_secrets(traceback.format_exc())}"))
    return 1


if __name__ == "__main__":
    with surviving_closed_output():
        status = work(Mailbox(Path(sys.argv[1])))
    if status:
        os._exit(status)  # tearing down a process group could wait for a process that is gone
    exit_despite_threads(0)
