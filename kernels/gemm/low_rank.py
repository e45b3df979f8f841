"""Products with a LoRA adapter. No weight is merged: the GEMM loop starts its sum from the low-rank term.

    forward    reduced = scaling * dropout(x) @ down.T       y   = x @ weight.T + reduced @ up.T
    backward   d_reduced = scaling * d_y @ up                d_x = d_y @ weight + dropout(d_reduced @ down)

So both directions are a thin product, which goes to cuBLAS, and one GEMM with a `LowRank` term.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.double_backward import Gradients, differentiate, takes_batched_gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .grouped import UNGROUPED
from .launcher import classify, launch_gemm, strided
from .operands import NO_TERM, Adapted, Adapter, LowRank
from .product import cublas, gemm, matmul, product, weight_gradient
from .pytorch import add_adapter
from .tiles import choose, narrowed

Rates = tuple[float, float]  # an adapter's scaling and dropout rate


@custom_op("out")
def gemm_thin(a: Tensor, b: Tensor, factor: float, out: Tensor) -> None:
    """Set `out` to `factor * a @ b`."""
    torch.addmm(out, a, b, beta=0, alpha=factor, out=out)


def _thin(a: Tensor, b: Tensor, factor: float) -> Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]))
    gemm_thin(a, b, factor, out)
    return out


@custom_op("out")
def gemm_low_rank(a: Tensor, b: Tensor, bias: Tensor | None, term: LowRank, add: bool, out: Tensor) -> None:
    """Compute what `gemm` does, and add the low-rank term."""
    assert term.left is not None and term.right is not None
    gpu, work = kernel_target(a), classify("product", len(a), (a, b), UNGROUPED)._replace(adapted=True)
    if work.operands == "half":
        tile, extras = narrowed(choose(gpu, work), gpu, work, len(b)), (bias, strided(out) if add else None)
        launch_gemm(product, work, tile, (a, b, None), (out,), extras, low_rank=(term, NO_TERM))
        return
    gemm(a, b, bias, UNGROUPED, add, out)  # The hi/lo split has no registers to spare, and cuBLAS takes any alignment.
    if term.keep is None:
        torch.addmm(out, term.left, term.right.T, out=out)
    else:
        out += cublas(term.left, term.right).masked_fill_(~term.keep, 0)


def accumulate(a: Tensor, b: Tensor, bias: Tensor | None, term: LowRank, add: bool, out: Tensor) -> None:
    """Run `gemm`, and add the low-rank term if there is one."""
    gemm(a, b, bias, UNGROUPED, add, out) if term.left is None else gemm_low_rank(a, b, bias, term, add, out)


def adapted_matmul(a: Tensor, b: Tensor, bias: Tensor | None, term: LowRank) -> Tensor:
    """Run `matmul`, and add the low-rank term if there is one."""
    if term.left is None:
        return matmul(a, b, bias)
    out = a.new_empty((a.shape[0], b.shape[0]))
    gemm_low_rank(a, b, bias, term, False, out)
    return out


class Pass(NamedTuple):
    """One pass through an adapter, as its backward needs it. Without an adapter, all of it is None."""

    down: Any = None
    up: Any = None
    reduced: Any = None  # [tokens, rank]
    keep: Any = None  # bool [tokens, in], with dropout

    @staticmethod
    def of(x: Tensor, factors: Sequence[Tensor | None], rates: Rates) -> "Pass":
        down, up = factors
        if down is None:
            return Pass()
        scaling, dropout_p = rates
        x, keep = torch.native_dropout(x, dropout_p, True) if dropout_p else (x, None)
        return Pass(down, up, _thin(x, down.T, scaling), keep)

    def term(self) -> LowRank:
        return LowRank(self.reduced, self.up)

    def reverse(self, d_y: Any, rates: Rates, wanted: bool) -> LowRank:
        """The term in the input's gradient. The gradient of `down` needs it too."""
        if self.down is None or not wanted:
            return NO_TERM
        return LowRank(_thin(d_y, self.up, _gain(rates)), self.down.T, self.keep)

    def gradients(self, d_y: Any, x: Any, reverse: Any, wanted: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the adapter's `down` and `up` matrices. One that is not wanted is None."""
        d_down = _thin(reverse.left.T, self._kept(x), 1.0) if wanted[0] else None
        return d_down, _thin(d_y.T, self.reduced, 1.0) if wanted[1] else None

    def repeat(self, x: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any, rates: Rates) -> Tensor:
        """The whole projection on PyTorch's operators, with this pass's dropout, for a second derivative."""
        out = F.linear(x, weight, bias)
        return out if down is None else add_adapter(out, self._kept(x), Adapter(down, up, _gain(rates)))

    def _kept(self, x: Tensor) -> Tensor:
        return x if self.keep is None else x * self.keep


def _gain(rates: Rates) -> float:
    return rates[0] * Dropout(rates[1]).gain


def taken_apart(weight: Any) -> tuple[Any, tuple[Tensor | None, Tensor | None], Rates]:
    """The base weight, the adapter's two factors and its rates, as arguments for an `autograd.Function`."""
    if type(weight) is not Adapted:
        return weight, (None, None), (1.0, 0.0)
    down, up, scaling, dropout_p = weight.adapter
    return weight.base, (distinct(down), distinct(up)), (scaling, dropout_p)


def term_of(x: Any, weight: Any) -> LowRank:
    """What the weight's adapter, if it has one, adds to its product with `x`. There is no autograd."""
    _, factors, rates = taken_apart(weight)
    return Pass.of(x, factors, rates).term()


def linear(x: Tensor, weight: Adapted, bias: Tensor | None) -> Tensor:
    base, factors, rates = taken_apart(weight)
    if needs_grad(x, base, bias, *factors):
        return _AdaptedLinear.apply(rates, x, distinct(base), contiguous(bias), *factors)
    return adapted_matmul(x, base, contiguous(bias), term_of(x, weight))


@backward_nests_too
class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rates: Rates, x: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor) -> Tensor:
        _, _, want_weight, _, want_down, want_up = ctx.needs_input_grad
        adapter, ctx.rates = Pass.of(x, (down, up), rates), rates
        ctx.save_for_backward(x if want_weight or want_down or want_up else None, weight, *adapter)
        return adapted_matmul(x, weight, bias, adapter.term())

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (x, weight, *saved), (_, want_x, want_weight, want_bias, *want_factors) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        adapter, d_out = Pass(*saved), d_out.contiguous()
        d_bias = d_out.sum(0) if want_bias else None
        if torch.is_grad_enabled():
            if x is None:  # Its own gradient does not depend on its value.
                x = d_out.new_zeros((len(d_out), weight.shape[1]), requires_grad=True)
            d_x, d_weight, *d_factors = differentiate(
                lambda x, weight, down, up: [adapter.repeat(x, weight, None, down, up, ctx.rates)],
                (x, weight, adapter.down, adapter.up),
                (want_x, want_weight, *want_factors),
                [d_out],
            )
            return None, d_x, d_weight, d_bias, *d_factors
        reverse = adapter.reverse(d_out, ctx.rates, want_x or want_factors[0])
        d_x = adapted_matmul(d_out, weight.T, None, reverse) if want_x else None
        d_weight = weight_gradient(d_out, x, weight, want_weight)
        return None, d_x, d_weight, d_bias, *adapter.gradients(d_out, x, reverse, want_factors)
