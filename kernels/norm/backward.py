"""The gradients of `add_norm`, in two launches and with no atomics, so that every run gives the same bits.

Each program of the first launch walks over its share of the rows, writes their gradients and keeps running sums for
the parameters. The second launch adds up the programs' sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.dropout import keep_rows, open_stream
from fusedformer.kernels.launch import launch
from fusedformer.kernels.norm.configs import backward_tile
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
from fusedformer.kernels.shares import add_shares

HELD_COLUMNS = tl.constexpr(4096)  # wider rows fill the registers, so they read each input only where it is used


@triton.jit(do_not_specialize=["count"])
def norm_backward(
    dy: tl.tuple,
    d_second: tl.tuple,
    d_sum: tl.tuple,
    total: tl.tuple,
    stats: tl.tensor,
    weight: tl.tensor,
    dx_out: tl.tensor,
    d_residual_out: tl.tensor,
    shares: tl.tensor,  # float32 [3, programs, width]
    d_parameters: tl.tuple,  # of weight, bias and x_bias; this kernel only asks which are wanted
    dropout: tl.tuple,
    count: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    in_width = column_indices(cfg) < cfg.width
    if weight is not None and cfg.columns <= HELD_COLUMNS:
        gain = load_parameter(weight, cfg)
    if dropout.seed is not None:
        stream = open_stream(dropout, 0)
    d_weight = tl.zeros([cfg.columns], tl.float32)
    d_bias = tl.zeros([cfg.columns], tl.float32)
    d_x_bias = tl.zeros([cfg.columns], tl.float32)

    # The compiler removes whatever feeds only gradients that nobody wants.
    for tile in tl.range(program, tl.cdiv(count, cfg.rows), programs, num_stages=cfg.stages):
        rows = tl.cast(tile, tl.int64) * cfg.rows + tl.arange(0, cfg.rows)
        inside = (rows < count)[:, None] & in_width
        ds = tl.zeros([cfg.rows, cfg.columns], tl.float32)
        if d_sum[0] is not None and cfg.columns <= HELD_COLUMNS:
            ds = load_rows(d_sum, rows, inside, cfg)
        if dy[0] is not None:
            g = load_rows(dy, rows, inside, cfg)
            if d_second[0] is not None:
                g += load_rows(d_second, rows, inside, cfg)
            normed = load_rows(total, rows, inside, cfg)
            scale = tl.load(stats + 2 * rows + 1, rows < count, other=0.0)[:, None]
            if cfg.centered:
                normed -= tl.load(stats + 2 * rows, rows < count, other=0.0)[:, None]
            normed *= scale
            d_weight += tl.sum(g * normed, 0)
            d_bias += tl.sum(g, 0)
            if weight is not None:
                # Rounded here: fused into `g - shift`, the product would not cancel its own mean.
                g = tl.fma(g, gain if cfg.columns <= HELD_COLUMNS else load_parameter(weight, cfg), 0.0)
            if cfg.centered:
                along, shift = row_means(g * normed, g, cfg)
                g -= shift[:, None]
            else:
                along = row_mean(g * normed, cfg)
            ds += (g - normed * along[:, None]) * scale
        if d_sum[0] is not None and cfg.columns > HELD_COLUMNS:
            ds += load_rows(d_sum, rows, inside, cfg)
        store_rows(d_residual_out, ds, rows, inside, cfg)
        if dropout.seed is not None:
            ds = tl.where(keep_rows(stream, rows, 0, cfg.columns), ds * dropout.gain, 0.0)
        store_rows(dx_out, ds, rows, inside, cfg)
        d_x_bias += tl.sum(ds, 0)

    sums = (d_weight, d_bias, d_x_bias)
    for i in tl.static_range(3):
        if d_parameters[i] is not None:
            tl.store(shares + (i * programs + program) * cfg.width + column_indices(cfg), sums[i][None, :], in_width)


@opaque("dx", "d_residual", "d_weight", "d_bias", "d_x_bias")
def add_norm_backward(
    dy: Tensor | None,
    d_second: Tensor | None,  # only beside dy
    d_sum: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    dx: Tensor | None,
    d_residual: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    d_x_bias: Tensor | None,
    dropout: Dropout,
    centered: bool,
) -> None:
    width, device, gpu = total.shape[-1], total.device, kernel_target(total)
    count = total.numel() // width
    widest = max(t.itemsize for t in (dy, d_second, total) if t is not None)
    tile = backward_tile(gpu, width, widest)
    cfg = settings(width, tile, centered, dropout, dy, d_second, total, weight)
    programs = min(ceil_div(count, tile.rows), gpu.processors * tile.resident)

    d_parameters = (d_weight, d_bias, d_x_bias)
    trains = d_weight is not None or d_bias is not None or d_x_bias is not None
    shares = torch.empty((3, programs, width), dtype=torch.float32, device=device) if trains else None
    inputs = (*[matrix(t, width) for t in (dy, d_second, d_sum, total)], stats, weight)
    outputs = (dx, d_residual, shares, d_parameters)
    launch(norm_backward, programs, device, *inputs, *outputs, dropout, count, cfg, warps=tile.warps)
    if shares is not None:
        add_shares(shares, d_parameters)
