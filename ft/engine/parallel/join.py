"""Joins the process group of the launcher that started this process: torchrun, Slurm's srun, or ft itself."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ft.backends.hardware import NO_NCCL
from ft.engine.core.events import Notice, Report
from ft.engine.core.process_group import SINGLE_PROCESS, ProcessGroup
from ft.engine.parallel.environment import Launch
from ft.errors import UserError

_TIMEOUT = timedelta(hours=2)  # the others wait this long while one process tokenizes or saves
_SECONDS_IN_SILENCE = 5
# The Trainer would wrap the model and split the steps itself if it saw these.
_HIDDEN_FROM_THE_TRAINER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_meetings: Counter[tuple[str, int]] = Counter()  # by place and count of processes


@contextmanager
def joined(launch: Launch, device: str, report: Report) -> Iterator[ProcessGroup]:
    if dist.is_initialized():
        fix = "call `torch.distributed.destroy_process_group()` first, or start the script again"
        raise UserError("engine.processes", "this process is in a process group already, and ft makes its own", fix)
    on_gpus = device in ("auto", "cuda") and torch.cuda.is_available()
    if on_gpus:
        if not dist.is_nccl_available():
            raise UserError("engine.processes", NO_NCCL, "start one process, without a launcher")
        count = torch.cuda.device_count()
        if launch.local_size > count > 1 or (launch.local_size > count and "SLURM_PROCID" not in os.environ):
            cause = f"{launch.local_size} processes were started on a machine with {count} GPUs"
            raise UserError("engine.processes", cause, "start one for each GPU")
        torch.cuda.set_device(launch.local_rank % count)  # Slurm may show each process only its own
    else:
        _disable_wakeup_preemption()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_end_with_the_launcher, args=(os.getppid(),), daemon=True).start()
    _meet(launch, "cpu:gloo,cuda:nccl" if on_gpus else "gloo", report)
    hidden = {name: os.environ.pop(name) for name in _HIDDEN_FROM_THE_TRAINER if name in os.environ}
    try:
        cpu_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        yield ProcessGroup(launch.rank, launch.size, launch.local_size, cpu_group)
        dist.destroy_process_group()  # not after an error, when it could wait for a process that is gone
    finally:
        os.environ.update(hidden)


def neighbours(process_group: ProcessGroup, size: int) -> ProcessGroup:
    """Cuts the ranks into runs of this size, and returns this one's. Every rank must call it."""
    if size in (1, process_group.size):
        return SINGLE_PROCESS if size == 1 else process_group
    cpu_group, _ = dist.new_subgroups(size, timeout=_TIMEOUT, backend="gloo")
    return ProcessGroup(process_group.rank % size, size, min(size, process_group.local_size), cpu_group)


def _meet(launch: Launch, backend: str, report: Report) -> None:
    """Waits for the others on another thread, because the wait hears no signal and says nothing."""
    place = f"{f'[{launch.address}]' if ':' in launch.address else launch.address}:{launch.port}"
    met: Future[None] = Future()

    _meetings[place, launch.size] += 1

    def meet() -> None:
        try:
            store, _, _ = next(dist.rendezvous(f"tcp://{place}", launch.rank, launch.size, timeout=_TIMEOUT))
            # torchrun's store outlives a run, and still has the addresses of the script's run before.
            own = dist.PrefixStore(f"ft/{_meetings[place, launch.size]}", store)
            dist.init_process_group(backend, timeout=_TIMEOUT, world_size=launch.size, rank=launch.rank, store=own)
            met.set_result(None)
        except BaseException as error:
            met.set_exception(error)

    threading.Thread(target=meet, daemon=True).start()
    if not wait([met], _SECONDS_IN_SILENCE).done and launch.local_rank == 0:
        variable = "WORLD_SIZE" if "RANK" in os.environ else "SLURM_STEP_NUM_TASKS"
        report(
            Notice(
                f"Process {launch.rank} is waiting at {place} for the other {launch.size - 1} that were announced. If "
                f"you started only this one, as in a shell of `srun --pty`, press Ctrl-C and set {variable}=1."
            )
        )
    met.result()


def _disable_wakeup_preemption() -> None:
    """Keeps gloo's network thread, which spins on a lock, from preempting the holder for a whole time slice."""
    with suppress(AttributeError, OSError):  # Linux only; threads that start later inherit it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _end_with_the_launcher(parent: int) -> None:
    """Exits when the launcher is killed. The processes would otherwise keep the run folder locked."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def is_connection_error(error: BaseException) -> bool:
    """Whether this error only says that another process has gone."""
    words = "closed by peer", "reset by peer", "Broken pipe", "remote process exited", "gloo/transport"
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)
