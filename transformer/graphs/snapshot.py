"""Notices any change to a module tree that a graph would miss. Only the values of its weights may change."""

import operator
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fusedformer.kernels.runtime import compat
from fusedformer.layer.patches import methods_of

_LAYOUT = operator.attrgetter("shape", "dtype", "requires_grad")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class GraphHolder:
    """The base of whatever keeps a module's graphs, as an attribute of that module."""


class Snapshot:
    """A record of a module tree to compare it with later. The comparisons loop in C, to keep replays cheap."""

    def __init__(self, root: nn.Module, runs_root: bool = False) -> None:
        """With `runs_root`, the graphs hold code of the root itself, so its own attributes and methods count too."""
        modules = list(root.modules())
        # The root's own hooks run outside its forward. Holding the root itself would keep it from being freed.
        self._children = modules[1:]
        running = modules if runs_root else self._children
        self._types = list(map(type, self._children))
        self._classes = list(set(map(type, running)))
        self._methods = list(map(methods_of, self._classes))
        self._own = (type(root), _attributes(root)) if runs_root else None
        outer = _tensors_of(root)
        self._tensors = [part for tensor in outer for part in compat.plain_parts(tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._layouts = self._read_layouts()
        tables: list[Any] = [*compat.tables_of(root), *(vars(x) for x in outer if compat.is_wrapper(x))]
        for module in self._children:
            tables += [vars(module), *compat.tables_of(module), *compat.hook_tables(module)]
        tables += {id(table): table for module in running for table in _settings(module)}.values()
        self._tables = [table.values() if isinstance(table, dict) else table for table in tables if table]
        self._values = list(chain.from_iterable(self._tables))
        self._size = len(self._values)
        self._empty = [table for table in tables if not table]

    def weights_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def modules_unchanged(self, root: nn.Module) -> bool:
        if self._own is not None:
            (kind, before), now = self._own, _attributes(root)
            if type(root) is not kind or now.keys() != before.keys() or any(now[n] is not before[n] for n in now):
                return False
        return (
            not any(self._empty)
            and sum(map(len, self._tables)) == self._size
            and all(map(operator.is_, chain.from_iterable(self._tables), self._values))
            and list(map(type, self._children)) == self._types
            and list(map(methods_of, self._classes)) == self._methods
            and self._read_layouts() == self._layouts
        )

    def _read_layouts(self) -> list[Any]:
        """`weight.data = weight.data.T` changes neither the object nor its address."""
        return [*map(_LAYOUT, self._tensors), *map(Tensor.stride, self._tensors), *map(type, self._tensors)]


def memory_of(root: nn.Module) -> list[Any]:
    """Where and how the weights lie. Graphs of a module's earlier states are worth keeping while this stays equal."""
    parts = (part for tensor in _tensors_of(root) for part in compat.plain_parts(tensor))
    return [(x.data_ptr(), x.shape, x.dtype, x.stride()) for x in parts]


def _tensors_of(root: nn.Module) -> list[Tensor]:
    unregistered = [x for module in [*root.modules()][1:] for x in vars(module).values() if isinstance(x, Tensor)]
    return [*root.parameters(), *root.buffers(), *unregistered]


def _attributes(root: nn.Module) -> dict[str, Any]:
    """Without the one that holds the graphs, which would form a cycle and keep their memory from being freed."""
    return {name: value for name, value in vars(root).items() if not isinstance(value, GraphHolder)}


def _settings(module: nn.Module) -> Iterator[Any]:
    """What a forward reads that can change in place: an adapter's scales, a config, the functions of its own file."""
    for name, value in vars(module).items():
        if name not in _OF_EVERY_MODULE and type(value) in (dict, list):
            yield value
    if type(module).__module__.startswith("transformers.models."):
        yield vars(sys.modules[type(module).__module__])
        yield getattr(vars(module).get("config"), "__dict__", ())
