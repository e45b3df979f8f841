"""The score and its dropout, for every kernel. Indices arrive broadcast, so tiles may be transposed."""

import triton
import triton.language as tl

from fusedformer.kernels.common.exp import tanh
from fusedformer.kernels.common.philox import init_rng, keep_tile

from .masking import apply_mask
from .memory import row_pointers
from .relative import add_relative
from .schedule import clamp


@triton.jit
def _load_bias(
    inputs: tl.tuple, sequence: tl.tuple, head: tl.tensor, rows: tl.tensor, column: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Shaped like the scores or, with `cfg.turn_bias`, like their transpose."""
    bias, lanes = inputs.bias, tl.expand_dims(tl.arange(0, cfg.n), 1 if cfg.turn_bias else 0)
    # Rows are padded to 8, and a mask in such steps keeps the loads wide. Documents start anywhere.
    keys = (sequence.key_room + 7) // 8 * 8 if inputs.cu_keys is None else sequence.key_room
    if not cfg.bias_by_query:
        pointers, live = row_pointers(bias, sequence.batch, head, 0) + tl.zeros((1, 1), tl.int32), True
    elif cfg.by_key:
        pointers = row_pointers(bias, sequence.batch, head, sequence.q_start + column)
        pointers, live = pointers + lanes * ((bias.row >> 3) * 8), lanes < sequence.queries - column
    else:
        pointers, live = row_pointers(bias, sequence.batch, head, sequence.q_start + rows), rows < sequence.queries
    if cfg.bias_by_key:
        j = tl.trans(rows) if cfg.turn_bias else rows if cfg.by_key else tl.multiple_of(column, cfg.n) + lanes
        pointers, live = pointers + (j if inputs.cu_keys is None else sequence.k_start + j), (j < keys) & live
    return tl.load(pointers, mask=live, other=0.0).to(tl.float32)


@triton.jit
def score_tile(
    products: tl.tensor, inputs: tl.tuple, owner: tl.tuple, at: tl.tuple, cfg: tl.constexpr, MASKED: tl.constexpr
) -> tuple:
    """The scores of a `ScoreTile` from q . k, -inf where hidden, and the cap's slope. `owner` is (sequence, head)."""
    sequence, head = owner
    rows, column = at.rows, at.column
    scores, factor, addend, cap_slope = products, inputs.scale, 0.0, 1.0
    if inputs.softcap is not None:
        scores, factor = tanh(scores * (inputs.scale / inputs.softcap)), inputs.softcap
        cap_slope = 1 - scores * scores
    BIASED: tl.constexpr = inputs.bias is not None and (MASKED or not cfg.bias_planned)
    TURNED: tl.constexpr = BIASED and cfg.turn_bias
    if BIASED:
        addend = _load_bias(inputs, sequence, head, rows, column, cfg)
    if inputs.slopes is not None:
        columns = column + tl.arange(0, cfg.n)[None, :]
        i, j = (columns, rows) if cfg.by_key else (rows, columns)
        # The tokens past the last document count as one more, which has no slopes.
        number = sequence.batch if inputs.cu_keys is None else clamp(sequence.number, 0, sequence.sizes.documents - 1)
        slope = tl.load(inputs.slopes + number * sequence.sizes.slope_stride + head).to(tl.float32)
        distance = tl.abs((i + sequence.offset - j).to(tl.float32))
        addend -= slope * (tl.trans(distance) if TURNED else distance)
    # The explicit fma rounds the score here. Otherwise the compiler would fuse the product into `score - row_max`, and
    # a huge score would no longer cancel its own maximum.
    if TURNED:
        scores = tl.trans(tl.fma(tl.trans(scores), factor, addend))
    elif cfg.scale_first:
        scores = tl.fma(scores, factor, addend)
    if inputs.relative_bias is not None:
        scores = add_relative(scores, inputs, owner, at, cfg)
    if MASKED:
        scores = apply_mask(scores, inputs, owner, at, cfg)
    return scores, cap_slope


@triton.jit
def head_rng(inputs: tl.tuple, sequence: tl.tuple, head: tl.tensor) -> tuple:
    heads = sequence.sizes.heads
    return (0,) if inputs.dropout.seed is None else init_rng(inputs.dropout, sequence.number * heads + head)


@triton.jit
def dropped(
    x: tl.tensor, inputs: tl.tuple, rng: tl.tuple, row: tl.tensor, column: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """`x` with the dropped elements zeroed. Callers apply the gain once, after their sums."""
    if inputs.dropout.seed is not None:
        # With a literal zero the compiler selects after narrowing to 16 bits, and has to repack every pair.
        x = tl.where(keep_tile(rng, row, column, cfg.m, cfg.n, cfg.by_key), x, inputs.dropout.gain * 0.0)
    return x
