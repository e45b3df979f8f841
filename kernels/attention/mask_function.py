"""FlexAttention's mask functions and block masks: as a program for the kernels, and piece by piece for PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode

from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.compat import version_of

from .compat import call_allowing_modes
from .mask_program import FULL, HIDDEN, PARTIAL, Evaluation, axes_of, bound_tiles, look_up, steps_of
from .mask_tracer import trace
from .mask_writer import Untranslatable
from .problem import NO_PROGRAM, PLAN_TILE, Problem, Program

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_AT_ONCE = 2**22  # PyTorch's path evaluates a function on this many pairs at a time.
BOUNDS_AT_ONCE = 2**18  # This many tiles are bounded at a time. Each takes two float64 for each step of the program.
# After a graph break, torch.compile would compile the function in pieces, and hide what passes between them.
_trace_uncompiled = torch.compiler.disable(trace)


class Opaque(NamedTuple):
    """A function that PyTorch can evaluate, but that has no program."""

    function: MaskFunction
    reason: str


def read(
    given: MaskFunction, keep: Tensor | None, sizes: Sequence[int], device: torch.device
) -> tuple[Program | Opaque, list[Any]]:
    """`given` and `keep` as one function for sizes (batch, heads, L, S), and the values that it depends on."""

    def with_keep(*indices: Tensor) -> Tensor:
        return _broadcast_element(keep, indices) & given(*indices)  # `given` may change the indices in place.

    function = given if keep is None else with_keep
    try:
        if torch.compiler.is_dynamo_compiling():
            return call_allowing_modes(trace, function, sizes, device)
        return _trace_uncompiled(function, sizes, device)
    except Untranslatable as error:
        opaque = Opaque(function, f"the mask function runs on PyTorch alone: {error.args[0]}")
    except Exception as error:  # It is the user's code, which may raise anything.
        raise _refusal(error) from error
    # One pair is evaluated now, so that a function which PyTorch cannot run either fails here.
    _on_every_index(function, [torch.zeros(1, dtype=torch.int32, device=device)] * 4)
    return opaque, []


def _refusal(error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(
        f"the mask function cannot be evaluated on indices (batch, head, query, key). {type(error).__name__}: {error}"
    )


def _broadcast_element(tensor: Any, indices: Sequence[Tensor]) -> Tensor:
    return tensor[tuple([0 if size == 1 else index for size, index in zip(tensor.shape, indices, strict=True)])]


def function_of(blocks: BlockMask, sizes: Sequence[int], device: torch.device) -> MaskFunction:
    """As in FlexAttention, a full block shows every pair, a partial one asks `mask_mod`, and the others show none."""
    shape, (rows, columns) = tuple(blocks.shape), blocks.BLOCK_SIZE
    batch, heads = (1,) * (4 - len(shape)) + shape[:-2]
    # FlexAttention lets a short last batch use the first entries of a mask that was made for a full one.
    if shape[-2:] != tuple(sizes[2:]) or heads not in (1, sizes[1]) or (batch != 1 and batch < sizes[0]):
        raise ValueError(f"the BlockMask must broadcast to {list(sizes)}, got {list(shape)}")
    if blocks.kv_indices.device != device:
        raise ValueError(f"the BlockMask must be on {device} like the other inputs, got {blocks.kv_indices.device}")
    count = ceil_div(sizes[3], columns)
    kinds = torch.full((*blocks.kv_num_blocks.shape, count + 1), HIDDEN, dtype=torch.int8, device=device)
    lists = (
        (PARTIAL, blocks.kv_num_blocks, blocks.kv_indices),
        (FULL, blocks.full_kv_num_blocks, blocks.full_kv_indices),
    )
    for kind, lengths, indices in lists:
        if lengths is not None and indices is not None:  # The unused entries of a list go to a spare column.
            is_listed = torch.arange(indices.shape[-1], device=device) < lengths[..., None]
            kinds = kinds.scatter(-1, indices.clamp(0, count).where(is_listed, count).long(), kind)
    kinds = kinds.view(batch, heads, -1, count + 1)

    def function(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kind = _broadcast_element(kinds, (b, h, q // rows, kv // columns))
        return (kind == FULL) | ((kind == PARTIAL) & blocks.mask_mod(b, h, q, kv))

    return function


class _IndexingByTensors(TorchFunctionMode):
    """Python's indexing would ask for the value of a scalar index, which has none under `vmap`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        items = args[1] if function.__name__ == "__getitem__" else ()
        items = items if isinstance(items, tuple) else (items,)
        if not any(isinstance(item, Tensor) and item.dim() == 0 and item.dtype != torch.bool for item in items):
            return function(*args, **(kwargs or {}))
        table = args[0]
        indices: list[Tensor | None] = []
        for place, item in enumerate(items):
            if item is Ellipsis:
                indices += [None] * (table.dim() - len(indices) - len(items) + place + 1)
            elif isinstance(item, Tensor):
                indices.append(item)
            else:
                table = table[(*[slice(None)] * len(indices), item)]
                indices += [None] * (not isinstance(item, int))
        return look_up(table, indices)


