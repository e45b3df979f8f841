"""Describes a call's arguments: tensors and plain values, in any nesting of tuples, lists and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..compat import is_lazy

_TENSORS = {Tensor, torch.nn.Parameter}
_ATOMS = {int, float, str, torch.dtype, torch.device}


class Unreplayable(Exception):
    pass


def describe(items: Iterable[Any], with_dataclasses: bool = False) -> tuple[list[Any], list[Tensor]]:
    """All that can be known of `items` without reading a tensor, and their tensors. It runs on every call."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    pending = list(items)
    for item in pending:  # The list grows by the contents of each container.
        if item is None or item is True or item is False:
            key.append(item)
        elif (kind := type(item)) in _TENSORS:
            address = item.data_ptr()
            if item.is_neg() or (not address and is_lazy(item)):  # The cheaper questions come first.
                raise Unreplayable
            tensors.append(item)
            key += (item.shape, item.stride(), item.dtype, item.get_device(), address & 15, item.requires_grad)
        elif kind in _ATOMS:
            key += (kind, item)  # 1 and 1.0 are equal, so the type counts too.
        elif issubclass(kind, (tuple, list)):
            key += (kind, len(item))
            pending += item
        elif with_dataclasses and dataclasses.is_dataclass(kind):
            key.append(kind)
            pending += vars(item).values()
        else:
            raise Unreplayable
    return key, tensors


def map_tensors(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    if type(item) in _TENSORS:
        return function(item)
    if isinstance(item, tuple | list):
        items = [map_tensors(function, each) for each in item]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    if dataclasses.is_dataclass(item):
        item = copy.copy(item)
        vars(item).update({name: map_tensors(function, each) for name, each in vars(item).items()})
    return item
