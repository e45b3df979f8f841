"""`feed_forward`: checks the arguments and chooses the path."""

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.gemm import api as gemm
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch

if HAS_TRITON:
    from . import ops


@replayable
def feed_forward(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    activation: str = "gelu",
    dropout_p: float | Dropout = 0.0,
) -> Tensor:
    """`dropout(act(x @ w_in.T + b_in)) @ w_out.T + b_out`, with weights in `nn.Linear`'s layout.

    With `w_gate` the hidden layer is `act(x @ w_gate.T + b_gate) * (x @ w_in.T + b_in)`. `activation` is "relu",
    "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu". Dropout applies whenever `dropout_p` is positive.
    """
    pytorch.check_activation(activation)
    dropout = Dropout.of(dropout_p)
    if b_gate is not None and w_gate is None:
        raise ValueError("b_gate needs w_gate")
    x, cast = gemm.checked_input(x)
    hidden, width = gemm.shape_of("w_in", w_in, 2)[0], gemm.shape_of("w_out", w_out, 2)[0]
    weights = pytorch.Weights(
        w_in=gemm.checked_weight("w_in", w_in, (hidden, x.shape[-1]), x, cast),
        w_out=gemm.checked_weight("w_out", w_out, (width, hidden), x, cast),
        w_gate=gemm.checked_weight("w_gate", w_gate, w_in.shape, x, cast),
        b_in=gemm.checked_weight("b_in", b_in, (hidden,), x, cast),
        b_gate=gemm.checked_weight("b_gate", b_gate, (hidden,), x, cast),
        b_out=gemm.checked_weight("b_out", b_out, (width,), x, cast),
    )
    pytorch_is_faster = gemm.why_cublas_is_faster(x, w_in) or _why_unmeasured(x.device, x.dtype)
    if not gemm.runs_on_kernels("feed_forward", x, weights, pytorch_is_faster):
        return pytorch.feed_forward(x, weights, activation, dropout.p)
    return gemm.like_rows_of(x, ops.feed_forward(gemm.as_rows(x), weights, activation, dropout.seeded(x.device)))


@torch.compiler.assume_constant_result
def _why_unmeasured(device: torch.device, dtype: torch.dtype) -> str:
    gpu = target(device)
    newer = gpu is not None and gpu.arch >= 100 and dtype != torch.float32
    return "our half-precision tiles have not been measured against cuBLAS on this GPU" if newer else ""