def _on_every_index(function: MaskFunction, indices: Sequence[Tensor]) -> Tensor:
    """Bool [batch, heads, L, S], or 1 along the axes that the function does not depend on."""
    mapped: Any = function
    for axis in 3, 2, 1, 0:
        mapped = torch.vmap(mapped, tuple([0 if other == axis else None for other in range(4)]))
    try:
        with _IndexingByTensors():
            keep = mapped(*[index.long() for index in indices])
        if keep.dtype != torch.bool or keep.dim() != 4:
            raise TypeError(f"it must return one bool, got {keep.dtype} of shape {list(keep.shape[4:])}")
    except Exception as error:
        raise _refusal(error) from error
    return keep[tuple([slice(None) if stride else slice(0, 1) for stride in keep.stride()])]


class LazyKeep:
    """Stands in for `keep` on PyTorch's path. It can be cut like that tensor, and only the pieces are computed."""

    def __init__(self, source: Program | Opaque, indices: Sequence[Tensor], versions: Any) -> None:
        self.source, self._indices, self._versions = source, indices, versions
        self.shape = tuple([index.shape[0] for index in indices])

    @staticmethod
    def of(source: Program | Opaque, sizes: Sequence[int], device: torch.device) -> "LazyKeep":
        return LazyKeep(source, indices_of(source, sizes, device), _versions(source))

    def __getitem__(self, cuts: Any) -> "LazyKeep":
        """`cuts` has a slice or a vector of indices for each of the first axes."""
        cuts = cuts if isinstance(cuts, tuple) else (cuts,)
        indices = [index[cut] for index, cut in zip(self._indices, cuts, strict=False)]
        return LazyKeep(self.source, [*indices, *self._indices[len(indices) :]], self._versions)

    def why_it_has_no_program(self) -> str:
        return self.source.reason if isinstance(self.source, Opaque) else ""

    def compute(self) -> Tensor:
        if isinstance(self.source, Opaque):
            return _on_every_index(self.source.function, self._indices)
        if _versions(self.source) != self._versions:
            raise RuntimeError(
                "a tensor that the mask function needs for the backward was modified by an inplace operation"
            )
        steps = steps_of(self.source.text)
        grid = [index.view(-1, *[1] * (3 - axis)) for axis, index in enumerate(self._indices)]
        try:
            keep = Evaluation(steps, self.source.tables, self.source.numbers, grid).value(len(steps) - 1)
        except IndexError as error:
            raise _refusal(error) from error
        return keep[(None,) * (4 - keep.dim())]

    def live_tiles(self) -> Tensor:
        """Bool [query tiles, key tiles]: those in which some sequence and head may see a key."""
        batch, heads, queries, keys = self.shape
        if isinstance(self.source, Program):
            return torch.cat([kinds.flatten(0, 1).any(0).bool() for kinds in bound_strips(self.source, self._indices)])
        step, strips = max(_AT_ONCE // (batch * heads * keys * PLAN_TILE), 1) * PLAN_TILE, []
        for first in range(0, queries, step):
            keep = self[:, :, first : first + step].compute().flatten(0, 1).any(0)
            keep = keep.expand(min(step, queries - first), keys).view(torch.uint8)
            keep = torch.nn.functional.pad(keep, (0, -keys % PLAN_TILE, 0, -len(keep) % PLAN_TILE))
            strips.append(keep.unflatten(0, (-1, PLAN_TILE)).amax(1).unflatten(1, (-1, PLAN_TILE)).amax(2) != 0)
        return torch.cat(strips)


def with_lazy_keep(problem: Problem) -> Problem:
    """`problem` for PyTorch's path, with its program as a `LazyKeep`."""
    if not problem.function.text:
        return problem
    keep: Any = LazyKeep.of(problem.function, problem.sizes(), problem.q.device)
    return problem._replace(keep=keep, function=NO_PROGRAM)


def _versions(source: Program | Opaque) -> list[int]:
    if isinstance(source, Opaque) or torch.compiler.is_compiling():
        return []
    return [version_of(table) for table in source.used_tables() if not table.is_inference()]


def shape_of(source: Program | Opaque, sizes: Sequence[int]) -> list[int]:
    """`sizes`, with 1 for each index that the function is known not to depend on."""
    axes = axes_of(source) if isinstance(source, Program) else 15
    return [size if axes & 2**axis else 1 for axis, size in enumerate(sizes)]


def indices_of(source: Program | Opaque, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    return [torch.arange(size, dtype=torch.int32, device=device) for size in shape_of(source, sizes)]


def bound_strips(program: Program, indices: Sequence[Tensor]) -> list[Tensor]:
    """`bound_tiles` for strips of queries, each of which takes little memory."""
    batch, heads, queries, keys = indices
    rows = max(BOUNDS_AT_ONCE // (len(batch) * len(heads) * ceil_div(len(keys), PLAN_TILE)), 1) * PLAN_TILE
    return [bound_tiles(program, (batch, heads, strip, keys)) for strip in queries.split(rows)]
