"""Which sequence a program works on, and which of its chunks or segments."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.attention.memory import row_pointers
from fusedformer.kernels.attention.schedule import clamp
from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div

from .problem import Problem


class Sizes(NamedTuple):
    """Each is `no_specialize`d, so that no length compiles a new variant."""

    heads: int
    length: int
    documents: int
    segment: int  # tokens, in whole chunks
    boundaries: int  # how many states between segments each (batch, head) has room for
    chunk_slots: int  # how many chunks each (batch, head) has room for


class Sequence(NamedTuple):
    """One head of a batch entry or of a packed document. The tokens past the last document are one more."""

    batch: tl.tensor
    head: tl.tensor
    document: tl.tensor  # 0 without packing
    start: tl.tensor
    length: tl.tensor
    is_real: tl.tensor  # False past the last document, where nothing is read and zeros are written
    pair: tl.tensor  # int64: the index of (batch, head)
    number: tl.tensor  # int64: the index of its state among [sequences, heads]


def count_slots(problem: Problem, span: int) -> int:
    """Spans of tokens in each (batch, head): with documents, an upper bound that needs no look at them."""
    length, cu = problem.q.shape[2], problem.cu_seqlens
    return ceil_div(length, span) if cu is None else length // span + cu.shape[0]


def sizes_of(problem: Problem, chunk: int, segments: int) -> tuple[Sizes, int]:
    """The kernels' argument, and the tokens in a segment."""
    _, heads, length, _ = problem.q.shape
    segment = ceil_div(length, segments * chunk) * chunk
    sizes = Sizes(heads, length, problem.state_shape[0], segment, segments - 1, count_slots(problem, chunk))
    return Sizes._make(map(no_specialize, sizes)), segment


@triton.jit
def decode_sizes(sizes: tl.tuple) -> Sizes:
    return Sizes(*[decode(size) for size in sizes])


@triton.jit
def sequence_of(cu: tl.tensor, sizes: tl.tuple, entry: tl.tensor, head: tl.tensor) -> Sequence:
    """`entry` is a batch entry or a document."""
    batch, document, start, end = entry, entry * 0, entry * 0, sizes.length
    if cu is not None:
        batch, document, start = entry * 0, entry, clamp(tl.load(cu + entry), 0, sizes.length)
        end = clamp(tl.load(cu + entry + 1, mask=entry < sizes.documents, other=sizes.length), start, sizes.length)
    pair, number = tl.cast(batch, tl.int64) * sizes.heads + head, tl.cast(entry, tl.int64) * sizes.heads + head
    return Sequence(batch, head, document, start, end - start, cu is None or entry < sizes.documents, pair, number)


@triton.jit
def locate(cu: tl.tensor, sizes: tl.tuple, program: tl.tensor, span: tl.tensor) -> tuple:
    """A program's sequence, and which of its spans of tokens. A spare slot starts past the sequence's end."""
    head, slot = program % sizes.heads, program // sizes.heads
    if cu is None:
        spans = tl.cdiv(sizes.length, span)
        sequence, index = sequence_of(cu, sizes, slot // spans, head), slot % spans
    else:
        # Document d owns the slots from start(d) // span + d on. That rises with d, so a binary search finds it.
        low, high = slot * 0, sizes.documents
        while low < high:
            middle = (low + high + 1) // 2
            precedes = clamp(tl.load(cu + middle), 0, sizes.length) // span + middle <= slot
            low, high = tl.where(precedes, middle, low), tl.where(precedes, high, middle - 1)
        sequence = sequence_of(cu, sizes, low, head)
        index = tl.maximum(slot - sequence.start // span - low, 0)
    return sequence, index


@triton.jit
def token_pointers(x: tl.tuple, sequence: tl.tuple, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """To a sequence's rows of a `View`. Rounding the stride tells the compiler that 16-byte accesses are safe."""
    return row_pointers(x, sequence.batch, head, 0) + (sequence.start + tokens).to(tl.int64) * ((x.row >> 3) * 8)


@triton.jit
def chunk_slot(sequence: tl.tuple, sizes: tl.tuple, chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """A chunk's index in a buffer of [batch, heads, chunk slots]."""
    return sequence.pair * sizes.chunk_slots + (sequence.start // CHUNK + sequence.document + chunk)
