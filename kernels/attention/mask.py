"""Describes which keys each query sees."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fusedformer.kernels.runtime.arguments import check_device, check_floating, check_integers, needs_grad
from fusedformer.kernels.runtime.backend import can_sync, device_obstacle, is_capturing, is_strided, obstacle
from fusedformer.kernels.runtime.compat import HAS_TRITON, has_storage, version_of
from fusedformer.kernels.runtime.tracing import is_exporting, is_selective, surely

from .mask_function import LazyKeep, MaskFunction, function_of, read
from .problem import MAX_LENGTH, NO_TILES, Intervals, Problem, Program, Tiles

if HAS_TRITON:
    from .block_mask import plan_tiles
    from .mask_kernels import plan_program


@dataclass(frozen=True, eq=False)
class Mask:
    """The keys that each of L queries sees among S. All fields intersect.

    causal: no key after the query's own position.
    window: (left, right) keys seen beside the query's own position; None is no bound.
    q_offset: the first query's position among the keys, an int or [batch]. The default is S - L.
    key_lengths: [batch]; later keys are hidden, whatever they hold.
    cu_seqlens: [documents + 1] boundaries of documents packed along a batch of one. Positions count within each
        document, and tokens outside every document give zeros.
    cu_seqlens_k: the keys' boundaries, where they differ.
    keep: bool, broadcasts to [batch, heads, L, S]; True attends.
    function: FlexAttention's `mask_mod`, (batch, head, query, key) -> bool, or its `BlockMask`. Each call evaluates it.
    """

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | Tensor | None = None
    key_lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    keep: Tensor | None = None
    function: MaskFunction | BlockMask | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.causal, bool):
            if not isinstance(self.causal, np.bool_):
                kind = type(self.causal).__name__
                raise TypeError(f"causal must be a bool, got {kind}; a mask tensor goes in `keep`")
            object.__setattr__(self, "causal", bool(self.causal))
        if self.window is not None:
            object.__setattr__(self, "window", _checked_window(self.window))
        if isinstance(self.q_offset, np.integer):
            object.__setattr__(self, "q_offset", int(self.q_offset))
        if isinstance(self.q_offset, int | torch.SymInt):
            if surely(self.q_offset < -MAX_LENGTH) or surely(self.q_offset > MAX_LENGTH):
                raise ValueError(f"q_offset must be within ±{MAX_LENGTH}, got {self.q_offset}")
        else:
            _check_vector("q_offset", self.q_offset)
        _check_vector("key_lengths", self.key_lengths)
        _check_boundaries("cu_seqlens", self.cu_seqlens)
        _check_boundaries("cu_seqlens_k", self.cu_seqlens_k)
        if self.cu_seqlens_k is not None:
            if self.cu_seqlens is None or self.cu_seqlens.shape != self.cu_seqlens_k.shape:
                raise ValueError("cu_seqlens_k needs a cu_seqlens with the same number of documents")
        if self.keep is not None and getattr(self.keep, "dtype", None) != torch.bool:
            kind = getattr(self.keep, "dtype", type(self.keep))
            raise TypeError(f"keep must be a bool tensor, got {kind}; an additive mask goes in `bias`")
        if not (self.function is None or callable(self.function) or isinstance(self.function, BlockMask)):
            kind = type(self.function).__name__
            raise TypeError(f"function must be a callable or a BlockMask, got {kind}; a mask tensor goes in `keep`")
        if callable(function := self.function) and not torch.compiler.is_compiling():
            # A replay would take such an object for its fields alone, and miss a change to whatever else it reads.
            if isinstance(function, tuple) or is_dataclass(function):
                object.__setattr__(self, "function", functools.partial(function))

    def plan(self, queries: int, keys: int, *, bias: Tensor | None = None) -> "MaskPlan":
        """Read the mask tensors once, for any number of calls at these lengths. No host sync.

        `bias` is an additive mask or bias that those calls share. A call that finds one of the tensors changed plans
        it again.
        """
        queries, keys = (int(n) if isinstance(n, np.integer) else n for n in (queries, keys))
        if (self.keep is None and bias is None) or torch.compiler.is_compiling():
            return self.plan_unwatched(queries, keys, bias=bias)
        if bias is not None:
            check_floating("bias", bias)
        source = _Source(self, queries, keys, bias)
        return source.current()._replace(source=source)

    def plan_unwatched(self, queries: int, keys: int, *, bias: Tensor | None = None) -> "MaskPlan":
        """As `plan`, for a caller who is done with the plan before the tensors can change."""
        if surely(queries > MAX_LENGTH) or surely(keys > MAX_LENGTH):
            raise ValueError(f"lengths are limited to {MAX_LENGTH}, got {queries} queries and {keys} keys")
        intervals = self._intervals(queries, keys)
        keep = None if self.keep is None else over_scores("keep", self.keep, queries, keys)
        if bias is not None:
            check_floating("bias", bias)
            bias = over_scores("bias", bias, queries, keys)
        if self.function is not None:  # Its tiles wait for a call, which knows the batch, the heads and the device.
            return MaskPlan(queries, keys, intervals, keep, bias, NO_TILES, None, FunctionPlan(self.function))
        # The size of a plan would tie an exported program to a range of lengths, so there each call plans for itself.
        tiles = NO_TILES if is_exporting() else tiles_of(keep, bias, intervals)
        return MaskPlan(queries, keys, intervals, keep, bias, tiles)

    def _intervals(self, queries: int, keys: int) -> Intervals:
        left, right = (None if side is None else min(side, 3 * MAX_LENGTH) for side in self.window or (None, None))
        if self.causal:
            right = 0
        offset, offsets = (None, self.q_offset) if isinstance(self.q_offset, Tensor) else (self.q_offset, None)
        cu_keys = self.cu_seqlens if self.cu_seqlens_k is None else self.cu_seqlens_k
        intervals = Intervals(left, right, offset, offsets, self.key_lengths, self.cu_seqlens, cu_keys)
        if left is not None or right is not None:
            intervals.check_positions(queries, keys, "a causal or window mask")
        if self.cu_seqlens is not None and self.cu_seqlens_k is None and queries != keys:
            raise ValueError(f"cu_seqlens_k is required for {queries} queries and {keys} keys")
        for name, boundaries, length in ("cu_seqlens", self.cu_seqlens, queries), ("cu_seqlens_k", cu_keys, keys):
            if boundaries is not None and _free_to_read(boundaries) and boundaries[-1] > length:
                raise ValueError(f"{name} ends at {int(boundaries[-1])}, past the length {length}")
        return intervals


class MaskPlan(NamedTuple):
    """A mask made ready for given lengths by `Mask.plan`."""

    queries: int
    keys: int
    intervals: Intervals
    keep: Tensor | None  # [batch or 1, heads or 1, L or 1, S or 1], as is `bias`
    bias: Tensor | None
    tiles: Tiles
    source: "_Source | None" = None  # what to plan again from; None if the tensors cannot have changed
    function: "FunctionPlan | None" = None

    def check_fits(self, batch: int, heads: int, queries: int, keys: int, device: torch.device) -> None:
        if self.queries != queries or self.keys != keys:
            raise ValueError(f"mask was planned for lengths {self.queries} and {self.keys}, got {queries} and {keys}")
        intervals = self.intervals
        for name, tensor in ("keep", self.keep), ("bias", self.bias):
            if tensor is not None:
                check_device(name, tensor, device)
                if (tensor.shape[0] != 1 and tensor.shape[0] != batch) or tensor.shape[1] not in (1, heads):
                    raise ValueError(f"{name} must broadcast to {[batch, heads, queries, keys]}, got {[*tensor.shape]}")
        for name, tensor in ("q_offset", intervals.offsets), ("key_lengths", intervals.key_lengths):
            if tensor is not None:
                check_device(name, tensor, device)
                if tensor.shape[0] != batch:
                    raise ValueError(f"{name} must have shape [{batch}], one for each sequence, got {[*tensor.shape]}")
        for name, tensor in ("cu_seqlens", intervals.cu_queries), ("cu_seqlens_k", intervals.cu_keys):
            if tensor is not None:
                check_device(name, tensor, device)
                if batch != 1:
                    raise ValueError(f"{name} packs documents along a batch of one, got a batch of {batch}")


def tiles_of(keep: Tensor | None, bias: Tensor | None, intervals: Intervals) -> Tiles:
    """The live tiles of whichever mask tensor can hide some."""
    source = bias if keep is None and not needs_grad(bias) else keep
    # Documents have tiles of their own, which do not line up with a plan's.
    if source is None or not source.numel() or intervals.cu_queries is not None:
        return NO_TILES
    if not is_strided(source) or device_obstacle(source.device):
        return NO_TILES
    return plan_tiles(source, intervals.is_everything())


def tiles_of_function(program: Program, sizes: Sequence[int], intervals: Intervals, device: torch.device) -> Tiles:
    """For sizes (batch, heads, L, S). As in `tiles_of`, documents get none."""
    return NO_TILES if intervals.cu_queries is not None else plan_program(program, sizes, device)


class FunctionPlan:
    """A mask function, and the tiles that it had on the newest call.

    Each call runs the function on placeholders, which is the only way to see what its Python variables now hold.
    """

    def __init__(self, function: MaskFunction | BlockMask) -> None:
        self.function = function
        self._newest: dict[str, tuple[Any, Any, Any]] = {}

    def applied_to(self, problem: Problem, sizes: tuple[int, int, int, int]) -> Problem:
        """`problem` with this function and its own `keep` joined into one. The scores' shape is `sizes`."""
        if any(surely(size == 0) for size in sizes):
            return problem
        q, function = problem.q, self.function
        if isinstance(blocks := function, BlockMask):
            lists = blocks.kv_num_blocks, blocks.kv_indices, blocks.full_kv_num_blocks, blocks.full_kv_indices
            inputs: list[Any] = [*sizes, *blocks.shape, *blocks.BLOCK_SIZE, *lists]
            function = self._reused("blocks", q, inputs, lambda: function_of(blocks, sizes, q.device))
        source, inputs = read(cast(MaskFunction, function), problem.keep, sizes, q.device)
        if not isinstance(source, Program):
            return problem._replace(keep=cast(Tensor, LazyKeep.of(source, sizes, q.device)))
        problem = problem._replace(keep=None, function=source)
        if is_exporting() or obstacle(q):
            return problem
        inputs = [source.text, *sizes, *inputs]
        tiles = self._reused("tiles", q, inputs, lambda: tiles_of_function(source, sizes, problem.intervals, q.device))
        return problem._replace(tiles=tiles)

    def _reused(self, name: str, q: Tensor, inputs: list[Any], make: Callable[[], Any]) -> Any:
        """What `make` gave on the newest call, unless its `inputs` may have changed."""
        # A graph plans for itself: its replays may find other values, and before the first it has computed nothing.
        # Selective checkpointing needs the same operators in both of its passes.
        if not can_sync(q) or is_selective() or not all(map(_is_comparable, inputs)):
            return make()
        # Nothing is shared between streams, since one would not wait for the other's planner.
        place = q.device, q.is_cuda and torch.cuda.current_stream(q.device).cuda_stream
        state = place, torch.is_inference_mode_enabled(), [_state(x) if isinstance(x, Tensor) else x for x in inputs]
        newest = self._newest.get(name)
        if newest is None or newest[0] != state:  # The tensors are kept, so that no others can take their addresses.
            newest = self._newest[name] = state, inputs, make()
        return newest[2]


