"""Attention's two matrix products. An operand is `(tile,)` or, with `cfg.split`, `(high, low, scale)`."""

import triton
import triton.language as tl

from fusedformer.kernels.float_split import split_rows


@triton.jit
def operand(tile: tl.tensor, cfg: tl.constexpr) -> tuple:
    return split_rows(tile) if cfg.split else (tile,)


@triton.jit
def _three_products(a: tl.tuple, b: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    # Tensor cores truncate as they accumulate: start from zero, with the small terms.
    small = tl.dot(a[1 - FIRST], b[FIRST], tl.dot(a[FIRST], b[1 - FIRST]))
    return tl.dot(a[0], b[0], small) * a[2][:, None]


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """a @ b.T"""
    if cfg.split:
        # A transposed tile adds the same terms in the same order, and so repeats the forward's scores.
        products = _three_products(a, (tl.trans(b[0]), tl.trans(b[1])), 1 if cfg.by_key else 0) * b[2][None, :]
    else:
        products = tl.dot(a[0], tl.trans(b[0]), input_precision=cfg.precision)
    return products


@triton.jit
def add_weighted(sums: tl.tensor, weights: tl.tensor, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """sums + weights @ b, for float32 `weights`."""
    if cfg.split:
        sums += _three_products(split_rows(weights * b[2][None, :]), b, 0)
    else:
        sums = tl.dot(weights.to(b[0].dtype), b[0], sums, input_precision=cfg.precision)
    return sums
