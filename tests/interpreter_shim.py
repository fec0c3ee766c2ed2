"""Mends Triton's interpreter where it differs from a GPU (bfloat16, float8, run-time loop bounds) or wastes time."""

import dataclasses

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# The interpreter keeps these as raw integers, and would compute on them as such.
NARROW_TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
}


def widened(handle):
    narrow = NARROW_TYPES.get(handle.dtype.scalar.name)
    return interpreter.TensorHandle(handle.data.view(narrow).astype(np.float32), tl.float32) if narrow else handle


def rounded(values, dtype):
    storage = interpreter._get_np_dtype(dtype)
    return interpreter.TensorHandle(values.astype(NARROW_TYPES.get(dtype.name, storage)).view(storage), dtype)


def install():
    builder = interpreter.InterpreterBuilder
    stock_convert, stock_binary, stock_dot = builder.create_fp_to_fp, builder.binary_op, builder.create_dot
    stock_patch = interpreter._patch_lang_tensor

    def cast(self, source, dtype):
        return rounded(widened(source).data, dtype.scalar)

    def convert(self, source, dtype, rounding):
        return stock_convert(self, source, dtype, rounding) if "RTZ" in str(rounding) else cast(self, source, dtype)

    def binary(self, left, right, operation):
        if left.dtype.scalar != tl.bfloat16:
            return stock_binary(self, left, right, operation)
        result = operation(widened(left).data, widened(right).data)
        return interpreter.TensorHandle(result, tl.int1) if result.dtype == bool else rounded(result, tl.bfloat16)

    def patch_tensor(tensor, scope):
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_fp_to_fp, builder.binary_op = cast, convert, binary
    builder.create_dot = lambda self, a, b, *rest: stock_dot(self, widened(a), widened(b), *rest)
    interpreter._patch_lang_tensor = patch_tensor
    np.seterr(all="ignore")  # a GPU overflows, and computes masked lanes, without a word
    skip_needless_work()


def skip_needless_work():
    stock_patch, patched_modules = interpreter._patch_lang, set()

    def patch_language_once(function):
        """Triton does it on every call of a jit function, and undoes it for a compiler that this process lacks."""
        if function.__module__ not in patched_modules:
            stock_patch(function)
            patched_modules.add(function.__module__)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_language_once
    # It repeats each integer operation in 64 bits, for an assertion that it then leaves out.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
