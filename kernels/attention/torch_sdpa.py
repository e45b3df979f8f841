"""PyTorch's own scaled dot-product attention, kept clear of its faults and given a second derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa  # bound now: users may patch ours over it

from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.compat import unfused_sdpa
from fusedformer.kernels.runtime.double_backward import Gradients, differentiate
from fusedformer.kernels.runtime.tracing import surely


def has_unusual_strides(q: Tensor) -> bool:
    """SDPA lays its output out like q, and writes it wrongly if that puts another axis inside the last."""
    return any(surely(stride < q.shape[3]) for stride in q.stride()[:3])


def call_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """On [batch, heads, length, dim], where k and v may have fewer heads. `mask` needs no gradient."""
    if has_unusual_strides(q):
        q = q.clone(memory_format=torch.contiguous_format)
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 - a symbolic bool would not do
    if grouped and torch.jit.is_tracing():  # ONNX export from such a trace does not take `enable_gqa`
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        grouped = False
    is_shared = mask is None or mask.dim() < 3 or mask.shape[-3] == 1
    if grouped and q.is_cpu and is_shared and not causal and surely(q.shape[2] == 1):  # read each KV head once
        folded = q.reshape(q.shape[0], k.shape[1], q.shape[1] // k.shape[1], q.shape[3])
        return call_sdpa(folded, k, v, mask, dropout_p, False, scale).reshape(*q.shape[:3], v.shape[3])
    out = torch_sdpa(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)
    if dropout_p or not (out.requires_grad and can_sync(out)):
        return out
    mask = mask.clone() if mask is not None and mask.is_inference() else mask
    return _TwiceDifferentiable.apply(out, q, k, v, mask, causal, scale)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes SDPA's output on. A backward that has to be differentiable goes round SDPA's fused one, which is not."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.causal, ctx.scale = causal, scale
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        if not torch.is_grad_enabled():
            return d_out, *(None,) * 6
        *inputs, mask = ctx.saved_tensors
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, d_out.new_zeros(()), -torch.inf)

        def unfused(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
            options = {"is_causal": ctx.causal, "scale": ctx.scale, "enable_gqa": q.shape[1] != k.shape[1]}
            return [unfused_sdpa(q, k, v, mask, **options)[0]]

        return None, *differentiate(unfused, inputs, ctx.needs_input_grad[1:4], [d_out]), None, None, None
