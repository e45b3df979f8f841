"""Saves a model's modules, so that they can be put back as they were. Tensors are held by reference."""

import functools
import operator
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def reachable(root: Any) -> list[Any]:
    """Everything that `root` holds through containers, modules, dataclasses, configs and caches."""
    found, pending = {}, [root]
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            if isinstance(x, dict | list | tuple | set):
                pending += x.values() if isinstance(x, dict) else x
            elif _holds_state(x.__class__) and hasattr(x, "__dict__"):
                pending.append(vars(x))
    return list(found.values())


@functools.lru_cache(1024)
def _holds_state(kind: type) -> bool:
    """Other objects, such as a logger or a trainer, are not the model's own."""
    is_named = any(re.search("Config|Cache|^UserDict$", base.__name__) for base in kind.__mro__)
    return is_named or is_dataclass(kind) or issubclass(kind, nn.Module | SimpleNamespace)


class SavedState:
    """The classes, attributes, hooks and configs of a model's modules. It holds tensors by reference."""

    def __init__(self, model: nn.Module) -> None:
        objects = reachable(model)
        self.classes = [(x, type(x)) for x in objects if isinstance(x, nn.Module)]
        self.containers = [(x, self._contents(x)) for x in objects if isinstance(x, dict | list | set)]

    @staticmethod
    def _contents(container: Any) -> list[Any]:
        return [x for item in container.items() for x in item] if isinstance(container, dict) else list(container)

    def _modified(self) -> Iterator[tuple[Any, list[Any]]]:
        for container, saved in self.containers:
            now = self._contents(container)
            if len(now) != len(saved) or not all(map(operator.is_, now, saved)):
                yield container, saved

    def is_modified(self) -> bool:
        return any(type(module) is not kind for module, kind in self.classes) or any(self._modified())

    def restore(self) -> None:
        for container, saved in self._modified():
            if isinstance(container, list):
                container[:] = saved
            else:
                container.clear()
                is_dict = isinstance(container, dict)
                container.update(dict(zip(saved[::2], saved[1::2], strict=True)) if is_dict else saved)
        for module, kind in self.classes:
            if type(module) is not kind:
                module.__class__ = kind


@contextmanager
def preserving(model: nn.Module, devices: list[torch.device]) -> Iterator[Callable[[], None]]:
    """Puts the model and the random generators back at the end. Yields a function that does so sooner."""
    objects = reachable(model)
    steps: list[Callable[[], object]] = [SavedState(model).restore, torch.clear_autocast_cache]
    # A forward may write to any tensor that is not a parameter, and to an embedding that has a `max_norm`.
    tensors = [x for x in objects if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]
    tensors += [x.weight for x in objects if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.max_norm]
    for x in tensors:
        if x.layout == torch.strided and not (x.is_meta or x.is_nested):
            steps.append(functools.partial(_write_back, x.data, x.detach().to("cpu", copy=True)))
    for generator in torch.default_generator, *(x for x in objects if isinstance(x, torch.Generator)):
        steps.append(functools.partial(generator.set_state, generator.get_state()))
    for device in devices:
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            steps.append(functools.partial(backend.set_rng_state, backend.get_rng_state(device), device))
    steps.append(functools.partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy"):  # Speech models draw their masks from it.
        steps.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))

    def rewind() -> None:
        with ExitStack() as stack:  # Every step runs, even if one is interrupted.
            for step in steps:
                stack.callback(step)

    try:
        yield rewind
    finally:
        rewind()


@torch.inference_mode()
def _write_back(x: Tensor, saved: Tensor) -> None:
    if not torch.equal(x.cpu(), saved):  # An expanded tensor cannot be written to.
        x.copy_(saved)
