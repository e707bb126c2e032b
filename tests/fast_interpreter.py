"""Halves the time of Triton's interpreter, which does the same bookkeeping again for every operation."""

import dataclasses
import inspect
from contextlib import suppress
from functools import cache


def speed_up_the_interpreter():
    for speed_up in (_patch_once, _patch_once_per_launch, _skip_unread_checks, _share_shapes, _remember_numpy_types):
        with suppress(ImportError, AttributeError):  # the names are Triton's own, and it is only slower without them
            speed_up()


def _patch_once():
    """It searches its whole language for functions to replace, also when they have been replaced."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    patch = interpreter._patch_builtin

    @cache
    def builtins_of(package):
        return [name for name, member in inspect.getmembers(package) if is_builtin(member)]

    def patch_unless_done(package, *others):
        if any(is_builtin(getattr(package, name)) for name in builtins_of(package)[:1]):
            patch(package, *others)

    interpreter._patch_builtin = patch_unless_done


def _patch_once_per_launch():
    """It prepares a function's module on every nested call."""
    from triton.runtime.interpreter import InterpretedFunction

    usual_run = InterpretedFunction.run
    usual_call = InterpretedFunction.__call__
    prepared = set()

    def run(self, *arguments, **options):
        prepared.clear()
        return usual_run(self, *arguments, **options)

    def call(self, *arguments, **options):
        if self.fn.__module__ in prepared:
            return self.rewrite()(*arguments, **options)
        prepared.add(self.fn.__module__)
        return usual_call(self, *arguments, **options)

    InterpretedFunction.run = run
    InterpretedFunction.__call__ = call


def _skip_unread_checks():
    """It repeats each integer operation in 64 bits, for an assertion on overflow that only `debug` makes."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)


def _share_shapes():
    """It checks and wraps the shape of every value and type anew."""
    from triton.language.core import block_type, tensor

    usual_tensor = tensor.__init__
    usual_type = block_type.__init__
    tensors = {}
    types = {}

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            usual_tensor(self, handle, type)
            tensors[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def init_type(self, element_ty, shape):
        key = (element_ty.name, *shape)
        if key not in types:
            usual_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    tensor.__init__ = init_tensor
    block_type.__init__ = init_type


def _remember_numpy_types():
    """It builds its table of NumPy's types for every look-up."""
    from triton.runtime import interpreter

    look_up = interpreter._get_np_dtype
    known = {}

    def remembered(type):
        if type.name not in known:
            known[type.name] = look_up(type)
        return known[type.name]

    interpreter._get_np_dtype = remembered
