"""Runs a forward that `source.py` has rewritten, with residual additions, norms and rotary positions on the kernels."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedformer.huggingface.caches import ForwardCache
from fusedformer.huggingface.families import OWN_CODE
from fusedformer.huggingface.source import ROTARY, parameter_names, rewrite
from fusedformer.kernels.rotary.api import rotary_from_tables
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import backend, is_capturing, is_strided, note_path, why_stock_is_faster
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.adapters import is_lora
from fusedformer.layer.fp8_copy import add_norm_for
from fusedformer.layer.patches import patched_function, patched_method, why_patched
from fusedformer.layer.plain import has_global_hooks, why_not_plain
from fusedformer.layer.quantized import holds_quantized
from fusedformer.layer.weights import (
    NORMS,
    Dense,
    Norm,
    project,
    project_each,
    why_linear_is_called,
    why_norm_is_called,
)
from fusedformer.traced.blocks import FusedNorm, few_tokens
from fusedformer.traced.classes import Fused
from fusedformer.traced.handover import current_handover, take_normed


class FusedCode(Fused):
    @classmethod
    def layout_of(cls, module: Any) -> Any:
        kind = type(module)
        if not kind.__module__.startswith(OWN_CODE) or "forward" not in vars(kind) or patched_method(kind):
            return None
        if kind.__name__.endswith("Embeddings"):  # Their sums broadcast, and are no residual stream.
            return None
        norms = [name for name, x in children_of(module).items() if type(x) in NORMS or isinstance(x, FusedNorm)]
        rotates = ROTARY in inspect.unwrap(kind.forward).__code__.co_names and _rotary_fraction(kind.__module__) > 0
        linears = [name for name, x in children_of(module).items() if hasattr(x, "in_features")]
        return rewrite(kind, frozenset(norms), frozenset(linears), rotates)

    def why_stock(self) -> str:
        reason = why_patched(self)
        return reason and f"it {reason}"

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or has_global_hooks() or why_patched(self):  # The compiler fuses these itself.
            return None
        x = args[0] if args else keywords.get(parameter_names(self.stock)[0])
        if type(x) is not Tensor or x.dim() < 2 or few_tokens(x):
            return None
        return self.layout.forward(self, *args, **keywords)

    def _add(self, residual: Any, update: Any, module: Any) -> tuple[Any, Tensor | None]:
        """The sum, and its norm unless the module has to be called."""
        if (options := _add_norm_options(residual, update, module)) is None:
            return residual + update, None
        normed, total = add_norm_for(module, update, residual, return_sum=True, **options)
        return total, normed

    def _add_normalize(self, residual: Any, update: Any, module: Any) -> Tensor:
        options = _add_norm_options(residual, update, module)
        return module(residual + update) if options is None else add_norm_for(module, update, residual, **options)

    def _add_last(self, residual: Any, update: Any) -> Any:
        handover = current_handover()
        if handover is None or (module := handover.next_norms.get(self)) is None:
            return residual + update
        total, normed = self._add(residual, update, module)
        handover.pending = None if normed is None else (module, total, normed)
        return total

    def _normalize(self, module: Any, x: Tensor) -> Tensor:
        normed = take_normed(module, x)
        return module(x) if normed is None else normed

    def _project(self, module: Any, x: Any) -> Tensor:
        return project(module, x) if is_lora(module) and type(x) is Tensor else module(x)

    def _project_each(self, x: Tensor, *modules: Any) -> tuple[Tensor, ...] | None:
        """None where the modules are to be called. Ordinary ones save only launches, which count in a CUDA graph."""
        is_worth_it = is_capturing() or holds_quantized(self) or any(map(is_lora, modules))
        if not is_worth_it or any(map(why_linear_is_called, modules)):
            return None
        return project_each([Dense.of(module) for module in modules], x)

    def _rotate(self, function: Callable[..., Any], update: Any, *args: Any, **keywords: Any) -> Any:
        """`update` is None, or the cache that the keys go to next, with the values and the layer."""
        home = sys.modules[self.stock.__module__]
        is_usual = len(args) == 4 and keywords in ({}, {"unsqueeze_dim": 1}) and all(type(x) is Tensor for x in args)
        if is_usual and not patched_function(home, ROTARY, "rotate_half") and _fits_rotary(self, *args):
            if not (reason := why_stock_is_faster(args[0].device)):
                cache, *rest = update or (None,)
                return cache.rotate(*args, *rest) if isinstance(cache, ForwardCache) else rotary_from_tables(*args)
            note_path("rotary", reason)
        return function(*args, **keywords)


def _add_norm_options(residual: Any, update: Any, module: Any) -> dict[str, Any] | None:
    """The arguments with which `add_norm` stands in for this norm of a sum, or None."""
    if type(residual) is not Tensor or type(update) is not Tensor or residual.shape != update.shape:
        return None
    if not all(is_strided(x) and x.is_floating_point() and x.dim() for x in (residual, update)):
        return None
    dtype, width = torch.promote_types(residual.dtype, update.dtype), update.shape[-1]
    if isinstance(module, FusedNorm):
        norm = None if why_not_plain(module, (type(module),)) else module.read_norm(width, dtype)
    else:
        norm = None if why_norm_is_called(module) or module.normalized_shape != (width,) else Norm.of(module)
    if norm is None or norm.eps is None or residual.device != update.device:
        return None
    if any(x is not None and (x.device != update.device or x.shape != (width,)) for x in norm[:2]):
        return None
    options = {
        "weight": norm.weight,
        "bias": norm.bias,
        "eps": norm.eps,
        "norm": norm.kind,
        "weight_offset": norm.offset,
    }
    return options | {"out_dtype": dtype if isinstance(module, FusedNorm) else None}


def _fits_rotary(module: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if q.dim() != 4 or k.dim() != 4 or cos.dim() != 3 or cos.shape != sin.shape or cos.shape[2] % 2:
        return False
    batch, _, length, dim = q.shape
    if (k.shape[0], *k.shape[2:]) != (batch, length, dim) or cos.shape[:2] not in ((1, length), (batch, length)):
        return False
    is_covered = cos.shape[2] == dim or (cos.shape[2] < dim and _rotary_fraction(module.stock.__module__) < 1)
    # Wider tables make most families' results wider. Under autocast only a cache would notice.
    is_cast_back = module.training and autocast_dtype(q) is not None
    return is_covered and (q.dtype == k.dtype == cos.dtype or is_cast_back or _keeps_dtype(module.stock.__module__))


def _probe(width: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
    """q, k, cos and sin, with no two elements alike and no use of the random generator."""
    values = torch.arange(1, 193, device="cpu", dtype=torch.float32).sin()
    q, k = values.view(2, 2, 2, 3, 8).to(dtype)
    return q, k, *values.flip(0)[: 12 * width].view(2, 2, 3, width)


def _try_rotary(home: str, *inputs: Tensor) -> Any:
    """The family's own result, or None if it does not take these inputs."""
    if patched_function(sys.modules[home], ROTARY, "rotate_half"):
        return None
    try:
        q, k = getattr(sys.modules[home], ROTARY)(*inputs)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return q, k


@functools.cache
def _rotary_fraction(home: str) -> float:
    """0.5 if the family's rotary function equals ours on part of a head, 1 if on a whole head only, and else 0."""
    for width in 4, 8:
        inputs = _probe(width)
        with backend("torch"):
            expected = rotary_from_tables(*inputs)
        if (result := _try_rotary(home, *inputs)) is not None:
            agrees = all(a.shape == b.shape and a.allclose(b, atol=1e-5) for a, b in zip(result, expected, strict=True))
            return width / 8 if agrees else 0
    return 0


@functools.cache
def _keeps_dtype(home: str) -> bool:
    result = _try_rotary(home, *_probe(8, torch.bfloat16))
    return result is not None and result[0].dtype == result[1].dtype == torch.bfloat16
