"""Runs Triton kernels on CPU tensors, with the interpreter's faults mended."""

import dataclasses
import operator
import os
from functools import partial

import ml_dtypes
import numpy as np


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _mend_bfloat16(interpreter)
    _mend_indexing(interpreter)
    _patch_once_a_launch(interpreter)
    _remember_types(interpreter)


def _mend_bfloat16(interpreter):
    """As shipped, a product multiplies the raw bits and a cast truncates."""
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def mended_cast(self, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(x), dtype)
        return handle(widened(x).data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    builder.cast_impl = mended_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def _mend_indexing(interpreter):
    """From 2.4 on, NumPy takes no array of one element for an int, as a loop's bound is."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def _patch_once_a_launch(interpreter):
    """Most of the time would go on patching the language again for each call within a kernel."""
    from triton.language import standard

    function, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    run = function.run

    def quiet_run(self, *args, **kwargs):
        scope = interpreter._patch_lang(standard.cdiv.fn)  # `tl.core`, which `tl.sum` calls into
        try:
            with np.errstate(all="ignore"):  # as on a GPU
                return run(self, *args, **kwargs)
        finally:
            scope.restore()

    function.run = quiet_run
    function.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_types(interpreter):
    """Half of the rest would go on deriving the same few types again for each operation."""
    import triton.language as tl

    def attributes(cls, *args, build):
        build(instance := object.__new__(cls), *args)
        return vars(instance)

    def block_key(element, shape):
        return element.name, *[(type(n), getattr(n, "value", n)) for n in shape]

    name = operator.attrgetter("name")
    block = _cached(partial(attributes, tl.block_type, build=tl.block_type.__init__), block_key)
    tensor = _cached(partial(attributes, tl.tensor, None, build=tl.tensor.__init__), name)
    tl.block_type.__init__ = lambda self, *args: vars(self).update(block(*args))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(tensor(type), handle=handle)
    interpreter._get_np_dtype = _cached(interpreter._get_np_dtype, name)

    block_type, semantic = tl.block_type, interpreter.TritonSemantic
    block_type.with_element_ty = _cached(block_type.with_element_ty, lambda a, b: (a.name, b.name))
    block_type.to_ir = _cached(block_type.to_ir, lambda self, _: self.name)
    for method in "binary_op_type_checking_impl", "broadcast_impl_value":
        setattr(semantic, method, _skipped_if_idle(getattr(semantic, method), tl.tensor))


def _skipped_if_idle(convert, tensor):
    """Once `convert` has returned two tensors as they were, it is not asked about their types."""
    idle = set()

    def converted(self, a, b, *options, **named):
        if named or type(a) is not tensor or type(b) is not tensor:
            return convert(self, a, b, *options, **named)
        if (key := (a.type.name, b.type.name, options)) in idle:
            return a, b
        results = convert(self, a, b, *options)
        if results[0] is a and results[1] is b:
            idle.add(key)
        return results

    return converted


def _cached(function, key):
    results = {}

    def cached(*args):
        if (known := key(*args)) not in results:
            results[known] = function(*args)
        return results[known]

    return cached
