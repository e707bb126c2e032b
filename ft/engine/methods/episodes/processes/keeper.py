"""The parent of a worker. It runs none of the user's code, so it can always clean up, even after ft was killed."""

import threading
from contextlib import suppress

import psutil

from ft.engine.methods.episodes.processes import tree
from ft.engine.methods.episodes.processes.prepare import adopt_orphans, leave_stopping_to_ft, release_standard_streams

_POLL_SECONDS = 0.1


def main(owner_id: int) -> None:
    """Starts a worker on this process's standard streams. Once it or the owner is gone, kills all that is left."""
    leave_stopping_to_ft()
    adopt_orphans()
    try:
        owner = psutil.Process(owner_id)
    except psutil.NoSuchProcess:
        return
    child = tree.start("serve", stdin=0, stdout=1, stderr=2)
    worker = psutil.Process(child.pid)
    release_standard_streams()
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    while waiter.is_alive() and _is_running(owner):
        waiter.join(_POLL_SECONDS)
    tree.kill_tree(worker)
    keeper = psutil.Process()
    while tree.kill_descendants(keeper):  # one may have started another in the meantime
        pass
    waiter.join()
    psutil.wait_procs(keeper.children(), _POLL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
