"""Bias, dropout, residual and norm in one pass over the rows."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.dropout import keep_rows, open_stream
from fusedformer.kernels.launch import launch
from fusedformer.kernels.norm.configs import forward_tile
from fusedformer.kernels.norm.rows import (
    column_indices,
    load_parameter,
    load_rows,
    matrix,
    row_mean,
    row_means,
    settings,
    store_rows,
)
from fusedformer.kernels.opaque import opaque
from fusedformer.kernels.seed import Dropout


@triton.jit(do_not_specialize=["count"])
def norm_forward(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    x_bias: tl.tensor,
    y_out: tl.tensor,
    second_out: tl.tensor,
    sum_out: tl.tensor,
    stats_out: tl.tensor,
    dropout: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * cfg.rows + tl.arange(0, cfg.rows)
    in_width = column_indices(cfg) < cfg.width
    inside = (rows < count)[:, None] & in_width

    s = load_rows(x, rows, inside, cfg)
    if residual[0] is not None:
        skipped = load_rows(residual, rows, inside, cfg)
    if x_bias is not None:
        s += load_parameter(x_bias, cfg)
    if dropout.seed is not None:
        s = tl.where(keep_rows(open_stream(dropout, 0), rows, 0, cfg.columns), s * dropout.gain, 0.0)
    # Normalise the sum as it is stored, which is what the backward reads. Mixed dtypes promote to float32.
    if residual[0] is None:
        s = s.to(x[0].dtype.element_ty).to(tl.float32)
    elif residual[0].dtype == x[0].dtype:
        s = (s + skipped).to(x[0].dtype.element_ty).to(tl.float32)
    else:
        s += skipped
    store_rows(sum_out, s, rows, inside, cfg)

    if cfg.centered:
        # The second pass also corrects the mean's rounding, so that a constant row gives zeros.
        mean = row_mean(s, cfg)
        deviation = tl.where(in_width, s - mean[:, None], 0.0)
        correction, variance = row_means(deviation, deviation * deviation, cfg)
        mean += correction
        variance = tl.abs(variance - correction * correction)
        s -= mean[:, None]
    else:
        mean = tl.zeros([cfg.rows], tl.float32)
        variance = row_mean(s * s, cfg)
    scale = tl.rsqrt(variance + eps)

    y = s * scale[:, None]
    if weight is not None:
        y *= load_parameter(weight, cfg)
    if bias is not None:
        y += load_parameter(bias, cfg)
    store_rows(y_out, y, rows, inside, cfg)
    store_rows(second_out, y, rows, inside, cfg)
    if stats_out is not None:
        tl.store(stats_out + 2 * rows, mean, rows < count)
        tl.store(stats_out + 2 * rows + 1, scale, rows < count)


@opaque("y", "second", "total", "stats")
def add_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    y: Tensor,
    second: Tensor | None,  # y again, in another dtype
    total: Tensor | None,  # the sum
    stats: Tensor | None,  # float32 [..., 2]: each row's mean and inverse deviation
    dropout: Dropout,
    eps: float,
    centered: bool,
) -> None:
    width = x.shape[-1]
    count = x.numel() // width
    itemsize = x.itemsize if residual is None or residual.dtype == x.dtype else 4
    tile = forward_tile(kernel_target(x), width, itemsize)
    cfg = settings(width, tile, centered, dropout, x, residual, weight, bias, x_bias, y, second)
    inputs = (matrix(x, width), matrix(residual, width), weight, bias, x_bias)
    programs = ceil_div(count, tile.rows)
    launch(
        norm_forward, programs, x.device, *inputs, y, second, total, stats, dropout, count, eps, cfg, warps=tile.warps
    )
