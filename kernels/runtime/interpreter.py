"""Repairs to Triton's interpreter, without which the kernels fail or give wrong values under TRITON_INTERPRET=1."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as interp

from .compat import extend_interpreted_tensor, triton_ir

Builder = interp.InterpreterBuilder


def _fix_bfloat16() -> None:
    """Make bf16 casts, dots and operators act on values, not raw bits; refuse bf16 reductions."""
    real_cast, real_dot, real_binary = Builder.cast_impl, Builder.create_dot, Builder.binary_op
    real_fma, real_reduce = Builder.create_fma, interp.ReduceScanOpInterface.apply

    def widen(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interp.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self: Any, x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return real_cast(self, widen(x), dtype)
        rounded = torch.from_numpy(np.array(widen(x).data, np.float32)).bfloat16()
        return interp.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = real_binary(self, widen(a), widen(b), op)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast(self, result, tl.bfloat16) if narrow else result

    def fma(self: Any, *args: Any) -> Any:
        result = real_fma(self, *map(widen, args))
        return cast(self, result, tl.bfloat16) if args[2].dtype.scalar == tl.bfloat16 else result

    def reduce(self: Any, tensors: Any) -> Any:
        if any(t.dtype == tl.bfloat16 for t in (tensors if isinstance(tensors, tuple) else [tensors])):
            raise TypeError("convert bfloat16 to float32 before a reduction or scan")
        return real_reduce(self, tensors)

    interp.ReduceScanOpInterface.apply = reduce
    Builder.cast_impl, Builder.binary_op, Builder.create_fma = cast, binary, fma
    Builder.create_dot = lambda self, a, b, *rest: real_dot(self, widen(a), widen(b), *rest)
    Builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)


def _fix_float8() -> None:
    """Make float8e4nv round to the nearest and saturate, as the GPU does. Unrepaired, 1.97 becomes 1.0."""
    real_convert, real_cast, real_dot = Builder.create_fp_to_fp, Builder.cast_impl, Builder.create_dot

    def widen(x: Any) -> Any:
        if x.dtype.scalar != tl.float8e4nv:
            return x
        values = torch.from_numpy(np.array(x.data)).view(torch.float8_e4m3fn).float()
        return interp.TensorHandle(values.numpy(), tl.float32)

    def convert(self: Any, x: Any, dtype: Any, *rounding: Any) -> Any:
        if dtype.scalar == tl.float8e4nv:
            values = torch.from_numpy(np.array(real_cast(self, x, tl.float32).data)).clamp(-448, 448)
            return interp.TensorHandle(values.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), tl.float8e4nv)
        if x.dtype.scalar == tl.float8e4nv:
            return real_cast(self, widen(x), dtype)
        return real_convert(self, x, dtype, *rounding)

    Builder.create_fp_to_fp = convert
    Builder.create_dot = lambda self, a, b, *rest: real_dot(self, widen(a), widen(b), *rest)


def _fix_comparisons() -> None:
    """Give a comparison's result the type int1. Otherwise broadcasting a scalar result turns it into numbers."""
    real_binary = Builder.binary_op

    def binary(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = real_binary(self, a, b, op)
        return interp.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    Builder.binary_op = binary


def _add_descriptor_sums() -> None:
    """Supply a descriptor's `atomic_add`."""
    ir = triton_ir()

    def reduce(self: Any, kind: Any, descriptor: Any, value: Any, offsets: Any) -> Any:
        assert kind.name == "ADD", kind
        pointers, mask = descriptor.materialize_pointers(offsets)
        return self.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointers, value, mask, ir.MEM_SEMANTIC.RELAXED, None)

    Builder.create_descriptor_reduce = reduce


@functools.cache
def repair() -> None:
    """Apply the repairs, once a process."""
    # On Triton 3.6 with NumPy 2.4, `range(n)` would not take a run-time scalar.
    extend_interpreted_tensor("__index__", lambda tensor: int(tensor.handle.data.item()))
    _fix_bfloat16()
    _fix_float8()
    _fix_comparisons()
    _add_descriptor_sums()
