"""One call of linear attention in checked form: what the kernels and the PyTorch path both start from."""

import math
from typing import NamedTuple

from torch import Tensor

EPS = 1e-10  # Normalisation adds this to the sum of a query's weights, as flash-linear-attention does.


class Problem(NamedTuple):
    q: Tensor  # [batch, heads, length, dim]
    k: Tensor  # [batch, kv heads, length, dim]
    v: Tensor  # [batch, kv heads, length, v dim]
    log_decay: Tensor | None  # float32 or wider; three axes that broadcast to [batch, heads, length]
    state: Tensor | None  # float32 or wider, of `state_shape`
    cu_seqlens: Tensor | None
    causal: bool
    scale: float
    normalize: bool

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        """With normalisation, one more column holds the sum of the keys."""
        batch, heads, _, dim = self.q.shape
        sequences = batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, heads, dim, self.v.shape[3] + int(self.normalize)


def divisors(totals: Tensor) -> Tensor:
    """What normalisation divides by. A query with no weight gives zeros, and must not magnify gradients by 1 / EPS."""
    return (totals + EPS).masked_fill(totals == 0, math.inf)
