"""Feed-forward blocks and norms that tracing has recognised."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.backend import is_capturing, is_launch_bound, is_strided, why_stock_is_faster
from fusedformer.layer.fp8_copy import add_norm_for
from fusedformer.layer.patches import why_patched
from fusedformer.layer.plain import has_global_hooks
from fusedformer.layer.quantized import holds_quantized
from fusedformer.layer.weights import Norm, weight_of
from fusedformer.traced.children import Reader, suits
from fusedformer.traced.classes import Fused, small_call
from fusedformer.traced.handover import take_normed
from fusedformer.traced.patterns import match_mlp, match_norm
from fusedformer.traced.tracer import broken_guard


def few_tokens(x: Tensor) -> bool:
    """Whether [batch, length, ...] is a step of generation, or otherwise too small to repay a Triton launch."""
    if x.dim() >= 3 and x.shape[1] == 1:
        return not is_capturing()
    return not torch.compiler.is_compiling() and is_launch_bound(x, x.shape[:-1].numel(), x.shape[-1])


def only_tensor(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """A call's one argument, if that is an ordinary tensor of floats."""
    x = args[0] if len(args) == 1 and not keywords else None
    return x if isinstance(x, Tensor) and x.dim() and x.is_floating_point() and is_strided(x) else None


class FusedMlp(Fused):
    @classmethod
    def layout_of(cls, module: Any) -> Any:
        return match_mlp(module)

    def why_stock(self) -> str:
        return self._read()[2]

    def _read(self) -> tuple[Any, float, str]:
        if reason := broken_guard(self, self.layout.guards):
            return None, 0.0, reason
        reader = Reader(self)
        reader.refuse("it", why_patched(self, reader.unpatched))
        return reader.mlp(self.layout), reader.rate(self.layout.after), reader.obstacle

    def _fused(self, *args: Any, **keywords: Any) -> Tensor | None:
        if (x := only_tensor(args, keywords)) is None or has_global_hooks():
            return None
        if few_tokens(x) and not holds_quantized(self):
            return None
        weights, dropout_p, obstacle = self._read()
        if obstacle or not suits(x, weights.up.weight):
            return None
        out = weights.transform(x, [])
        return F.dropout(out, dropout_p) if dropout_p else out


class FusedNorm(Fused):
    OVERRIDES = ("kernel_condition",)

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        return match_norm(module)

    def kernel_condition(self) -> bool:
        """Whether the package `kernels` may set its `forward` here, as it does again at each `train()` and `eval()`."""
        return "forward" in vars(self)

    def why_stock(self) -> str:
        reason = why_patched(self)
        return f"it {reason}" if reason else broken_guard(self, self.layout.guards)

    def read_norm(self, width: int, dtype: torch.dtype | None) -> Norm | None:
        """None where the stock forward has to run. Norms round in ways of their own if `dtype` is not the weight's."""
        kind, eps, path, offset, _ = self.layout
        weight = weight_of(self, path) if path else None
        if path and not (isinstance(weight, Tensor) and is_strided(weight) and weight.shape == (width,)):
            return None
        if self.why_stock() or (weight is not None and dtype not in (None, weight.dtype)):
            return None
        return Norm(weight, None, eps, kind, 0.0 if weight is None else offset)

    def _fused(self, *args: Any, **keywords: Any) -> Tensor | None:
        if (x := only_tensor(args, keywords)) is None:
            return None
        is_small = small_call() is not None
        if not is_small:
            if (normed := take_normed(self, x)) is not None:
                return normed
            is_small = few_tokens(x)
            if is_small and why_stock_is_faster(x.device):
                return None
        if (norm := self.read_norm(x.shape[-1], x.dtype)) is None:
            return None
        if is_small and norm.kind == "rms" and not norm.offset:
            return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps).to(x.dtype)
        options = {"eps": norm.eps, "norm": norm.kind, "weight_offset": norm.offset}
        return add_norm_for(self, x, None, norm.weight, out_dtype=x.dtype, **options)
