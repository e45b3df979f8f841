"""`experts`: checks the arguments and chooses the path."""

from torch import Tensor

from fusedformer.kernels.feedforward.pytorch import check_activation
from fusedformer.kernels.gemm import api as gemm
from fusedformer.kernels.gemm.formats import read_weight
from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch

if HAS_TRITON:
    from . import ops


@replayable
def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    w_gate: Tensor | None = None,
    packed_gate: bool = False,
    activation: str = "silu",
) -> Tensor:
    """A mixture of experts: each token's sum over its choices of `weights * feed_forward(x, expert indices)`.

    `x` is [..., width]; `indices` and `weights` are [..., choices]; `w_in` and `w_gate` are [experts, hidden, width]
    and `w_out` is [experts, width, hidden]. A choice whose index names no expert adds nothing.

    With `packed_gate`, `w_in` is [experts, 2 * hidden, width], with the gate's rows first. That trains with less work
    than its two halves would. The weights may be ones that `quantize` has stored in eight bits.
    """
    check_activation(activation)
    x, cast = gemm.checked_input(x)
    w_in, w_out, w_gate = read_weight(w_in), read_weight(w_out), read_weight(w_gate)
    if packed_gate and w_gate is not None:
        raise ValueError("with packed_gate the gate is part of w_in, so w_gate must be None")
    count, height, _ = gemm.shape_of("w_in", w_in, 3)
    hidden = height // 2 if packed_gate else height
    w_in = gemm.checked_weight("w_in", w_in, (count, 2 * hidden if packed_gate else hidden, x.shape[-1]), x, cast)
    gemm.shape_of("w_out", w_out, 3)
    w_out = gemm.checked_weight("w_out", w_out, (count, x.shape[-1], hidden), x, cast)
    w_gate = gemm.checked_weight("w_gate", w_gate, w_in.shape, x, cast)
    arguments.check_integers("indices", indices)
    if indices.dim() != x.dim() or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"indices must have shape {[*x.shape[:-1], 'choices']}, got {list(indices.shape)}")
    arguments.check_device("indices", indices, x.device)
    arguments.check_operand("weights", weights, indices.shape, x.device)
    is_quantized = gemm.are_quantized(w_in=w_in, w_out=w_out, w_gate=w_gate)
    path = ops if gemm.runs_on_kernels("experts", x, (indices, weights, w_in, w_gate, w_out), "") else pytorch
    mixture = pytorch.Mixture(gemm.as_rows(x), gemm.as_rows(indices), gemm.as_rows(weights), w_in, w_gate, w_out)
    if not is_quantized:
        return gemm.like_rows_of(x, path.experts(mixture, activation, packed_gate))
    mix = pytorch.experts if path is pytorch else ops.in_eight_bits
    return gemm.like_rows_of(x, gemm.inference_only(lambda: mix(mixture, activation, packed_gate), x, weights))
