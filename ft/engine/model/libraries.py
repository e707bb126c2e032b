"""Settings that libraries keep for the whole process. The user's own values in the environment stay."""

import logging
import os
from pathlib import Path

_KEPT_PRODUCTS = 64  # more than one micro-batch has
_HUB_KERNEL = "kernels-community/quantization-bitsandbytes"


def bound_product_caches() -> None:
    """Limits oneDNN's and PyTorch's caches of 16-bit CPU matmul kernels. Each keeps 1,024 shapes at about 1 MB,
    and every micro-batch has a new length, so they would grow to a gigabyte that is never used again."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_PRODUCTS))


def keep_cudnn_for_picks() -> None:
    """Stops PyTorch from preferring cuDNN's attention, which builds a plan for each new shape, in up to 0.4 s.
    A batch that was timed faster with it asks for it by name. A backward pass may recompute a layer anywhere, so no
    block could hold this setting."""
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)


def use_huge_pages() -> None:
    """Makes PyTorch ask Linux for huge pages for large CPU tensors, which saves most of a step's page faults.
    Call it before importing the engine: PyTorch reads the setting when it allocates its first tensor."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_bitsandbytes_off_the_hub() -> None:
    """Stops bitsandbytes from fetching a CPU kernel that ft never calls, which hangs when the Hub is silent.
    PEFT imports it whenever it is installed. Pointed at a local path with no kernel, it does without."""
    overrides = os.environ.get("LOCAL_KERNELS", "")
    if _HUB_KERNEL not in overrides:
        os.environ["LOCAL_KERNELS"] = ":".join(filter(None, (overrides, f"{_HUB_KERNEL}={os.devnull}")))
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_not_about_the_kernel)


def _is_not_about_the_kernel(record: logging.LogRecord) -> bool:
    return "kernels-community" not in record.getMessage()
