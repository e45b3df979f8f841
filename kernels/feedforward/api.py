"""`feed_forward`: checks the arguments and chooses the path."""

from typing import Any

from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.gemm import api as gemm
from fusedformer.kernels.gemm.formats import read_weight
from fusedformer.kernels.gemm.operands import Adapted
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch

if HAS_TRITON:
    from . import ops


@replayable
def feed_forward(
    x: Any,
    w_in: Any,
    w_out: Any,
    *,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    w_gate: Any = None,
    b_gate: Tensor | None = None,
    activation: str = "gelu",
    dropout_p: float | Dropout = 0.0,
) -> Tensor:
    """`dropout(act(x @ w_in.T + b_in)) @ w_out.T + b_out`, with weights in `nn.Linear`'s layout.

    With `w_gate` the hidden layer is `act(x @ w_gate.T + b_gate) * (x @ w_in.T + b_in)`. `activation` is "relu",
    "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu". Dropout applies whenever `dropout_p` is positive.
    The weights may be ones that `quantize` has stored in eight bits.
    """
    pytorch.check_activation(activation)
    dropout = Dropout.of(dropout_p)
    if b_gate is not None and w_gate is None:
        raise ValueError("b_gate needs w_gate")
    x, cast = gemm.checked_input(x)
    w_in, w_out, w_gate = read_weight(w_in), read_weight(w_out), read_weight(w_gate)
    hidden, width = gemm.shape_of("w_in", w_in, 2)[0], gemm.shape_of("w_out", w_out, 2)[0]
    weights = pytorch.Weights(
        w_in=gemm.checked_weight("w_in", w_in, (hidden, x.shape[-1]), x, cast),
        w_out=gemm.checked_weight("w_out", w_out, (width, hidden), x, cast),
        w_gate=gemm.checked_weight("w_gate", w_gate, w_in.shape, x, cast),
        b_in=gemm.checked_bias("b_in", b_in, w_in, x, cast),
        b_gate=gemm.checked_bias("b_gate", b_gate, w_gate, x, cast),
        b_out=gemm.checked_bias("b_out", b_out, w_out, x, cast),
    )
    if gemm.are_quantized(w_in=w_in, w_out=w_out, w_gate=w_gate):
        out = gemm.inference_only(lambda: _in_eight_bits(gemm.as_rows(x), weights, activation, dropout), x, *weights)
        return gemm.like_rows_of(x, out)
    pytorch_is_faster = gemm.why_cublas_is_faster(x, w_in) or gemm.why_unmeasured(x.device, x.dtype)
    if not gemm.runs_on_kernels("feed_forward", x, weights, pytorch_is_faster):
        return pytorch.feed_forward(x, weights, activation, dropout.p)
    block = ops.with_adapters if Adapted in (type(w_in), type(w_out), type(w_gate)) else ops.feed_forward
    return gemm.like_rows_of(x, block(gemm.as_rows(x), weights, activation, dropout.seeded(x.device)))


def _in_eight_bits(x: Any, weights: pytorch.Weights, activation: str, dropout: Dropout) -> Tensor:
    if gemm.runs_on_kernels("feed_forward", x, weights, ""):
        return ops.in_eight_bits(x, weights, activation, dropout.seeded(x.device))
    return pytorch.feed_forward(x, weights, activation, dropout.p)
