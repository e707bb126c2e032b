"""Makes PyTorch's modules, transformers and accelerate take the stand-in for a CUDA device."""

from itertools import chain
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import _pop_mode_temporarily
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel, TrainingArguments

from ft.engine.model.quantize import Unpack
from tests.gpu.device import unobserved
from tests.gpu.functions import Functions
from tests.gpu.graphs import cuda_functions
from tests.gpu.memory import CUDA, Place, mark, place_named, tensors_in
from tests.gpu.streams import record_stream


def install(device, patch, hardware):
    for name, function in (cuda_functions(device) | _card_functions(hardware)).items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.cuda, "cudart", lambda: _runtime(device))
    patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: record_stream(device, tensor))
    patch.setattr(torch.accelerator, "synchronize", lambda index=None: device.wait("synchronize"))
    patch.setattr(torch.cuda, "synchronize", torch.accelerator.synchronize)
    _autocast_on_the_cpu(patch)
    _watch_backward_passes(device, patch)
    _load_onto_the_device(patch)
    patch.setattr("ft.engine.attention.backends.sdpa.causal_lower_right", unobserved()(causal_lower_right))
    patch.setattr(TrainingArguments, "device", property(_trainer_device))
    patch.setattr(Accelerator, "device", CUDA)


def _card_functions(hardware):
    major, minor = hardware.capability
    properties = SimpleNamespace(major=major, minor=minor, memory_clock_rate=2_619_000, memory_bus_width=5120)
    return {
        "current_device": lambda: 0,
        "get_device_capability": lambda index=None: hardware.capability,
        "get_device_properties": lambda index=None: properties,
        "empty_cache": lambda: None,
        "set_per_process_memory_fraction": lambda share: None,
        "get_rng_state": lambda index=None: torch.get_rng_state(),
        "set_rng_state": lambda state, index=None: torch.set_rng_state(state),
    }


def _runtime(device):
    def register(address, count, flags):
        device.pinned[address] = count
        return 0

    return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=device.pinned.pop)


def _autocast_on_the_cpu(patch):
    begin = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled
    dtype = torch.get_autocast_dtype
    patch.setattr(torch.autocast, "__init__", lambda self, device_type, *args, **kw: begin(self, "cpu", *args, **kw))
    patch.setattr(torch, "is_autocast_enabled", lambda device_type=None: is_enabled("cpu"))
    patch.setattr(torch, "get_autocast_dtype", lambda device_type: dtype("cpu"))


def _watch_backward_passes(device, patch):
    """`backward` is itself a function that `Functions` handles, and PyTorch turns a mode off inside those."""
    run_backward = torch.autograd._engine_run_backward

    def watched(*args, **kwargs):
        with device.placing(None), Functions(device):
            return run_backward(*args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", watched)
    # It compares the devices of saved tensors, some of which it sees with the mode off.
    patch.setitem(
        checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: {"shape": x.shape, "dtype": x.dtype}
    )


def _load_onto_the_device(patch):
    load = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, *args, **options):
        wanted = (options.get("device_map") or {}).get("", "cpu")
        if place_named(wanted) is not Place.DEVICE:
            return load(cls, *args, **options)
        with _pop_mode_temporarily(), _disable_current_modes():  # loading needs function modes of its own
            loaded = load(cls, *args, **options | {"device_map": {"": "cpu"}})
            _upload(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    patch.setattr(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _upload(model):
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = mark(tensor.data.clone(), Place.DEVICE)
    for holder in chain(model.parameters(), model.modules()):  # bitsandbytes keeps its scales beside the weights
        state = holder.state if isinstance(holder, Unpack) else getattr(holder, "quant_state", None)
        parts = [vars(each) for each in (state, getattr(state, "state2", None)) if each]
        for tensor in tensors_in([state, parts, getattr(holder, "SCB", None)]):
            mark(tensor, Place.DEVICE)


def _trainer_device(arguments):
    found = arguments._setup_devices
    return found if arguments.use_cpu else CUDA
