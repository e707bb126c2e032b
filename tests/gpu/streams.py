"""The order of work on streams. The CPU does each operation at once, so a race would give the right values here.

It is found as a race detector finds it. Each stream counts its operations, and knows how far it has waited for the
others. A copy between host and device must be ordered with every other use of its memory.
"""

from tests.gpu.memory import Place, place_of


class Event:
    def __init__(self, stream):
        self.device = stream.device
        self.clock = dict(stream.clock)

    def synchronize(self):
        self.device.wait("an event")


class Stream:
    def __init__(self, device, cuda_stream):
        self.device = device
        self.cuda_stream = cuda_stream
        self.clock = {self: 0}  # for each stream, how many of its operations come before this one's next

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        for stream, count in event.clock.items():
            self.clock[stream] = max(count, self.clock.get(stream, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def is_after(self, operations):
        return all(self.clock.get(stream, 0) >= count for stream, count in operations.items())


class _Uses:
    """For one storage, the last operation of each stream: of any kind, and among the copies that read or wrote it."""

    def __init__(self, device, is_on_device):
        self.device = device
        self.is_freed_at_once = is_on_device  # until `record_stream`
        self.any, self.copied_from, self.copied_to = {}, {}, {}

    def __del__(self):
        if self.is_freed_at_once and not all(map(self.device.main_stream.is_after, (self.copied_from, self.copied_to))):
            self.device.faults.append("race: memory was freed during a copy on another stream")


def uses_of(device, tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "uses") or storage.uses.device is not device:
        storage.uses = _Uses(device, place_of(tensor) is Place.DEVICE)
    return storage.uses


def record_stream(device, tensor):
    uses_of(device, tensor).is_freed_at_once = False


def note_operation(device, tensors):
    """Any launch but a copy between host and device."""
    stream = device.stream
    stream.clock[stream] += 1
    for tensor in tensors:
        if place_of(tensor) is Place.DEVICE:
            uses = uses_of(device, tensor)
            if not stream.is_after(uses.copied_to):
                device.fail("race: a copy is read before its event")
            uses.any[stream] = stream.clock[stream]


def note_copy(device, target, source):
    """A copy between host and device that the host does not wait for."""
    stream = device.stream
    stream.clock[stream] += 1
    written, read = uses_of(device, target), uses_of(device, source)
    if not stream.is_after(written.any):
        device.fail("race: memory is refilled while it is in use")
    if not stream.is_after(read.any if place_of(source) is Place.DEVICE else read.copied_to):
        device.fail("race: memory is copied before it has been written")
    written.any[stream] = written.copied_to[stream] = read.copied_from[stream] = stream.clock[stream]
    if place_of(source) is Place.HOST:
        read.any[stream] = stream.clock[stream]
