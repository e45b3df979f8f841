"""The parts of a Transformer layer as plain data and functions, which every front end runs.

A front end first asks `is_plain` of each child module. If all are, it reads their weights into the tuples below and
threads a `Stream` through them; otherwise it calls the children. Both happen on every call: nothing is cached.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.casting import CastTogether, cut
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.backend import obstacle
from fusedformer.kernels.feedforward.api import feed_forward
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.seed import sharing_draws
from fusedformer.kernels.tape.api import taped
from fusedformer.patches import patched_function
from fusedformer.plain import is_plain, why_not_plain

# The exact classes that `Dense.of`, `Norm.of` and `dropout_rate` understand.
LINEARS = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
NORMS = (nn.LayerNorm, nn.RMSNorm)
DROPOUTS = (nn.Dropout, nn.Identity)

Update = tuple[Tensor, Tensor | None]  # a branch's output, and the bias still to be added to it

_ACTIVATION_FUNCTIONS = ((F, "relu"), (F, "gelu"), (F, "silu"), (torch, "relu"))
_ACTIVATION_MODULES = {nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu"}


def weight_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without the microsecond that `nn.Module` spends on finding a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name, None)


def dropout_rate(module: Any) -> float:
    return float(module.p) if module.training and type(module) is not nn.Identity else 0.0


def why_norm_is_called(module: Any, unpatched: dict[type, Any] | None = None) -> str:
    """Why `Norm.of` cannot stand in for this module, or ""."""
    if reason := why_not_plain(module, NORMS, unpatched):
        return reason
    return "" if len(module.normalized_shape) == 1 else "spans several axes"


def activation_name(activation: Any) -> str | None:
    """The kernels' name for an activation function or module, or None if it has to be called."""
    for module, name in _ACTIVATION_FUNCTIONS:
        if activation is getattr(module, name):
            return None if patched_function(module, name) else name
    if type(activation) is functools.partial:
        is_tanh = activation.func is F.gelu and not activation.args and activation.keywords == {"approximate": "tanh"}
        return "gelu_tanh" if is_tanh and not patched_function(F, "gelu") else None
    if not is_plain(activation, tuple(_ACTIVATION_MODULES)):
        return None
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return "gelu_tanh"
    return _ACTIVATION_MODULES[type(activation)]


