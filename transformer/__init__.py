"""Triton kernels for masked attention and feed-forward blocks that drop into a standard Transformer."""

from fusedformer import distributed, models, nn
from fusedformer.compare import compare
from fusedformer.fuse import explain, fuse, unfuse
from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.attention.sdpa import scaled_dot_product_attention
from fusedformer.kernels.feedforward.api import feed_forward
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.linear_attention.api import linear_attention
from fusedformer.kernels.loss.api import linear_cross_entropy
from fusedformer.kernels.moe.api import experts
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.rotary.api import rotary, rotary_into_cache
from fusedformer.kernels.runtime.backend import backend, record_paths
from fusedformer.quantize import quantize

__version__ = "0.2.0"

__all__ = [
    "Mask",
    "MaskPlan",
    "add_norm",
    "attention",
    "backend",
    "compare",
    "distributed",
    "experts",
    "explain",
    "feed_forward",
    "fuse",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "models",
    "nn",
    "quantize",
    "record_paths",
    "rotary",
    "rotary_into_cache",
    "scaled_dot_product_attention",
    "self_attention",
    "unfuse",
]
