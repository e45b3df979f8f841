"""The residual stream, whose additions share a kernel with the norms that follow them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.dropout import with_seed
from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype

from .weights import Norm


class Residual:
    """Each addition is put off until the next norm, even if that is in the next layer.

    pre-norm:   residual.add(branch(residual.read(norm)))
    post-norm:  residual.add(branch(residual.read())); residual.normalize(norm)
    at the end: residual.result(final_norm)
    """

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self.seeds: list[Tensor] = []  # The running layer's dropout seeds.
        self._matmul_dtype = autocast_dtype(x) if x.dtype != torch.float64 else None
        self._update: Tensor | None = None  # not yet added to `_x`, with its bias and dropout rate
        self._bias: Tensor | None = None
        self._dropout_p = 0.0
        self._norm: Norm | None = None  # not yet applied to the sum
        self._cast: Any = None  # `_x` as `read()` last gave it, until something is added

    def state(self) -> tuple[Any, ...]:
        return self._x, self._update, self._bias, self._dropout_p, self._norm, self._cast

    def resume(self, state: tuple[Any, ...]) -> "Residual":
        self._x, self._update, self._bias, self._dropout_p, self._norm, self._cast = state
        return self

    def add(self, update: Tensor, bias: Tensor | None = None, dropout_p: float = 0.0) -> None:
        """x += dropout(update + bias). Given here, a projection's bias gets its gradient from the norm's kernel."""
        if self._update is not None or self._norm is not None:
            self._settle()
        self._update, self._bias, self._dropout_p, self._cast = update, bias, dropout_p, None

    def normalize(self, norm: Norm) -> None:
        """x = norm(x)."""
        if self._norm is not None:
            self._settle()
        self._norm, self._cast = norm, None

    def read(self, norm: Norm | None = None, fp8: bool = False) -> Any:
        """A branch's input: x or norm(x), already in the dtype that autocast would cast it to.

        With `fp8`, only weights in FP8 will read it, so a norm may give it as a `Quantized`.
        """
        dtype = self._matmul_dtype
        if norm is None:
            if self._norm is not None and (dtype is not None or fp8):
                self._x, self._cast = self._add_norm(self._norm, also_as=dtype or self._x.dtype, for_fp8=fp8)
            elif self._cast is None or (type(self._cast) is Quantized and not fp8):
                self._cast = autocast(self._settle(), dtype)
            return self._cast
        if self._norm is not None:
            self._settle()
        if self._update is None:
            return self._add_norm(norm, out_dtype=dtype, for_fp8=fp8)
        normed, self._x = self._add_norm(norm, return_sum=True, out_dtype=dtype, for_fp8=fp8)
        return normed

    def result(self, norm: Norm | None = None) -> Tensor:
        """x or norm(x), in the dtype that PyTorch's operators give."""
        if norm is not None:
            self.normalize(norm)
        return self._settle()

    def _settle(self) -> Tensor:
        if self._norm is not None:
            self._x = self._add_norm(self._norm)
        elif self._update is not None:
            update = self._update if self._bias is None else self._update + self._bias.to(self._update.dtype)
            self._x = self._x + (F.dropout(update, self._dropout_p) if self._dropout_p else update)
            self._update, self._bias, self._dropout_p = None, None, 0.0
        return self._x

    def _add_norm(self, norm: Norm, **outputs: Any) -> Any:
        update, x_bias, dropout_p = self._update, self._bias, with_seed(self._dropout_p, self.seeds)
        self._update, self._bias, self._dropout_p, self._norm = None, None, 0.0, None
        weight, bias, eps, kind, offset = norm
        if eps is None:  # PyTorch takes the epsilon of the dtype that it computes in, which is at least float32.
            eps = torch.finfo(torch.promote_types(self._x.dtype, torch.float32)).eps
        outputs |= {"eps": eps, "norm": kind, "weight_offset": offset}
        if update is None:
            return add_norm(self._x, None, weight, bias, **outputs)
        return add_norm(update, self._x, weight, bias, x_bias=x_bias, dropout_p=dropout_p, **outputs)