def _is_comparable(x: Any) -> bool:
    """Whether a later change to `x` would show."""
    if isinstance(x, Tensor):
        return not x.is_inference()
    return x is None or isinstance(x, int | float | str | torch.Size | torch.dtype | torch.device)


class _Source:
    """The tensors that a plan was made from, and the newest plan of them."""

    def __init__(self, mask: Mask, queries: int, keys: int, bias: Tensor | None) -> None:
        self._mask, self._lengths = replace(mask, keep=_watchable(mask.keep)), (queries, keys)
        self._bias = _watchable(bias)
        self._newest: tuple[Any, MaskPlan] | None = None

    def current(self) -> MaskPlan:
        keep, bias = self._mask.keep, self._bias
        # A compiled graph cannot notice a change. Nor can we where an optimizer writes through `.data`.
        if torch.compiler.is_compiling() or (keep is None and bias is not None and bias.requires_grad):
            return self._mask.plan_unwatched(*self._lengths, bias=bias)
        state, newest = (_state(keep), _state(bias)), self._newest
        if newest is None or newest[0] != state:
            newest = self._newest = state, self._mask.plan_unwatched(*self._lengths, bias=bias)
        return newest[1]


def _watchable(tensor: Tensor | None) -> Tensor | None:
    """PyTorch does not count the changes to a tensor that was made in inference mode, so such a one is copied."""
    if tensor is None or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return _without_expansion(tensor).clone().expand(tensor.shape)


