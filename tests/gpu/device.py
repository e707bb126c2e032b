"""The stand-in's state, and its log of what was asked of it."""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import current_thread

import torch
from torch.utils._python_dispatch import _disable_current_modes

import ft

_PRODUCT = Path(ft.__file__).parent


@dataclass
class Activity:
    launches: Counter = field(default_factory=Counter)  # by name; those that Python made one by one
    replayed: Counter = field(default_factory=Counter)  # those inside graphs
    replays: int = 0
    captures: int = 0
    waits: list[str] = field(default_factory=list)  # what made the host wait, and where


class Device:
    def __init__(self):
        self.faults = []  # kept as well as raised, because ft answers an error by dropping a fast path
        self.steps = []  # an Activity for each training step, without its sampling, evaluation and checkpoint
        self.sampling = Activity()  # all steps of the generation engine during training
        self.activity = Activity()  # where the log goes now
        self.unpicked_cudnn = []  # calls of attention for which PyTorch was free to take cuDNN
        self.unordered_sums = []  # where atomic additions met in one place, so that the last bits could vary
        self.faulty = {}  # functions that a test puts in place of Triton's, by names such as `gated.forward`
        self.destination = None  # the place that the function under way was told to put its result
        self.graph = None  # the one being captured
        self.stream = self.main_stream = None
        self.pinned = {}  # the sizes of the host's memory that is registered, by address
        self.workspaces = {}  # cuBLAS has one for each stream
        self.sync_debug_mode = 0
        self.downloads = []  # storages on the host whose values have not arrived yet
        self._is_idle = True
        self._thread = current_thread()

    @contextmanager
    def logging(self, activity=None):
        """Yields an Activity that gets what happens inside the block."""
        before = self.activity
        self.activity = activity or Activity()
        try:
            yield self.activity
        finally:
            self.activity = before

    @contextmanager
    def placing(self, place):
        before = self.destination
        self.destination = place
        try:
            yield
        finally:
            self.destination = before

    def fail(self, problem):
        self.faults.append(f"{problem}, at {call_site()}")
        raise RuntimeError(self.faults[-1])

    def launched(self, name, function, args, kwargs, result):
        if self.graph:
            self.graph.record(name, function, args, kwargs, result)
        else:
            self.activity.launches[name] += 1
            self._is_idle = False

    def replayed(self, names):
        self.activity.replays += 1
        self.activity.replayed.update(names)
        self._is_idle = False

    def wait(self, cause):
        """Waits with no work between them count as one. Another thread may wait freely."""
        if current_thread() is not self._thread:
            return
        if self.graph or self.sync_debug_mode:
            raise RuntimeError(f"{cause} waits for the device, which cannot be captured, at {call_site()}")
        if not self._is_idle:
            self.activity.waits.append(f"{cause} at {call_site()}")
        self._is_idle = True
        self.downloads.clear()


def call_site():
    """The innermost line of ft that is running."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith(f"{_PRODUCT}/"):
            return f"{Path(frame.f_code.co_filename).relative_to(_PRODUCT.parent)}:{line}"
    return "a line outside ft"


@contextmanager
def unobserved():
    """Plain PyTorch on the CPU, for the stand-in's own work."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def as_a_kernel():
    """A kernel knows nothing of autograd or autocast."""
    with unobserved(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
