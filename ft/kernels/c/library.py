"""Compiles the C files for this chip, and calls them."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ft.cache import cache_folder

_FOLDER = Path(__file__).parent
# Not -ffast-math, which would hide values that are not finite.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fopenmp-simd", "-fno-trapping-math", "-shared", "-fPIC")
_TARGET = ("-march=native", "-mprefer-vector-width=512")
_TIMEOUT_SECONDS = 120
_FLOATS = (torch.float32, torch.bfloat16)
_PLAIN = (Tensor, torch.nn.Parameter)


class CompileError(Exception):
    pass


class _View(ctypes.Structure):
    _fields_ = (("at", ctypes.c_void_p), ("row", ctypes.c_long), ("column", ctypes.c_long))


class _Typed(ctypes.Structure):
    _fields_ = (("at", ctypes.c_void_p), ("row_bytes", ctypes.c_long), ("is_narrow", ctypes.c_long))
    tensor: Tensor  # which it keeps alive


class _Matrix(ctypes.Structure):
    _fields_ = (*_View._fields_, ("is_narrow", ctypes.c_long))
    tensor: Tensor  # which it keeps alive


_C_TYPES: dict[type, Any] = {
    **dict.fromkeys((int, bool), ctypes.c_long),
    float: ctypes.c_double,
    **dict.fromkeys((type(None), bytes, ctypes.c_void_p), ctypes.c_void_p),
    **{struct: struct for struct in (_View, _Typed, _Matrix)},
}
# While this is a list, each call adds a function that makes it again, and the tensors that must live until then.
recorded_calls: ContextVar[list[tuple[Callable[[], object], object]] | None] = ContextVar("recorded", default=None)


def compiler() -> str:
    return os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "clang")


def build(compiler: str, flags: Sequence[str] = (), folder: Path | None = None) -> ctypes.CDLL:
    """Loads the kernels. A `folder` keeps each build, by chip, compiler and source."""
    options = [*_FLAGS, *_TARGET, *flags]
    try:
        kept = folder and folder / f"{_build_key(compiler, options)}.so"
        if kept:
            with suppress(OSError):
                return ctypes.CDLL(str(kept))
        with tempfile.TemporaryDirectory(prefix="ft-kernels-") as scratch:
            file = Path(scratch, "kernels.so")
            sources = [word for each in sorted(_FOLDER.glob("*.c")) for word in ("-include", str(each))]  # as one unit
            _run(compiler, *options, *sources, "-x", "c", os.devnull, "-lm", "-o", str(file))
            if kept:
                _keep(file, kept)
            return ctypes.CDLL(str(file))
    except (OSError, subprocess.SubprocessError) as error:
        raise CompileError(str(error)) from None


def _build_key(compiler: str, options: Sequence[str]) -> str:
    """The compiler's own macros name its version, and the chip's instructions and tuning."""
    macros = _run(compiler, *options, "-dM", "-E", "-x", "c", os.devnull)
    sources = [file.read_bytes() for file in sorted(_FOLDER.glob("*.[ch]"))]
    return hashlib.sha256(repr((macros, options, sources, platform.libc_ver())).encode()).hexdigest()[:32]


def _run(compiler: str, *arguments: str) -> bytes:
    ran = subprocess.run([compiler, *arguments], capture_output=True, timeout=_TIMEOUT_SECONDS)
    if ran.returncode:
        lines = ran.stderr.decode(errors="replace").splitlines()
        raise CompileError(next((line for line in lines if "error" in line), f"{compiler} failed"))
    return ran.stdout


def _keep(file: Path, kept: Path) -> None:
    """It is whole on disk before it gets its name, since loading a part of a library would crash."""
    with suppress(OSError):  # the next start then compiles again
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=kept.parent, delete=False) as copy:
            copy.write(file.read_bytes())
            copy.flush()
            os.fsync(copy.fileno())
        Path(copy.name).replace(kept)


@cache
def library() -> ctypes.CDLL:
    folder = None
    with suppress(OSError):
        folder = cache_folder("kernels")
    return build(compiler(), folder=folder)


@cache
def compile_problem() -> str | None:
    try:
        library()
    except CompileError as error:
        return f"could not be compiled and loaded ({error})"
    return None


def call(name: str, *arguments: Tensor | ctypes.Structure | ctypes.c_void_p | bytes | float | None) -> None:
    """A matrix goes as a `View`, and any other tensor as a pointer. Whole numbers are `long`, and others `double`."""
    converted = [value if type(value) in _C_TYPES else _tensor_argument(value) for value in arguments]
    function = partial(_function(library(), name, tuple(map(type, converted))), *converted)
    if torch.autograd._profiler_enabled():
        with torch.profiler.record_function(f"c::{name}"):
            function()
    else:
        function()
    if (calls := recorded_calls.get()) is not None:
        calls.append((function, arguments))


@cache
def _function(kernels: ctypes.CDLL, name: str, types: tuple[type, ...]) -> Callable[..., None]:
    """With a prototype, ctypes converts numbers by itself, which is several times as fast."""
    return ctypes.CFUNCTYPE(None, *(_C_TYPES[each] for each in types))((name, kernels))


def typed(matrix: Tensor | None) -> ctypes.Structure:
    """A matrix of float32 or bfloat16, for a kernel that needs each row in one piece."""
    if matrix is None:
        return _Typed()
    _check(matrix, _FLOATS)
    row, column = matrix.stride()
    if column != 1 and matrix.shape[1] > 1 and matrix.numel():
        return typed(matrix.contiguous())
    size = matrix.itemsize
    argument = _Typed(matrix.data_ptr(), row * size, size == 2)
    argument.tensor = matrix
    return argument


def strided(matrix: Tensor) -> ctypes.Structure:
    """A matrix of float32 or bfloat16, for a kernel that takes any strides."""
    _check(matrix, _FLOATS)
    argument = _Matrix(matrix.data_ptr(), *matrix.stride(), matrix.itemsize == 2)
    argument.tensor = matrix
    return argument


def as_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As a matrix whose rows are each in one piece. C would read past the end of a tensor of another shape."""
    if x.shape != shape:
        raise NotImplementedError(f"it has a tensor of {tuple(x.shape)} in place of {tuple(shape)}")
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _check(value: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    # A wrapper, such as a sharded tensor, has no memory of its own to point at.
    if type(value) not in _PLAIN or not value.is_cpu or value.dtype not in dtypes:
        raise NotImplementedError(f"it has a {type(value).__name__} of {value.dtype} on {value.device}")


def _tensor_argument(tensor: Any) -> _View | ctypes.c_void_p:
    _check(tensor, (torch.float32, torch.int32, torch.int64))
    if tensor.ndim == 2:
        return _View(tensor.data_ptr(), *tensor.stride())
    assert tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())
