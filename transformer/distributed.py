"""Attention over a sequence whose length is split across the ranks of a process group.

This is Ulysses: the ranks trade their share of the length for a share of the heads, attend, and trade back. So every
mask keeps its meaning, causal work is balanced, and no rank holds more than its share of q, k and v.
"""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fusedformer.kernels.attention import api
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.attention.mask_function import MaskFunction, function_of
from fusedformer.kernels.runtime import arguments


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    group: Any = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    return_lse: bool = False,
    check_ranks: bool = True,
) -> Any:
    """`fusedformer.attention`, where rank r holds the r-th of equal, consecutive pieces of q, k, v and the result.

    `mask`, `bias`, `sinks`, `alibi_slopes` and `relative_bias` describe the whole sequence and are the same on every
    rank. Their gradients add up over the ranks to the whole one. Every rank has to make the call, and the backward.

    `check_ranks` compares the ranks' shapes first, which waits for the device. Without it, unequal ones may hang.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before fusedformer.distributed.attention")
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask must be a Mask of the whole sequence, got {type(mask).__name__}")
    q, k, v = api.checked_inputs(q, k, v)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not in `group`")
    if check_ranks:
        _check_ranks(q, k, v, group, ranks)

    heads, kv_heads = q.shape[1], k.shape[1]
    copies, kv_share = _divide_heads(heads, kv_heads, ranks)
    share = kv_share * heads // (kv_heads * copies)
    if copies > 1:
        k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
    q, k, v = _to_heads(q, share, ranks, group), *(_to_heads(x, kv_share, ranks, group) for x in (k, v))

    def own(name: str, x: Any, axis: int) -> Any:
        if not isinstance(x, Tensor) or x.dim() < -axis or (axis == -3 and x.shape[axis] == 1):
            return x
        if x.shape[axis] != heads:
            raise ValueError(f"{name} must cover all {heads} heads, got {list(x.shape)}")
        return _pad(x, axis, share * ranks).narrow(axis, rank * share, share)

    if mask is not None:
        function = mask.function
        if isinstance(function, BlockMask):
            function = function_of(function, (q.shape[0], heads, q.shape[2], k.shape[2]), q.device)
        function = None if function is None else _from_head(function, rank * share, heads)
        mask = dataclasses.replace(mask, keep=own("keep", mask.keep, -3), function=function)
    _skip_seeds(rank if dropout_p else 0, q.device)
    by_head = {"sinks": own("sinks", sinks, -1), "alibi_slopes": own("alibi_slopes", alibi_slopes, -1)}
    by_head["relative_bias"] = own("relative_bias", relative_bias, -2)
    options: Any = {"scale": scale, "dropout_p": dropout_p, "softcap": softcap, "return_lse": return_lse}
    results = api.attention(q, k, v, mask, bias=own("bias", bias, -3), **by_head, **options)
    _skip_seeds(ranks - 1 - rank if dropout_p else 0, q.device)
    if not return_lse:
        return _to_length(results, heads, ranks, group)
    return _to_length(results[0], heads, ranks, group), _to_length(results[1][..., None], heads, ranks, group)[..., 0]


def _from_head(function: MaskFunction, first: int, heads: int) -> MaskFunction:
    """`function` for a rank whose head 0 is head `first` of all. Heads that only pad its share repeat the last."""
    return lambda b, h, query, key: function(b, (h + first).clamp(max=heads - 1), query, key)


def _check_ranks(q: Tensor, k: Tensor, v: Tensor, group: Any, ranks: int) -> None:
    own = torch.tensor([*q.shape, *k.shape, *v.shape, q.element_size()], device=q.device)
    gathered = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(gathered, own, group)
    sizes = torch.stack(gathered).tolist()
    if sizes.count(sizes[0]) != ranks:
        found = "; ".join(f"rank {r}: q {s[:4]}, k {s[4:8]}, v {s[8:12]}, {s[12]} bytes" for r, s in enumerate(sizes))
        raise ValueError(f"q, k and v must be split evenly over the ranks (pad them, and mask the padding). {found}")


def _divide_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """How many copies to make of each KV head, and how many of those a rank gets, for the fewest idle query heads."""
    group = heads // kv_heads
    options = [(c, arguments.ceil_div(kv_heads * c, ranks)) for c in range(1, group + 1) if group % c == 0]
    return min(options, key=lambda option: option[1] * group // option[0])


def _pad(x: Tensor, axis: int, size: int) -> Tensor:
    missing = size - x.shape[axis]
    return torch.nn.functional.pad(x, (0, 0) * (-axis - 1) + (0, missing)) if missing else x


def _to_heads(x: Tensor, share: int, ranks: int, group: Any) -> Tensor:
    """[batch, heads, piece, dim] -> [batch, share, ranks * piece, dim]."""
    x = _pad(x, -3, share * ranks).unflatten(1, (ranks, share)).permute(1, 3, 0, 2, 4)
    return _Exchange.apply(x, group).flatten(0, 1).permute(1, 2, 0, 3)


def _to_length(x: Tensor, heads: int, ranks: int, group: Any) -> Tensor:
    """[batch, share, ranks * piece, dim] -> [batch, heads, piece, dim], stored so that merging the heads is free."""
    x = x.permute(2, 0, 1, 3).unflatten(0, (ranks, x.shape[2] // ranks))
    return _Exchange.apply(x, group).permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :heads].transpose(1, 2)


def _skip_seeds(count: int, device: torch.device) -> None:
    """Ranks that were seeded alike take different seeds from the generator, and leave it in the same state."""
    for _ in range(count):
        torch.rand(1, device=device)


class _Exchange(torch.autograd.Function):
    """Sends `x[r]` to rank r. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, x = group, x.contiguous()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None
