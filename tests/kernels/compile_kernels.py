"""Compiles, for one GPU target, every kernel that the launchers would start at realistic sizes. Needs no GPU.

It is a script because Triton cannot compile in a process that has its interpreter on.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import ft.kernels.triton
from ft.kernels.adapter_gradients import Slot
from ft.kernels.cached_attention import Layout, Scoring
from ft.kernels.convolution import Taps
from ft.kernels.dequantize import Codes
from ft.kernels.divergence import Divergence
from ft.kernels.group_norm import GroupNorm
from ft.kernels.logprobs import LogitTransform
from ft.kernels.packed import Packed
from ft.kernels.refresh import Copy
from ft.kernels.rms_norm import Norm
from ft.kernels.scan import ScanInputs
from ft.kernels.scan_gates import Decay
from ft.kernels.tree_attention import Tree
from ft.kernels.triton import (
    adapter_gradients,
    cached_attention,
    convolution,
    dequantize,
    divergence,
    gated,
    group_norm,
    grouped,
    head,
    logprobs,
    packed,
    refresh,
    rms_norm,
    rope,
    sample,
    scan,
    scan_gates,
    tree_attention,
)

SHARED_MEMORY_KB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # sm_89 has the limits of sm_86
_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}


class Compiler:
    """Stands in for a kernel, and compiles it with the arguments of each launch."""

    def __init__(self, name, kernel, capability, results):
        self.name, self.kernel, self.capability = name, kernel, capability
        self.results = results.setdefault(name, [])

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages=3, **constants):
        signature, hints = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}
        for index, (name, value) in enumerate(zip(self.kernel.arg_names, arguments, strict=False)):
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = _POINTERS[value.dtype] if is_tensor else "fp32" if isinstance(value, float) else "i32"
            is_aligned = is_tensor or (isinstance(value, int) and value % 16 == 0)
            if is_aligned and name not in self.kernel.do_not_specialize:
                hints[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, hints)
        binary = triton.compile(
            source, GPUTarget("cuda", self.capability, 32), {"num_warps": num_warps, "num_stages": num_stages}
        )
        cubin = binary.asm["cubin"]
        size = {"size": constants["SIZE"], "dtype": signature["query_ptr"][1:]} if "GROUP" in constants else {}
        size |= {"dtype": signature["key_ptr"][1:]} if "DELTA" in constants else {}
        self.results.append({**size, "bytes": len(cubin), "shared": binary.metadata.shared, **resources(cubin)})
        if "VOCAB" in constants or "VOCABULARY" in constants:
            self.results[-1]["has_wide_loads"] = has_wide_loads(cubin)


def inspected(cubin, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)


def has_wide_loads(cubin):
    return bool(re.search(r"LDG\S*\.(128|256)", inspected(cubin, triton.knobs.nvidia.nvdisasm.path)))


def resources(cubin):
    usage = inspected(cubin, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(spilled)}


def launch_attention(dtype, size, window=None, cap=0.0, value_size=None, sinks=False):
    shapes = (16, size), (8, size), (8, value_size or size)
    inputs = [torch.empty(256, *shape, dtype=dtype) for shape in shapes]
    settings = Tree(torch.full((256,), 256), torch.arange(256), window, splits=True), 0.1, cap
    output, sums = tree_attention.forward(*inputs, torch.empty(16, dtype=dtype) if sinks else None, *settings)
    tree_attention.backward(output, *inputs, output, sums, *settings)


def scan_inputs(dtype, is_delta):
    """At the sizes of Qwen3.5, or of Nemotron-H."""
    key = torch.empty(64, 16 if is_delta else 8, 128, dtype=dtype)
    value = torch.empty(64, *((32, 128) if is_delta else (128, 64)), dtype=dtype, requires_grad=True)
    numbers = torch.empty(value.shape[:2])
    return ScanInputs(key, key, value, numbers, numbers, None if is_delta else torch.empty(128, dtype=dtype))


def launch_scan(dtype, is_delta):
    output = scan.scan_table(scan_inputs(dtype, is_delta), torch.zeros(99, dtype=torch.int64))
    output.backward(output)


def launch_around_scans(dtype, is_delta):
    x = torch.empty(32, 2048, dtype=dtype, requires_grad=True)
    convolution.weight_gradient(x, x, Taps(torch.arange(32), 4))
    convolution.convolve_one_token(x, x[:4].T, None if is_delta else x[0], torch.empty(32, 4, 2048), True)
    norm = GroupNorm(128, 1e-6, x[0, :128]) if is_delta else GroupNorm(1024, 1e-6, x[0].detach(), gates_first=True)
    group_norm.group_norm(x, x, norm).sum().backward()
    steps = x[:, :32]
    scan_gates.scan_gates(steps, steps if is_delta else None, Decay(steps[0], steps[0]))[0].sum().backward()
    inputs = scan_inputs(dtype, is_delta)
    scan.scan_one_token(inputs, torch.empty(1, inputs.value.shape[1], 128, inputs.value.shape[2]))


def in_4_bits(*shape):
    numbers = torch.empty(1)
    bytes_ = torch.empty(1, dtype=torch.uint8)
    inner = SimpleNamespace(code=numbers, absmax=numbers, blocksize=256)
    state = SimpleNamespace(code=numbers, absmax=bytes_, blocksize=64, nested=True, state2=inner, offset=numbers)
    return Packed(bytes_, state, shape)


def in_codes(*shape, values, block):
    bytes_ = torch.empty(1, shape[-1] // block, dtype=torch.uint8)
    scales = (bytes_, torch.empty(256), torch.empty(1)) if values == 16 else (torch.empty(1),)
    return Packed(bytes_, Codes(torch.empty(values), block, *scales), shape)


def launch_packed(dtype, for_experts):
    x = torch.empty(64, 4160, dtype=dtype)
    published = (
        in_codes(4160, 4096, values=16, block=16) if for_experts else in_codes(4160, 4096, values=256, block=128)
    )
    packed.multiply_packed(x[:, :4096], published, None, None, x)
    dequantize.dequantize(*published[:2], x[:, :4096])
    if for_experts:
        weight = in_4_bits(128, 4160, 2880)._replace(is_transposed=True)
        packed.multiply_packed_groups(x, weight, torch.empty(128, dtype=torch.int32))
    else:
        packed.multiply_packed(x, in_4_bits(4160, 4096), torch.empty(4160, 64, dtype=dtype), x[0], x)


def launch_all(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    for width, with_weight in ((4096, True), (128, False)):
        x, norm = empty(32, width), Norm(empty(width).requires_grad_(with_weight), 1e-6)
        added = x if with_weight else None
        rms_norm.backward(x, added, x, norm, rms_norm.forward(x, added, norm, x)[1], x, added)
    heads, angles = [empty(32, count, 128) for count in (32, 8, 8)], (empty(32, 64), empty(32, 64))
    for norms in ([], [Norm(empty(128).requires_grad_(), 1e-6)] * 2):
        rope.forward(heads[:2], *angles, norms, heads[:2])
        rope.backward(heads, heads[:2] if norms else [], *angles, norms, heads)
    rope.forward(heads[:2], *(x[:, :16] for x in angles), norms, heads[:2])
    rope.backward(heads, [], *(x[:, :32] for x in angles), [], heads, interleaved=True)
    gated.forward(empty(4, 256), empty(4, 256), "sigmoid")
    x = empty(32, 2048)
    taps = Taps(torch.arange(32), 4)
    weight = empty(4, 2048, dtype=torch.float32)
    convolution.backward(convolution.forward(x, weight, weight[0], taps, True, x), weight, taps)
    low, ends = empty(32, 16), empty(128, dtype=torch.int32)
    grouped.multiply_groups(x, empty(1, 768, 2048).expand(128, -1, -1).mT, ends)
    grouped.multiply_groups(low, empty(1, 16, 2048).expand(128, -1, -1), ends, into=x)
    grouped.sum_outer_products(x, low, ends)
    grouped.sum_outer_products(x[:, :256], x[:, :256], ends)
    for activation, output in (("silu", empty(4, 1536)), ("gelu_tanh", None)):
        x = gated.forward(empty(4, 1536), empty(4, 1536), activation)
        gated.backward(x, x, x, activation, x, x, output)
    for rank, own in ((16, dtype), (64, torch.float32)):
        wide, thin = empty(32, 1024, dtype=own), empty(32, 64, dtype=own)
        slots = (Slot(0, 1024, 0, rank, 0, 0, 2.0),)
        adapter_gradients.add_gradients(empty(1, dtype=torch.float32), slots, wide, thin, wide, thin)
    refresh.copier([Copy(0, empty(16, 1024))])(empty(1, dtype=torch.float32))
    dequantize.dequantize(*in_4_bits(64, 1024)[:2], empty(64, 1088)[:, :1024])
    drawn = empty(2, 49_168)[:, :49_159], empty(2, 3, dtype=torch.float32), empty(2, dtype=torch.int64)
    sample.sample(*drawn)
    sample.sample(*drawn, empty(2, 6148, dtype=torch.uint8))
    new, pool = [empty(2, heads, 128) for heads in (16, 8, 8)], [empty(8, 16, 128), empty(8, 16, 128)]
    table, positions = torch.zeros(2, 2048, dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
    cached_attention.attend(*new, *pool, Layout(table, positions), Scoring(1.0, 512, 50.0, empty(16)))
    cached_attention.attend(*new, *pool, Layout(table, positions, (2,), (2,), positions), Scoring(1.0))
    targets, grad = empty(2, dtype=torch.int64), empty(2, dtype=torch.float32)
    head.cross_entropy_(empty(2, 151_936), targets, None, LogitTransform(), grad)
    head.cross_entropy_(empty(2, 65_552)[:, :65_537], targets, None, LogitTransform(0.5, 30.0), grad)
    capped = Divergence(0.5, LogitTransform(0.5, 30.0), LogitTransform())
    divergence.divergence_(empty(2, 151_936), empty(2, 151_936), capped, grad)
    row = empty(2, 49_152), targets, empty(2, 49_152, dtype=torch.bool), LogitTransform()
    logprobs.row_gradient(*row, logprobs.row_sums(*row, with_entropy=True), grad, grad, empty(2, 49_152))


def main(capability, every_size, wide_heads, rules):
    results = {}
    for found in pkgutil.iter_modules(ft.kernels.triton.__path__):
        module = importlib.import_module(f"ft.kernels.triton.{found.name}")
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction) and "program_id" in kernel.src:
                setattr(module, name, Compiler(f"{found.name}.{name}", kernel, capability, results))
    tree_attention.shared_memory = lambda device: SHARED_MEMORY_KB[capability] * 1024
    dtype = torch.float16 if capability < 80 else torch.bfloat16
    launch_all(dtype)
    cases = [(torch.bfloat16, 128, None, 0.0)]
    if every_size:
        cases += [(torch.bfloat16, 64, None, 0.0), (torch.bfloat16, 256, 512, 50.0), (torch.float16, 96, 512, 0.0)]
        cases += [(torch.float32, 64, None, 0.0), (torch.float32, 256, None, 0.0)]
    if every_size or wide_heads:  # keys in two blocks, with sinks; and the widest heads
        cases += [(torch.bfloat16, 192, None, 0.0, 128, True), (torch.bfloat16, 512)]
    for case in cases if capability >= 80 else []:
        launch_attention(*case)
    for rule in rules:
        launch_around_scans(dtype, rule == "delta")
        launch_packed(dtype, for_experts=rule != "delta")
        if capability >= 80:
            launch_scan(dtype, rule == "delta")
    if every_size and rules:
        launch_scan(torch.float32, True)
    print(json.dumps(results))


if __name__ == "__main__":
    rules = [rule for rule in ("delta", "mamba2") if f"--{rule}" in sys.argv]
    main(int(sys.argv[1]), "--every-size" in sys.argv, "--wide-heads" in sys.argv, rules)
