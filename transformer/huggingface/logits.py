"""A stand-in for a head's logits, which follows what a model's forward does to them without computing them.

It understands reshaping, slicing of tokens, casts, a bias, scales and a soft cap, and then `F.cross_entropy`. Any other
use computes the real logits, by the very operations that were asked for, and the forward goes on with those.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.loss.api import head_loss, operand_dtype
from fusedformer.kernels.loss.problem import Head, Options, sum_dtype
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.compat import tree_map_only


class Uses:
    """What has become of the logits in one call of a model."""

    def __init__(self) -> None:
        self.has_loss = False
        self.why_computed = ""


class Form(NamedTuple):
    """`(x @ weight.T + bias) * scale`, or if it is squashed, `tanh` of that times `height`."""

    x: Tensor  # It has the logits' leading axes.
    weight: Tensor
    bias: Tensor | None
    operands: torch.dtype  # of the product
    dtype: torch.dtype  # of the logits
    scale: float = 1.0
    height: float | None = None


def _operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    def apply(self: "Logits", *others: Any) -> Any:
        return self._apply(function, (*others, self) if reflected else (self, *others), {})

    return apply


class Logits:
    def __init__(self, form: Form, uses: Uses, compute: Callable[[], Tensor]) -> None:
        self._form, self._uses, self._compute = form, uses, compute
        self._real: Tensor | None = None

    @staticmethod
    def of(head: Any, x: Tensor, uses: Uses) -> Any:
        """Stands for `head(x)`, where the head is a plain Linear."""
        cast = autocast_dtype(x)

        def compute() -> Tensor:
            with torch.autocast(x.device.type, cast, enabled=cast is not None):
                return head(x)

        dtype = operand_dtype(x, cast)
        if operand_dtype(head.weight, cast) != dtype:  # The head raises, as it does in the stock model.
            return head(x)
        return Logits(Form(x, head.weight, head.bias, dtype, dtype), uses, compute)

    def real(self) -> Tensor:
        if self._real is None:
            self._real = self._compute()
        return self._real

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._form.x.shape[:-1], self._form.weight.shape[0]))

    @property
    def dtype(self) -> torch.dtype:
        return self._form.dtype

    @property
    def device(self) -> torch.device:
        return self._form.x.device

    @property
    def ndim(self) -> int:
        return self._form.x.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _RULES:
            return lambda *args, **keywords: self._apply(_method(name), (self, *args), keywords, name)
        return getattr(self._give_up(name), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        given = [x for x in (*args, *(keywords or {}).values()) for x in (x if type(x) in (list, tuple) else [x])]
        first = next(x for x in given if isinstance(x, Logits))
        return first._apply(function, args, keywords or {})

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __matmul__, __pow__, __neg__ = _operator(operator.matmul), _operator(operator.pow), _operator(operator.neg)
    __getitem__, __setitem__ = _operator(operator.getitem), _operator(operator.setitem)
    __lt__, __le__, __eq__ = _operator(operator.lt), _operator(operator.le), _operator(operator.eq)
    __gt__, __ge__, __ne__ = _operator(operator.gt), _operator(operator.ge), _operator(operator.ne)
    __hash__ = object.__hash__

    def _apply(self, function: Any, args: Any, keywords: dict[str, Any], name: str = "") -> Any:
        name = name or function.__name__

        def compute() -> Any:
            real_args, real_keywords = tree_map_only(Logits, Logits.real, (args, keywords))
            return function(*real_args, **real_keywords)

        commutes = name in ("add", "mul") and len(args) == 2
        followed = args[::-1] if commutes and args[1] is self else args  # A rule takes the logits first.
        if followed and followed[0] is self and not self._uses.why_computed:
            if function is F.cross_entropy and (loss := _cross_entropy(self._form, *args[1:], **keywords)) is not None:
                self._uses.has_loss = True
                return loss
            if name in _RULES and not keywords and (form := _RULES[name](self._form, *followed[1:])) is not None:
                return Logits(form, self._uses, compute)
        self._give_up(name)
        return compute()

    def _give_up(self, name: str) -> Tensor:
        """From here on every stand-in of the call is computed, since the real logits may be changed in place."""
        self._uses.why_computed = self._uses.why_computed or f"its forward applies {name} to the logits"
        return self.real()


def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **keywords: getattr(tensor, name)(*args, **keywords)


# Each rule gives the form of an operation's result, or None if there is none.


def _reshaped(form: Form, *shape: Any) -> Form | None:
    *leading, last = shape[0] if isinstance(shape[0], tuple | list) else shape
    if last != form.weight.shape[0]:
        return None
    return form._replace(x=form.x.reshape(*leading, form.x.shape[-1]))


def _indexed(form: Form, index: Any) -> Form | None:
    """Only tokens may be chosen: by slices that leave the last axis whole, or by a mask."""
    if isinstance(index, Tensor):
        chooses_tokens = index.dtype == torch.bool and index.dim() < form.x.dim()
    else:
        parts = index if isinstance(index, tuple) else (index,)
        if not parts or not all(part is Ellipsis or isinstance(part, slice | int) for part in parts):
            return None
        stops_short = len(parts) < form.x.dim() and all(part is not Ellipsis for part in parts)
        chooses_tokens = stops_short or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
    return form._replace(x=form.x[index]) if chooses_tokens else None


def _cast(form: Form, to: Any, *others: Any) -> Form | None:
    """A cast that loses nothing, or a move to where the logits are."""
    if isinstance(to, torch.dtype) and not others:
        return form._replace(dtype=to) if to in (form.dtype, sum_dtype(form.dtype)) else None
    return form if isinstance(to, torch.device) and to == form.x.device and not others else None


def _multiplied(form: Form, factor: Any) -> Form | None:
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        return None
    if form.height is None:
        return form._replace(scale=form.scale * factor)
    return form._replace(height=form.height * factor)


def _divided(form: Form, divisor: Any) -> Form | None:
    return _multiplied(form, 1 / divisor) if isinstance(divisor, int | float) and divisor else None


def _biased(form: Form, bias: Any) -> Form | None:
    classes = form.weight.shape[0]
    if not isinstance(bias, Tensor) or not bias.is_floating_point() or form.scale != 1 or form.height is not None:
        return None
    if not 0 < bias.dim() <= form.x.dim() or bias.shape[-1] != classes or bias.numel() != classes:
        return None
    total = bias.flatten() if form.bias is None else form.bias + bias.flatten()
    return form._replace(bias=total, dtype=torch.promote_types(form.dtype, bias.dtype))


_RULES: dict[str, Callable[..., Form | None]] = {
    "view": _reshaped,
    "reshape": _reshaped,
    "getitem": _indexed,
    "contiguous": lambda form: form,
    "float": lambda form: _cast(form, torch.float32),
    "to": _cast,
    "mul": _multiplied,
    "truediv": _divided,
    "div": _divided,
    "add": _biased,
    "tanh": lambda form: form._replace(height=1.0) if form.height is None else None,
}


def _cross_entropy(
    form: Form,
    target: Any,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if form.x.dim() != 2 or size_average is not None or reduce is not None:
        return None
    if not isinstance(target, Tensor) or target.dtype != torch.int64 or target.shape != form.x.shape[:1]:
        return None
    scale = form.scale if form.height is None else form.scale * form.height
    options = Options(form.operands, ignore_index, float(label_smoothing), scale, form.height)
    loss = head_loss(form.x, Head(form.weight, form.bias, weight), target, options, reduction)
    return loss if autocast_dtype(form.x) is not None else loss.to(form.dtype)
