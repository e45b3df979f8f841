"""Runs a stack's layers as one CUDA graph, in inference or in training.

The stack's own loop still runs, but each call of a layer is only noted, and returns a placeholder. When the last layer
is called, all the calls run together, as a function of the tensors among their arguments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.graphs.store import Graphs, is_small
from fusedformer.huggingface.capturable import why_not_captured
from fusedformer.huggingface.masks import PlannedMask
from fusedformer.kernels.attention.mask import MaskPlan
from fusedformer.traced.handover import Handover, current_handover, handing_over

# For each class of layer that has been called: how many results it returns, or None for a bare tensor.
_RESULTS: dict[type, int | None] = {}


class Pending:
    """One result of a call that has not run yet. Whatever computes with it raises."""

    def __init__(self, call: int, part: int | None) -> None:
        self.place = call, part

    def __hash__(self) -> int:
        return hash(self.place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pending) and other.place == self.place


class _Mask(NamedTuple):
    """A `PlannedMask` as tensors and constants."""

    plan: MaskPlan
    batch: int
    real: Tensor | None
    causal: bool | None

    def restored(self) -> PlannedMask:
        mask = PlannedMask(self.plan, self.batch, self.real)
        mask.causal = self.causal
        return mask


class DeferredLayers:
    """Collects the calls of the layers during one forward pass of a stack, and runs them together."""

    def __init__(self, graphs: Graphs, layers: nn.Module, config: Any) -> None:
        self._graphs, self._layers, self._config = graphs, layers, config
        self._calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self._results: list[Any] = []
        self._defers = all(type(layer) in _RESULTS for layer in layers.children())
        self._has_deferred = False
        self._last = [*layers.children()][-1]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        """If the loop or a layer needed what was held back, go on after the block, where the stack runs eagerly."""
        if not self._has_deferred or not isinstance(error, TypeError | AttributeError):
            return False
        self._graphs.give_up(self._layers, f"its layers cannot run apart from their loop ({error})")
        return True

    def checked(self, result: Any) -> Any:
        if self._calls:
            raise TypeError("the last layer was not called")
        return result

    def call_layer(self, layer: Any, *args: Any, **keywords: Any) -> Any:
        arguments = (*args, *keywords.values())
        if self._defers and not self._calls:
            x = arguments[0]
            self._defers = isinstance(x, Tensor) and x.numel() > 0 and is_small(x.shape[:-1].numel(), x.shape[-1])
        if self._defers and not all(map(_is_input, arguments)):  # such as a cache, which Python has to fill
            self._defers, self._results = False, _run(self._calls)
            self._calls = []
        if not self._defers:
            result = _call(self._results, layer, args, keywords)
            _RESULTS[type(layer)] = len(result) if type(result) is tuple else None
            return result
        self._calls.append((layer, args, keywords))
        self._has_deferred = True
        index, parts = len(self._calls) - 1, _RESULTS[type(layer)]
        if layer is not self._last:
            return Pending(index, None) if parts is None else tuple(Pending(index, part) for part in range(parts))
        out = self._finish()
        return out if parts is None else (out, *[None] * (parts - 1))

    def _finish(self) -> Tensor:
        calls, self._calls, self._defers = self._calls, [], False
        distinct = {id(x): x for _, args, keywords in calls for x in (*args, *keywords.values())}
        places = {identity: place for place, identity in enumerate(distinct)}
        program = tuple(
            (layer, tuple(places[id(x)] for x in args), tuple((name, places[id(x)]) for name, x in keywords.items()))
            for layer, args, keywords in calls
        )
        # A norm after the last layer is outside the graph, so that layer does not compute it ahead.
        norms = {layer: norm for layer, norm in current_handover().next_norms.items() if layer is not self._last}  # type: ignore[union-attr]

        def function(given: list[Any]) -> Tensor:
            given = [x.restored() if type(x) is _Mask else x for x in given]
            filled = [(layer, [given[i] for i in at], {k: given[i] for k, i in named}) for layer, at, named in program]
            with handing_over(Handover(norms)):
                return _hidden(_run(filled))

        tree = [_Mask(x.plan, x.shape[0], x.real, x.causal) if type(x) is PlannedMask else x for x in distinct.values()]
        self._graphs.check_weights()
        out = self._graphs.run_on_tree(self._layers, lambda: None if self._why_eager() else function, program, tree)
        return _hidden(_run(calls)) if out is None else out

    def _why_eager(self) -> str:
        return why_not_captured(self._layers, self._config, runs_root=False)


def _is_input(x: Any) -> bool:
    if type(x) is PlannedMask:
        return x.touched is None and x.empty_rows is None and not x.records_weights
    if type(x) is tuple:
        return all(type(part) is Tensor for part in x)
    return x is None or type(x) in (Tensor, Pending, bool, int, float, str)


def _call(results: list[Any], layer: Any, args: Any, keywords: dict[str, Any]) -> Any:
    def value(x: Any) -> Any:
        if type(x) is not Pending:
            return x
        call, part = x.place
        return results[call] if part is None else results[call][part]

    return layer(*map(value, args), **{name: value(x) for name, x in keywords.items()})


def _run(calls: list[Any]) -> list[Any]:
    results: list[Any] = []
    for call in calls:
        results.append(_call(results, *call))
    return results


def _hidden(results: list[Any]) -> Tensor:
    return results[-1] if isinstance(results[-1], torch.Tensor) else results[-1][0]
