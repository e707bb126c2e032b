"""How many processes lie along each axis of the mesh."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class MeshSizes:
    """The default is one process. `expert` divides `ddp` x `fsdp`, and adds no processes."""

    ddp: int = 1
    fsdp: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1

    @property
    def processes(self) -> int:
        return self.data * self.tensor * self.context

    @property
    def data(self) -> int:
        """Into how many shares a step's rows are dealt."""
        return self.ddp * self.fsdp

    @property
    def shards(self) -> int:
        """Into how many parts `fsdp` cuts a weight. It takes in the processes that split a row."""
        return self.fsdp * self.context if self.fsdp > 1 else 1

    @property
    def is_sharded(self) -> bool:
        """Whether a process holds only a part of the weights."""
        return self.fsdp * self.tensor * self.expert > 1

    @property
    def splits_layers(self) -> bool:
        """Whether a process computes with only a part of a layer's weights. These must then be ordinary numbers."""
        return self.tensor * self.expert > 1

    @property
    def shares_passes(self) -> bool:
        """Whether processes exchange tensors inside a pass, so that none can run or redo one alone."""
        return self.is_sharded or self.context > 1

    def __str__(self) -> str:
        """As `engine.parallel` would have it."""
        sizes = {axis: size for axis, size in asdict(self).items() if size > 1}
        if self.expert == self.ddp == self.processes:
            sizes.pop("ddp", None)
        if len(sizes) > 1:
            return "{" + ", ".join(f"{axis}: {size}" for axis, size in sizes.items()) + "}"
        return next(iter(sizes), "none")


ONE_PROCESS = MeshSizes()


def key_repeats(heads: int, keys: int, processes: int) -> int:
    """How often to repeat each key head under `context`, so that the busiest process gets the fewest heads."""
    group = heads // keys
    divisors = (repeats for repeats in range(1, group + 1) if group % repeats == 0)
    return min(divisors, key=lambda repeats: -(-keys * repeats // processes) * (group // repeats))
