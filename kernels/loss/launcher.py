"""One chunk's launches, and the buffers that all chunks share."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.gemm.grouped import Groups
from fusedformer.kernels.gemm.launcher import launch_gemm
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.launch import launch

from .problem import ROW_TILE, Chunk, Head, Options
from .products import loss_product
from .softmax import COLUMNS, STATISTICS_ROWS, Coefficients, Transform, loss_gradient, loss_logits, loss_statistics
from .tiles import choose


class KernelSteps:
    """For each chunk, call `losses` and then the products that are wanted. Tiles with no token are skipped."""

    def __init__(self, head: Head, options: Options, rows: int) -> None:
        weight = head.weight
        self._head, self._smoothing = head, options.smoothing or None
        self._transform = Transform(None if options.scale == 1 else options.scale, options.softcap)
        self._class_total = head.class_weight.sum() if options.smoothing and head.class_weight is not None else None
        # The float32 split scales by the largest value in each row, so there the skipped rows must be finite.
        allocate = weight.new_zeros if weight.element_size() == 4 else weight.new_empty
        self._buffer = self._logits = allocate((rows, ceil_div(len(weight), COLUMNS.value) * COLUMNS.value))
        self._live = weight.new_empty(0)  # int32 [1]: the chunk's tokens, in whole tiles. No product goes past them.

    def losses(self, chunk: Chunk, differentiate: bool, d_bias: Tensor | None) -> Tensor:
        """float32 [rows]. With `differentiate` the logits become their gradient, whose sum is added to `d_bias`."""
        (weight, bias, class_weight), rows, device = self._head, len(chunk.x), chunk.x.device
        logits = self._logits = self._buffer[:rows]
        live = self._live = ((chunk.live + (ROW_TILE - 1)) & -ROW_TILE).int()[None]
        smoothed = class_weight if self._smoothing else None
        work, tile = choose("logits", weight)
        subtiles = ceil_div(len(weight), tile.n) * tile.parts
        partials = logits.new_empty((3 if self._smoothing else 2, subtiles, rows), dtype=torch.float32)
        extras = bias, smoothed, self._transform, partials
        launch_gemm(loss_logits, work, tile, (chunk.x, weight, None), (logits,), extras, groups=Groups(live))

        losses, *fields = logits.new_empty((5, rows), dtype=torch.float32)
        coefficients, sizes = Coefficients(*fields), (logits.shape[1], len(weight))
        tokens = chunk.labels, chunk.factors, live
        weights = class_weight, self._class_total, self._smoothing
        arguments = logits, partials, *tokens, *weights, self._transform, losses, coefficients, rows, subtiles, *sizes
        launch(loss_statistics, rows // STATISTICS_ROWS.value, device, *arguments)
        if differentiate:
            # A small vocabulary has too few bands of columns to fill the SMs, so several programs share each.
            bands = logits.shape[1] // COLUMNS.value
            turns = min(max(2 * kernel_target(weight).sm_count // bands, 1), rows // ROW_TILE)
            sums = d_bias if d_bias is None or turns == 1 else d_bias.new_zeros((turns, len(weight)))
            given = logits, chunk.labels, live, smoothed, self._transform, coefficients, sums, *sizes
            launch(loss_gradient, bands * turns, device, *given, warps=8)
            if d_bias is not None and sums is not None and turns > 1:
                d_bias += sums.sum(0)
        return losses

    def input_gradient(self) -> Tensor:
        """float32 [rows, width]. It has few tiles and a long sum, so split-K cuts that to fill the SMs."""
        weight, rows = self._head.weight, len(self._logits)
        (vocabulary, width), (work, tile) = weight.shape, choose("d_x", weight)
        # Pointers load whole vectors only up to a multiple of 16, so PyTorch adds the last few classes.
        whole = vocabulary if tile.tma_load or vocabulary < 16 else vocabulary // 16 * 16
        steps = ceil_div(whole, tile.k)
        splits = _splits(ceil_div(rows, tile.m) * ceil_div(width, tile.n), steps, kernel_target(weight).sm_count)
        length = ceil_div(steps, splits) * tile.k
        bounds = torch.arange(0, (splits + 1) * length, length, dtype=torch.int32, device=weight.device)
        partials = weight.new_empty((splits, rows, width), dtype=torch.float32)
        operands = self._logits[:, :whole], weight[:whole].T, None
        groups = Groups(self._live)
        launch_gemm(loss_product, work, tile, operands, (partials,), (rows, False), groups=groups, bounds=bounds)
        total = partials.sum(0)
        if whole < vocabulary:
            total.addmm_(self._logits[:, whole:vocabulary].float(), weight[whole:].float())
        return total

    def add_weight_gradient(self, chunk: Chunk, total: Tensor) -> None:
        """The first chunk overwrites `total`, and later ones add to it."""
        weight, live = self._head.weight, self._live
        work, tile = choose("d_weight", weight)
        # The rows of `total` that the product visits: none for a later chunk that has no token, and otherwise all.
        in_use = live.clamp(int(chunk.is_first), 1) * (ceil_div(len(weight), tile.m) * tile.m)
        # With some padding, pointers load the logits as whole vectors. The float32 split is given only real values.
        padded = len(weight) if work.operands == "split" else ceil_div(len(weight), 16) * 16
        operands = self._logits[:, :padded].T, chunk.x.T, None
        groups, bounds, adds = Groups(in_use), F.pad(live, (1, 0)), not chunk.is_first
        launch_gemm(loss_product, work, tile, operands, (total,), (len(total), adds), groups=groups, bounds=bounds)


@functools.cache
def _splits(tiles: int, steps: int, sm_count: int) -> int:
    """The split-K that should end soonest. Starting and storing a tile costs about as much as 16 steps of its loop."""
    return min(range(1, 9), key=lambda splits: ceil_div(tiles * splits, sm_count) * (ceil_div(steps, splits) + 16))
