"""Walks arguments and results: tensors and plain values, in any nesting of tuples, lists and dataclasses."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.arguments import is_lazy

_TENSORS = {Tensor, torch.nn.Parameter}
_ATOMS = {bool, int, float, str, torch.dtype, torch.device}


class Unreplayable(Exception):
    pass


def describe(items: Iterable[Any], key: list[Any], tensors: list[Tensor], with_dataclasses: bool = False) -> None:
    """Append to `key` all that can be known of `items` without reading a tensor, and collect their tensors."""
    for item in items:
        kind = type(item)
        if item is None:
            key.append(None)
        elif kind in _TENSORS:
            address = item.data_ptr()
            if item.is_neg() or (not address and is_lazy(item)):  # the cheaper questions first
                raise Unreplayable
            tensors.append(item)
            key += (item.shape, item.stride(), item.dtype, item.get_device(), address & 15, item.requires_grad)
        elif kind in _ATOMS:
            key += (kind, item)  # 1, 1.0 and True are equal
        elif isinstance(item, (tuple, list)):
            key += (kind, len(item))
            describe(item, key, tensors, with_dataclasses)
        elif with_dataclasses and dataclasses.is_dataclass(kind):
            key.append(kind)
            describe(vars(item).values(), key, tensors, True)
        else:
            raise Unreplayable


def substitute(item: Any, tensors: Iterator[Tensor]) -> Any:
    """`item` with its tensors replaced, in the order that `describe` met them."""
    if type(item) in _TENSORS:
        return next(tensors)
    if isinstance(item, tuple | list):
        items = [substitute(each, tensors) for each in item]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    if dataclasses.is_dataclass(item):
        item = copy.copy(item)
        vars(item).update({name: substitute(each, tensors) for name, each in vars(item).items()})
    return item