def _state(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    address = tensor.data_ptr() if has_storage(tensor) else None  # none inside a `torch.func` transform
    return version_of(tensor), address, tensor.shape, tensor.stride(), tensor.dtype, needs_grad(tensor)


def up_to_date(mask: Any) -> Any:
    """Any mask as it is, unless it is a plan of tensors that may have changed."""
    return mask.source.current() if type(mask) is MaskPlan and mask.source is not None else mask


def over_scores(name: str, tensor: Tensor, queries: int, keys: int) -> Tensor:
    """`tensor` as four axes, with those that are only an `expand` brought back to size 1."""
    shape = (1,) * (4 - tensor.dim()) + tuple(tensor.shape)
    if len(shape) > 4 or (shape[2] != 1 and shape[2] != queries) or (shape[3] != 1 and shape[3] != keys):
        raise ValueError(f"{name} must broadcast to [batch, heads, {queries}, {keys}], got {list(tensor.shape)}")
    if tensor.dim() < 4:
        tensor = tensor.view(shape)
    return tensor if needs_grad(tensor) else _without_expansion(tensor)


def _without_expansion(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _checked_window(window: Any) -> tuple[int | None, ...]:
    if isinstance(window, tuple | list | np.ndarray) and len(window) == 2:
        sides = tuple(int(side) if isinstance(side, np.integer) else side for side in window)
        if all(side is None or (isinstance(side, int) and side >= 0) for side in sides):
            return sides
    raise ValueError(f"window must be (left, right), each None or an int from 0 up, got {window}")


def _free_to_read(tensor: Tensor) -> bool:
    """Values on a GPU are clamped by the kernels instead: checking them would stall it."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or is_capturing())


def _check_vector(name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        return
    check_integers(name, tensor)
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one axis, got shape {list(tensor.shape)}")


def _check_boundaries(name: str, tensor: Tensor | None) -> None:
    _check_vector(name, tensor)
    if tensor is not None:
        if tensor.shape[0] == 0 or (_free_to_read(tensor) and (tensor[0] != 0 or (tensor.diff() < 0).any())):
            raise ValueError(f"{name} must start at 0 and never decrease, got {tensor}")
