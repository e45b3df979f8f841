"""Tells a kernel whether it is compiled. Triton's interpreter has neither inline assembly nor libdevice."""

import triton.language as tl

from fusedformer.kernels.runtime.device import INTERPRETED

IS_COMPILED = tl.constexpr(not INTERPRETED)
