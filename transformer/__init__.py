"""Triton kernels for masked attention and feed-forward blocks that drop into a standard Transformer."""

from fusedformer.kernels.backend import backend, record_paths
from fusedformer.kernels.feedforward.api import experts, feed_forward, linear
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.rotary.api import rotary, rotary_into_cache

__all__ = ["add_norm", "backend", "experts", "feed_forward", "linear", "record_paths", "rotary", "rotary_into_cache"]
