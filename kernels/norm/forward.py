"""Bias, dropout, residual and norm in one pass over the rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.fp8 import TRITON_DTYPES, quantize
from fusedformer.kernels.common.philox import dropout_params, init_rng, keep_rows
from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.launch import launch

from .configs import forward_tile
from .pytorch import Inputs, Options
from .rows import (
    column_indices,
    load_parameter,
    load_rows,
    load_weight,
    matrix,
    norm_config,
    row_mean,
    row_means,
    store_rows,
)


class Outputs(NamedTuple):
    y: Tensor | None  # None if it is wanted in FP8 alone
    second: Tensor | None  # y again, in another dtype
    total: Tensor | None  # the sum
    stats: Tensor | None  # float32 [..., 2]: each row's mean and inverse deviation


@triton.jit(do_not_specialize=["count"])
def norm_forward(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    x_bias: tl.tensor,
    outputs: tl.tuple,
    fp8: tl.tensor,
    fp8_scales: tl.tensor,
    dropout: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    cfg: tl.constexpr,
    BEFORE_FP8: tl.constexpr,
) -> None:
    """Fused residual and LayerNorm or RMSNorm on [count, width]. A program holds `cfg.rows` whole rows in registers."""
    rows = tl.program_id(0).to(tl.int64) * cfg.rows + tl.arange(0, cfg.rows)
    in_width = column_indices(cfg) < cfg.width
    inside = (rows < count)[:, None] & in_width

    s = load_rows(x, rows, inside, cfg)
    if residual[0] is not None:
        skipped = load_rows(residual, rows, inside, cfg)
    if x_bias is not None:
        s += load_parameter(x_bias, cfg)
    if dropout.seed is not None:
        s = tl.where(keep_rows(init_rng(dropout, 0), rows, 0, cfg.columns), s * dropout.gain, 0.0)
    # Normalise the sum as it is stored, which is what the backward reads. Mixed dtypes promote to float32.
    if residual[0] is None:
        s = s.to(x[0].dtype.element_ty).to(tl.float32)
    elif residual[0].dtype == x[0].dtype:
        s = (s + skipped).to(x[0].dtype.element_ty).to(tl.float32)
    else:
        s += skipped
    store_rows(outputs.total, s, rows, inside, cfg)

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
        y *= load_weight(weight, cfg)
    if bias is not None:
        y += load_parameter(bias, cfg)
    store_rows(outputs.y, y, rows, inside, cfg)
    store_rows(outputs.second, y, rows, inside, cfg)
    if fp8 is not None:  # It is rounded twice, so that it equals what a pass of its own would give.
        values, row_scale = quantize(tl.where(in_width, y.to(BEFORE_FP8).to(tl.float32), 0.0))
        store_rows(fp8, values, rows, inside, cfg)
        tl.store(fp8_scales + rows, row_scale, rows < count)
    if outputs.stats is not None:
        tl.store(outputs.stats + 2 * rows, mean, rows < count)
        tl.store(outputs.stats + 2 * rows + 1, scale, rows < count)


@custom_op("outputs")
def add_norm_forward(inputs: Inputs, outputs: Outputs, dropout: Dropout, options: Options) -> None:
    _launch(inputs, outputs, None, dropout, options)


@custom_op("outputs", "rounded")
def add_norm_forward_fp8(
    inputs: Inputs, outputs: Outputs, rounded: Quantized, dropout: Dropout, options: Options
) -> None:
    """Also fill `rounded` with `y` in FP8."""
    _launch(inputs, outputs, rounded, dropout, options)


def _launch(inputs: Inputs, outputs: Outputs, rounded: Quantized | None, dropout: Dropout, options: Options) -> None:
    (x, residual, *parameters), width = inputs, inputs.x.shape[-1]
    count, itemsize = x.numel() // width, x.itemsize if residual is None or residual.dtype == x.dtype else 4
    tile = forward_tile(kernel_target(x), width, itemsize)
    cfg = norm_config(width, tile, options, dropout, *inputs, outputs.y, outputs.second)
    *fp8, dtype = (None, None, None) if rounded is None else (rounded.data, rounded.scale, TRITON_DTYPES[rounded.dtype])
    tensors = (matrix(x, width), matrix(residual, width), *parameters, outputs, *fp8, dropout_params(dropout))
    launch(
        norm_forward, ceil_div(count, tile.rows), x.device, *tensors, count, options.eps, cfg, dtype, warps=tile.warps
    )
