"""Compiles, for one GPU target, every kernel that the launchers would start at realistic sizes. Needs no GPU.

It is a script because Triton cannot compile in a process that has its interpreter on.
"""

import importlib
import json
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import ft.kernels.triton
from ft.kernels.logprobs import LogitTransform
from ft.kernels.triton import gated, head, logprobs, rms_norm, rope

_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


class Compiler:
    """Stands in for a kernel, and compiles it with the arguments of each launch."""

    def __init__(self, name, kernel, capability, results):
        self.name, self.kernel, self.capability = name, kernel, capability
        self.results = results.setdefault(name, [])

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, **constants):
        signature, hints = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}
        for index, (name, value) in enumerate(zip(self.kernel.arg_names, arguments, strict=False)):
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = _POINTERS[value.dtype] if is_tensor else "fp32" if isinstance(value, float) else "i32"
            if is_tensor or (isinstance(value, int) and value % 16 == 0):
                hints[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, hints)
        binary = triton.compile(source, GPUTarget("cuda", self.capability, 32), {"num_warps": num_warps})
        self.results.append({"bytes": len(binary.asm["cubin"]), "shared": binary.metadata.shared})


def launch_all(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    for width, with_weight in ((4096, True), (128, False)):
        x = empty(32, width)
        rms_norm.backward(x, x, empty(width), rms_norm.forward(x, empty(width), 1e-6, 0.0)[1], 0.0, with_weight)
    rope.rotate(empty(32, 32, 128), empty(32, 64), empty(32, 64), 1.0)
    for activation in ("silu", "gelu_tanh"):
        gated.backward(*[gated.forward(empty(4, 1536), empty(4, 1536), activation)] * 3, activation)
    targets, grad = empty(2, dtype=torch.int64), empty(2, dtype=torch.float32)
    head.cross_entropy_(empty(2, 151_936), targets, None, LogitTransform(), grad)
    head.cross_entropy_(empty(2, 65_537), targets, None, LogitTransform(0.5, 30.0), grad)
    row = empty(2, 49_152), targets, empty(2, 49_152, dtype=torch.bool), LogitTransform()
    logprobs.row_gradient(*row, logprobs.row_sums(*row, with_entropy=True), grad, grad, empty(2, 49_152))


def main(capability):
    results = {}
    for found in pkgutil.iter_modules(ft.kernels.triton.__path__):
        module = importlib.import_module(f"ft.kernels.triton.{found.name}")
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction) and "program_id" in kernel.src:
                setattr(module, name, Compiler(f"{found.name}.{name}", kernel, capability, results))
    launch_all(torch.float16 if capability < 80 else torch.bfloat16)
    print(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]))
