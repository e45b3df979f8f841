"""A paged KV cache inside the forward kernel: from a key's position, through the block table, to its address.

Key j of a sequence lies in page `table[sequence, j // page size]`, at slot `j % page size`. A sequence needs the keys
from the start of its first query's window up to `sequence.keys`, and no others are read.
"""

import triton
import triton.language as tl

from fusedformer.kernels.common.no_specialize import decode


@triton.jit
def claimed_keys(inputs: tl.tuple, sizes: tl.tuple, number: tl.tensor) -> tl.tensor:
    """How many keys the mask says that a sequence has, whether or not its row of the table can hold them."""
    if inputs.cu_keys is not None:
        is_document = number < sizes.documents
        count = tl.load(inputs.cu_keys + number + 1, is_document, 0) - tl.load(inputs.cu_keys + number, is_document, 0)
    elif inputs.key_lengths is not None:
        count = tl.maximum(tl.load(inputs.key_lengths + number), 0)
    else:
        count = sizes.keys
    return count


@triton.jit
def _first_key(sequence: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    return tl.maximum(sequence.offset - sequence.sizes.left, 0) if cfg.has_low else sequence.offset * 0


@triton.jit
def _entries(inputs: tl.tuple, sequence: tl.tuple) -> tl.tensor:
    return inputs.pages.table + sequence.number.to(tl.int64) * decode(inputs.pages.stride)


@triton.jit
def _exists(pages: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    return (pages >= 0) & (pages < decode(inputs.pages.total))


@triton.jit
def _runs(column: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """A tile is cut into runs of keys that cannot straddle a page. For each key [n, 1], where its run starts.

    A tile that is one run gives a scalar, and so takes a single look-up.
    """
    return column if cfg.page_run == cfg.n else column + tl.arange(0, cfg.n)[:, None] // cfg.page_run * cfg.page_run


@triton.jit
def pages_at(inputs: tl.tuple, sequence: tl.tuple, column: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The table's entries for the tile at `column`. Loops ask one step ahead, which keeps their loads pipelined."""
    pages = 0
    if inputs.pages is not None:
        runs = _runs(column, cfg)
        entry = runs // cfg.page_size if cfg.page_size else 0
        pages = tl.load(_entries(inputs, sequence) + entry, mask=runs < sequence.keys, other=-1)
    return pages


@triton.jit
def slots_at(
    inputs: tl.tuple, sequence: tl.tuple, column: tl.tensor, pages: tl.tensor, cfg: tl.constexpr, MASKED: tl.constexpr
) -> tuple:
    """For a tile whose entries are `pages`: the slot where each key's run starts, and whether to read the key."""
    runs, live = _runs(column, cfg), _exists(pages, inputs)
    keys = column + tl.arange(0, cfg.n)[:, None]
    live &= (keys >= _first_key(sequence, cfg)) & (keys < sequence.keys) if MASKED else tl.full((cfg.n, 1), 1, tl.int1)
    return runs % cfg.page_size if cfg.page_size else sequence.k_start + runs, live


@triton.jit
def lacks_pages(inputs: tl.tuple, sequence: tl.tuple, first: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Whether the table is too short for the sequence, or names no page for a needed key in tiles [first, end)."""
    LANES: tl.constexpr = 128
    claimed = claimed_keys(inputs, sequence.sizes, sequence.number)
    is_short = (claimed < 0) | (claimed > sequence.sizes.keys - sequence.k_start)
    first, end = tl.maximum(first * cfg.n, _first_key(sequence, cfg)), tl.minimum(end * cfg.n, sequence.keys)
    SIZE: tl.constexpr = cfg.page_size if cfg.page_size else 2**28
    last_entry = tl.where(first < end, tl.cdiv(end, SIZE), 0)
    missing = tl.zeros((LANES,), tl.int32)
    for start in range(first // SIZE, last_entry, LANES):
        entries = start + tl.arange(0, LANES)
        pages = tl.load(_entries(inputs, sequence) + entries, mask=entries < last_entry, other=0)
        missing |= (~_exists(pages, inputs)).to(tl.int32)
    return is_short | (tl.max(missing) != 0)
