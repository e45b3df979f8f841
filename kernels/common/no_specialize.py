"""`do_not_specialize` for ints inside tuples, which Triton would compile anew for 1 and for multiples of 16."""

import triton
import triton.language as tl


def no_specialize(n: int) -> int:
    """Encode `n` as a number that is neither 1 nor a multiple of 16."""
    return 4 * n + 2


@triton.jit
def decode(n: tl.tensor) -> tl.tensor:
    return n >> 2