class Dense(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None

    @staticmethod
    def of(module: Any) -> "Dense":
        return Dense(weight_of(module, "weight"), weight_of(module, "bias"))


class Stacked(NamedTuple):
    """Two projections in one weight and bias: the first `rows` outputs, and the rest."""

    weight: Tensor
    bias: Tensor | None
    rows: int

    def parts(self) -> tuple[Dense, ...]:
        biases = (None, None) if self.bias is None else cut(self.bias, self.rows)
        return tuple(Dense(*pair) for pair in zip(cut(self.weight, self.rows), biases, strict=True))


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None  # None is `nn.RMSNorm`'s default, which depends on the input's dtype
    kind: Any = "layer"  # or "rms"

    @staticmethod
    def of(module: Any) -> "Norm":
        """Read one of `NORMS` that spans the last axis only."""
        is_rms = type(module) is nn.RMSNorm
        bias = None if is_rms else weight_of(module, "bias")
        return Norm(weight_of(module, "weight"), bias, module.eps, "rms" if is_rms else "layer")


class FeedForward(NamedTuple):
    up: Dense
    out: Dense
    activation: Any
    dropout_p: float = 0.0  # between the activation and `out`
    gate: Dense | None = None


class Sublayer(NamedTuple):
    """A branch is a `FeedForward`, or a NamedTuple with the method `update(x, context) -> Update`."""

    branch: Any
    dropout_p: float  # of the branch's output
    norm: Norm


def transform(x: Tensor, weights: FeedForward, with_bias: bool = True) -> Tensor:
    """The feed-forward block. Leave its last bias out to hand that to `Stream.add`."""
    up, out, activation, dropout_p, gate = weights
    w_gate, b_gate = (None, None) if gate is None else gate
    return feed_forward(
        x,
        up.weight,
        out.weight,
        b_in=up.bias,
        b_out=out.bias if with_bias else None,
        w_gate=w_gate,
        b_gate=b_gate,
        activation=activation,
        dropout_p=dropout_p,
    )


def cast_together(branches: list[Any]) -> list[Any]:
    """Do autocast's work on the `Dense` and `Stacked` fields of a training layer's branches, in one launch each way.

    A `Stacked` becomes its `parts()`. The bias of the field `out` stays: `Stream.add` takes it in any dtype.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return branches
    fields = [{name: part for name, part in b._asdict().items() if type(part) in (Dense, Stacked)} for b in branches]
    weights, cuts = [], []
    for name, part in chain.from_iterable(parts.items() for parts in fields):
        for x in part[: 1 if name == "out" or part.bias is None else 2]:
            weights.append(x)
            cuts.append(part.rows if type(part) is Stacked else 0)
    dtype = autocast_dtype(weights[0])
    if dtype is None or not all(x.requires_grad and x.dtype == torch.float32 for x in weights) or obstacle(*weights):
        return branches
    cast = iter(CastTogether.apply(dtype, cuts, *weights))

    def recast(name: str, part: Dense | Stacked) -> Any:
        if type(part) is Dense:
            return Dense(next(cast), part.bias if part.bias is None or name == "out" else next(cast))
        pair = next(cast), next(cast)
        return tuple(Dense(weight, None if part.bias is None else next(cast)) for weight in pair)

    return [
        branch._replace(**{name: recast(name, part) for name, part in parts.items()})
        for branch, parts in zip(branches, fields, strict=True)
    ]


class Stream:
    """The residual stream. Each addition waits for the next norm, in whichever layer, to share its kernel.

    pre-norm:   stream.add(branch(stream.read(norm)))
    post-norm:  stream.add(branch(stream.read())); stream.normalize(norm)
    at the end: stream.result(final_norm)
    """

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._matmul_dtype = autocast_dtype(x) if x.dtype != torch.float64 else None
        self._update: Tensor | None = None  # not yet added to `_x`, with its bias and dropout rate
        self._bias: Tensor | None = None
        self._dropout_p = 0.0
        self._norm: Norm | None = None  # not yet applied to the sum
        self._cast: Tensor | None = None  # `_x` as `read()` last gave it, until something is added

    def state(self) -> tuple[Any, ...]:
        return self._x, self._update, self._bias, self._dropout_p, self._norm, self._cast

    def resume(self, state: tuple[Any, ...]) -> "Stream":
        self._x, self._update, self._bias, self._dropout_p, self._norm, self._cast = state
        return self

    def add(self, update: Tensor, bias: Tensor | None = None, dropout_p: float = 0.0) -> None:
        """x += dropout(update + bias). Given here, a projection's bias gets its gradient from the norm's kernel."""
        if self._update is not None or self._norm is not None:
            self._settle()
        self._update, self._bias, self._dropout_p, self._cast = update, bias, dropout_p, None

    def normalize(self, norm: Norm) -> None:
        """x = norm(x)."""
        if self._norm is not None:
            self._settle()
        self._norm, self._cast = norm, None

    def read(self, norm: Norm | None = None) -> Tensor:
        """A branch's input: x or norm(x), already in the dtype that autocast would cast it to."""
        dtype = self._matmul_dtype
        if norm is None:
            if self._norm is not None and dtype is not None:
                self._x, self._cast = self._add_norm(self._norm, also_as=dtype)
            elif self._cast is None:
                self._cast = autocast(self._settle(), dtype)
            return self._cast
        if self._norm is not None:
            self._settle()
        if self._update is None:
            return self._add_norm(norm, out_dtype=dtype)
        normed, self._x = self._add_norm(norm, return_sum=True, out_dtype=dtype)
        return normed

    def result(self, norm: Norm | None = None) -> Tensor:
        """x or norm(x), in the dtype that PyTorch's operators give."""
        if norm is not None:
            self.normalize(norm)
        return self._settle()

    def _settle(self) -> Tensor:
        if self._norm is not None:
            self._x = self._add_norm(self._norm)
        elif self._update is not None:
            update = self._update if self._bias is None else self._update + self._bias.to(self._update.dtype)
            self._x = self._x + (F.dropout(update, self._dropout_p) if self._dropout_p else update)
            self._update, self._bias, self._dropout_p = None, None, 0.0
        return self._x

    def _add_norm(self, norm: Norm, **outputs: Any) -> Any:
        update, x_bias, dropout_p = self._update, self._bias, self._dropout_p
        self._update, self._bias, self._dropout_p, self._norm = None, None, 0.0, None
        weight, bias, eps, kind = norm
        if eps is None:  # PyTorch takes the epsilon of the dtype that it computes in, which is at least float32.
            eps = torch.finfo(torch.promote_types(self._x.dtype, torch.float32)).eps
        if update is None:
            return add_norm(self._x, None, weight, bias, eps=eps, norm=kind, **outputs)
        return add_norm(
            update, self._x, weight, bias, x_bias=x_bias, eps=eps, dropout_p=dropout_p, norm=kind, **outputs
        )


def apply_sublayers(stream: Stream, norm_first: bool, sublayers: list[Sublayer], context: Any, ends_bare: bool) -> None:
    """Run one layer. `context` goes to its branches. With `ends_bare`, no norm is left to add the last bias."""
    branches = cast_together([sublayer.branch for sublayer in sublayers])
    for branch, (_, dropout_p, norm) in zip(branches, sublayers, strict=True):
        x = stream.read(norm if norm_first else None)
        if isinstance(branch, FeedForward):
            update, bias = transform(x, branch, with_bias=ends_bare), None if ends_bare else branch.out.bias
        else:
            update, bias = branch.update(x, context)
        stream.add(update, bias, dropout_p)
        if not norm_first:
            stream.normalize(norm)


def one_draw_for(sublayers: list[Sublayer]) -> AbstractContextManager[None]:
    """For a layer that calls no module: all its dropout seeds come from one launch."""
    return sharing_draws() if sublayers[0].dropout_p and not torch.compiler.is_compiling() else nullcontext()


def _advance(state: tuple[Any, ...], norm_first: bool, sublayers: list[Sublayer], *rest: Any) -> tuple[Any, ...]:
    stream = Stream(state[0]).resume(state)
    with one_draw_for(sublayers):
        apply_sublayers(stream, norm_first, sublayers, *rest)
        if not norm_first:
            stream.read()
    return stream.state()


_replayed = taped(_advance, zeros_for_unused=True)  # all that the layer reads reaches the stream's result


def replay_sublayers(
    stream: Stream, norm_first: bool, sublayers: list[Sublayer], context: Any, ends_bare: bool = False
) -> None:
    """`apply_sublayers` as one tape forward and one backward. The branches must call no module."""
    if not norm_first:  # a post-norm layer starts and ends just read, so that the first shares the others' tape
        stream.read()
    stream.resume(_replayed(stream.state(), norm_first, sublayers, context, ends_bare))
