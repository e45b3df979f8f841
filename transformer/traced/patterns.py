"""Matches a traced forward against a feed-forward block and a norm. Strings are dotted paths from the module."""

from typing import Any, NamedTuple

from torch import nn

from fusedformer.kernels.runtime.compat import children_of
from fusedformer.traced.tracer import INPUT, Guard, Term, is_dense, trace


class Mlp(NamedTuple):
    """after(out(inner(activation(up(x))))), or with a gate activation(gate(x)) * up(x)."""

    up: str
    activation: str  # empty where the forward names a `function` itself
    out: str
    gate: str = ""  # the same as `up` where one Linear holds both
    inner: str | float = ""  # dropouts: the path of a module or of a rate, or the rate itself
    after: str | float = ""
    function: str = ""
    gate_first: bool = True  # within one Linear
    identities: tuple[str, ...] = ()  # further dropout modules, which must do nothing
    guards: tuple[Guard, ...] = ()


class Normalization(NamedTuple):
    """A norm over the last axis, times (weight + offset)."""

    kind: Any  # "rms" or "layer"
    eps: float
    weight: str
    offset: float
    guards: tuple[Guard, ...]


def match_mlp(module: nn.Module) -> Mlp | None:
    if not 2 <= len(children_of(module)) + len(list(module.parameters())) <= 24:  # Spares tracing a whole model.
        return None
    if sum(map(is_dense, module.modules())) < 2 or (traced := trace(module)) is None or traced.ends_in_cast:
        return None
    term, after = _peel_dropouts(traced.term)
    match term:
        case ("dense", out, hidden):
            hidden, inner = _peel_dropouts(hidden)
        case _:
            return None
    spare = [rate for rates in (inner, after) for rate in rates[1:]]
    mlp = _match_hidden(hidden, out)
    if mlp is None or not all(isinstance(rate, str) for rate in spare):
        return None
    rates: Any = {"inner": next(iter(inner), ""), "after": next(iter(after), "")}
    return mlp._replace(**rates, identities=tuple(spare), guards=traced.guards)


def _peel_dropouts(term: Term) -> tuple[Term, list[Any]]:
    """What lies inside any dropouts, and those from the innermost. An `nn.Identity` counts as one."""
    match term:
        case ("dropout", str(rate), inside) | ("dropout", inside, float(rate) | int(rate), ("training", "")):
            inside, rates = _peel_dropouts(inside)
            return inside, [*rates, rate]
    return term, []


def _match_activation(term: Term) -> tuple[Term, dict[str, Any]]:
    """The activation's argument, and its fields of `Mlp`. (None, {}) if this is no activation."""
    match term:
        case ("activation", path, inside):
            return inside, {"activation": path}
        case ("relu" | "gelu" | "silu" as name, inside) | ("gelu" as name, inside, "none"):
            return inside, {"activation": "", "function": name}
        case ("gelu", inside, "tanh"):
            return inside, {"activation": "", "function": "gelu_tanh"}
    return None, {}


def _match_hidden(term: Term, out: str) -> Mlp | None:
    factors = _factors(term)
    for order in factors, factors[::-1]:
        inside, fields = _match_activation(order[0])
        match inside, *order[1:]:
            case [("dense", up, ("input",))]:
                return Mlp(up, out=out, **fields)
            case [("dense", gate, ("input",)), ("dense", up, ("input",))] if gate != up:
                return Mlp(up, out=out, gate=gate, **fields)
            case [("part", ("chunk", ("dense", both, ("input",)), 2, -1) as halves, index), other]:
                if other == ("part", halves, 1 - index):
                    return Mlp(both, out=out, gate=both, gate_first=index == 0, **fields)
    return None


def match_norm(module: nn.Module) -> Normalization | None:
    if children_of(module) or (traced := trace(module)) is None:
        return None
    weight, offset, rest = "", 0.0, []
    for factor in _factors(traced.term):
        match factor:
            case ("weight", path) if not weight:
                weight = path
            case ("add", ("weight", path), float(number) | int(number)) if not weight:
                weight, offset = path, number
            case _:
                rest.append(factor)
    for kind, centred in ("rms", INPUT), ("layer", ("sub", INPUT, ("mean", INPUT, -1, True))):
        match [factor for factor in rest if factor != centred]:
            case [("pow", ("add", ("mean", square, -1, True), float(eps)), -0.5)] if len(rest) == 2:
                if square in (("pow", centred, 2), ("square", centred), ("mul", centred, centred)):
                    return Normalization(kind, eps, weight, offset, traced.guards)
    return None


def _factors(term: Term) -> list[Term]:
    """The factors of a product, with each inverse square root as a power."""
    match term:
        case ("mul", left, right):
            return _factors(left) + _factors(right)
        case ("div", left, ("sqrt", right)):
            return [*_factors(left), ("pow", right, -0.5)]
        case ("rsqrt", inside):
            return [("pow", inside, -0.5)]
    return [term]
