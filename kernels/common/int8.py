"""Converts a tile of an int8 weight to half precision in a kernel, two values in each instruction.

Triton's own conversion takes nearly twice the instructions for Hopper's tensor cores. For float16, and on older GPUs,
it converts one value at a time on a unit that is much slower than the arithmetic.
"""

import triton
import triton.language as tl

from fusedformer.kernels.common.interpreter import IS_COMPILED

# Both start from `pair`, which holds a byte in each half. They make each byte the low bits of a number whose last place
# is worth 1, and subtract the rest. The table 0xea of `lop3` is `(a & b) | c`, and 0xbf80 is -1.
# bfloat16 has seven bits of mantissa, so it takes (128 + the byte's low seven bits) - (128, or 256 if it is negative).
_TO_BFLOAT16 = tl.constexpr("""
lop3.b32 low, pair, 0x007f007f, 0x43004300, 0xea;
lop3.b32 sign, pair, 0x00800080, 0x43004300, 0xea;
mov.b32 constant, 0xbf80bf80;
fma.rn.bf16x2 OUT, sign, constant, low;
""")
# float16 has ten, and takes (1024 + (the byte + 128)) - 1152.
_TO_FLOAT16 = tl.constexpr("""
mov.b32 constant, 0x64806480;
xor.b32 low, pair, constant;
sub.f16x2 OUT, low, constant;
""")


@triton.constexpr_function
def assembly(to_bfloat16: bool, count: int) -> str:
    """The PTX that converts the two or four bytes of one register. Its results come first among the operands."""
    code = "cvt.u32.u16 bytes, $1;" if count == 2 else "mov.b32 bytes, $2;"
    for index, selector in enumerate(["0x4140", "0x4342"][: count // 2]):
        code += f"prmt.b32 pair, bytes, 0, {selector};"
        code += (_TO_BFLOAT16 if to_bfloat16 else _TO_FLOAT16).value.replace("OUT", f"${index}")
    return "{.reg .b32 bytes, pair, low, sign, constant;" + code + "}"


@triton.jit
def widen(tile: tl.tensor, like: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`tile.to(like.dtype)`. It is fastest if COUNT, 2 or 4, is the number of values that a thread loads at once."""
    if not IS_COMPILED or tile.dtype != tl.int8 or like.dtype == tl.float32:
        result = tile.to(like.dtype)
    else:
        CODE: tl.constexpr = assembly(like.dtype == tl.bfloat16, COUNT)
        result = tl.inline_asm_elementwise(CODE, "=r,h" if COUNT == 2 else "=r,=r,r", [tile], like.dtype, True, COUNT)
    return result


@triton.jit
def wait_for(total: tl.tensor) -> tl.tensor:
    """Return `total` through a move that compiles to nothing, so that Triton waits for its dots in this loop step.

    Hopper's tensor cores read a converted tile from registers while the loop runs on. The ptxas of Triton 3.6 to 3.8
    lets the next step write to those registers before the read is over, so no such dot may outlast its step.
    """
    if IS_COMPILED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total
