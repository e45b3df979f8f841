"""Triton kernels for masked attention and feed-forward blocks that drop into a standard Transformer."""

from fusedformer.kernels.backend import backend, record_paths

__all__ = ["backend", "record_paths"]
