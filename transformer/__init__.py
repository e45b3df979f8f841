"""Triton kernels for masked attention and feed-forward blocks that drop into a standard Transformer."""

from fusedformer.kernels.backend import backend, record_paths
from fusedformer.kernels.feedforward.api import experts, feed_forward, linear

__all__ = ["backend", "experts", "feed_forward", "linear", "record_paths"]
