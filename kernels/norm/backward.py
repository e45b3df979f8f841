"""The gradients of `add_norm`, in two launches and with no atomics, so that every run gives the same bits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.partials import add_partials
from fusedformer.kernels.common.philox import dropout_params, init_rng, keep_rows
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.launch import launch

from .configs import backward_tile
from .pytorch import Options
from .rows import column_indices, load_rows, load_weight, matrix, norm_config, row_mean, row_means, store_rows

HELD_COLUMNS = tl.constexpr(4096)  # wider rows fill the registers, so they read each input only where it is used


class Upstream(NamedTuple):
    y: Tensor | None
    second: Tensor | None  # only beside `y`
    total: Tensor | None


class Gradients(NamedTuple):
    x: Tensor | None
    residual: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    x_bias: Tensor | None = None


@triton.jit(do_not_specialize=["count"])
def norm_backward(
    matrices: tl.tuple,
    stats: tl.tensor,
    weight: tl.tensor,
    dx_out: tl.tensor,
    d_residual_out: tl.tensor,
    partials: tl.tensor,  # float32 [3, programs, width]
    d_parameters: tl.tuple,  # of weight, bias and x_bias; this kernel only asks which are wanted
    dropout: tl.tuple,
    count: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """The norm's backward on [count, width], as a persistent kernel.

    A program loops over tiles of rows, writes their gradients, and sums the parameters' gradients into `partials`.
    """
    dy, d_second, d_sum, total = matrices
    program, programs = tl.program_id(0), tl.num_programs(0)
    in_width = column_indices(cfg) < cfg.width
    if weight is not None and cfg.columns <= HELD_COLUMNS:
        gain = load_weight(weight, cfg)
    if dropout.seed is not None:
        rng = init_rng(dropout, 0)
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
                g = tl.fma(g, gain if cfg.columns <= HELD_COLUMNS else load_weight(weight, cfg), 0.0)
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
            ds = tl.where(keep_rows(rng, rows, 0, cfg.columns), ds * dropout.gain, 0.0)
        store_rows(dx_out, ds, rows, inside, cfg)
        d_x_bias += tl.sum(ds, 0)

    sums = (d_weight, d_bias, d_x_bias)
    for i in tl.static_range(3):
        if d_parameters[i] is not None:
            tl.store(partials + (i * programs + program) * cfg.width + column_indices(cfg), sums[i][None, :], in_width)


@custom_op("gradients")
def add_norm_backward(
    upstream: Upstream,
    total: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    gradients: Gradients,
    dropout: Dropout,
    options: Options,
) -> None:
    width, gpu, (dx, d_residual, *wanted) = total.shape[-1], kernel_target(total), gradients
    count, d_parameters, reads = total.numel() // width, tuple(wanted), (upstream.y, upstream.second, total)
    tile = backward_tile(gpu, width, max(tensor.itemsize for tensor in reads if tensor is not None))
    cfg = norm_config(width, tile, options, dropout, *reads, weight)
    programs, partials = min(ceil_div(count, tile.rows), gpu.sm_count * tile.persistent), None
    if any(gradient is not None for gradient in d_parameters):
        partials = total.new_empty((3, programs, width), dtype=torch.float32)
    inputs = (tuple(matrix(tensor, width) for tensor in (*upstream, total)), stats, weight)
    others = (dx, d_residual, partials, d_parameters, dropout_params(dropout), count, cfg)
    launch(norm_backward, programs, total.device, *inputs, *others, warps=tile.warps)
    if partials is not None:
        add_partials(partials, d_parameters)
