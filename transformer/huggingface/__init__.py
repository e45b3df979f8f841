"""Hugging Face models. This file imports nothing from `transformers`: it waits for the user to."""

import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OLDEST = (5, 17)
_MODELING = "transformers.modeling_utils"  # every model imports it, and it defines the attention registry


def _is_recent() -> bool:
    return tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2])) >= OLDEST


def fusing_in_use() -> ModuleType | None:
    """The module that fuses this process's Hugging Face models, or None while there can be none that it could fuse."""
    is_usable = _MODELING in sys.modules and _is_recent()
    return importlib.import_module("fusedformer.huggingface.fusing") if is_usable else None


def is_model(module: Any) -> bool:
    return _MODELING in sys.modules and isinstance(module, sys.modules[_MODELING].PreTrainedModel)


def why_too_old(module: Any) -> str:
    """For a Hugging Face model that cannot be fused because of the installed version. Otherwise ""."""
    if not is_model(module) or _is_recent():
        return ""
    installed, oldest = sys.modules["transformers"].__version__, ".".join(map(str, OLDEST))
    return f"transformers {installed} is too old: fusedformer needs {oldest} or newer"


def _register() -> None:
    if _is_recent():
        importlib.import_module("fusedformer.huggingface.registry")


class _Watcher:
    """An import finder that lets the others find `_MODELING`, registers once that has run, and leaves."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODELING:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODELING and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _register()

            spec.loader.exec_module = execute_and_register
        return spec


if _MODELING in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _Watcher())
