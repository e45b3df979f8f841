"""The loss on PyTorch's operators: the textbook form, and one chunk's steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div

from .problem import Chunk, Head, Options, sum_dtype

_SLABS = 16  # A pass that needs a temporary copy takes a matrix in this many slabs of rows,
_LEAST_SLAB = 2**18  # which have at least this many elements.
_LEAST_GPU_SLAB = 2**24  # A GPU's softmax gives a row to one SM, so smaller slabs would leave most of them idle.


def slabs(matrix: Tensor) -> list[slice]:
    least = _LEAST_GPU_SLAB if matrix.is_cuda else _LEAST_SLAB
    height = max(ceil_div(len(matrix), _SLABS), least // max(matrix.shape[1], 1), 1)
    return [slice(start, start + height) for start in range(0, len(matrix), height)]


def textbook(x: Tensor, head: Head, target: Tensor, options: Options, reduction: str) -> Tensor:
    """It holds all the logits. The weight may have further axes, and the target may hold probabilities."""
    weight, bias = head.weight.to(options.dtype), None if head.bias is None else head.bias.to(options.dtype)
    if weight.dim() == 2:
        logits = F.linear(x.to(options.dtype), weight, bias)
    else:
        logits = F.linear(x.to(options.dtype), weight.flatten(0, -2), None if bias is None else bias.flatten())
        logits = logits.unflatten(1, weight.shape[:-1])
    logits = logits.to(sum_dtype(options.dtype))
    if options.scale != 1:
        logits = logits * options.scale
    if options.softcap is not None:
        logits = torch.tanh(logits / options.softcap) * options.softcap
    class_weight = None if head.class_weight is None else head.class_weight.to(logits.dtype)
    how = {"ignore_index": options.ignore_index, "label_smoothing": options.smoothing, "reduction": reduction}
    return F.cross_entropy(logits, target, class_weight, **how)  # type: ignore[arg-type]


def _product(gradient: Tensor, other: Tensor) -> Tensor:
    """The logits' gradient fills float16's range, so a product with it needs float32's."""
    if gradient.dtype != torch.float16:
        return gradient @ other
    return torch.mm(gradient, other, out_dtype=torch.float32) if gradient.is_cuda else gradient.float() @ other.float()


class TorchSteps:
    """The steps of `launcher.KernelSteps`, on PyTorch's operators."""

    def __init__(self, head: Head, options: Options, rows: int) -> None:
        self._head, self._options = head, options
        self._buffer = self._logits = head.weight.new_empty((rows, len(head.weight)))

    def losses(self, chunk: Chunk, differentiate: bool, d_bias: Tensor | None) -> Tensor:
        (weight, bias, _), logits = self._head, self._buffer[: len(chunk.x)]
        self._logits = logits
        if bias is None:
            torch.mm(chunk.x, weight.T, out=logits)
        else:
            torch.addmm(bias, chunk.x, weight.T, out=logits)
        losses = []
        for rows in slabs(logits):
            slab = logits[rows].to(sum_dtype(logits.dtype))
            losses.append(self._softmax(slab, chunk.labels[rows, None], chunk.factors[rows, None], differentiate))
            if d_bias is not None:
                d_bias += slab.sum(0)
            if differentiate and slab.dtype != logits.dtype:
                logits[rows] = slab
        return torch.cat(losses)[:, 0]

    def _softmax(self, logits: Tensor, labels: Tensor, factors: Tensor, differentiate: bool) -> Tensor:
        """Returns the losses [rows, 1], and overwrites the logits with their gradient."""
        class_weight, (_, _, smoothing, scale, softcap) = self._head.class_weight, self._options
        slope = None
        if softcap is not None:
            logits.mul_(scale / softcap).tanh_()
            slope = logits.square().neg_().add_(1) if differentiate else None
            logits.mul_(softcap)
        elif scale != 1:
            logits.mul_(scale)
        log_p = torch.log_softmax(logits, 1)
        hard = (1 - smoothing) * (1.0 if class_weight is None else class_weight[labels])
        losses, mass = log_p.gather(1, labels) * -hard, hard
        if smoothing and class_weight is not None:
            soft = class_weight * (smoothing / len(class_weight))
            losses, mass = losses - (log_p * soft).sum(1, keepdim=True), mass + soft.sum()
        if differentiate:
            torch.mul(log_p.exp_(), factors * mass, out=logits).scatter_add_(1, labels, factors * -hard)
            if smoothing:
                logits.addcmul_(factors, soft, value=-1)
            if slope is not None:
                logits.mul_(slope)
        return losses

    def input_gradient(self) -> Tensor:
        return _product(self._logits, self._head.weight)

    def add_weight_gradient(self, chunk: Chunk, total: Tensor) -> None:
        if total.dtype == chunk.x.dtype:
            total.addmm_(self._logits.T, chunk.x, beta=0 if chunk.is_first else 1)
            return
        for rows in slabs(total):
            product = _product(self._logits.T[rows], chunk.x)
            total[rows].copy_(product) if chunk.is_first else total[rows].add_(product)
