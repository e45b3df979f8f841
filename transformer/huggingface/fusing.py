"""`fuse`, `unfuse` and `explain` for the Hugging Face models anywhere inside a module."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from fusedformer.huggingface import NAME
from fusedformer.huggingface.children import OWN_CODE
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.modules import Fused, FusedEncoder, FusedLayer, fused_class
from fusedformer.huggingface.registry import why_left_alone

_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_BEFORE = "_implementations_before_fuse"


def _walk(module: nn.Module, name: str = "", owner: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """Each module's name, the module, and the nearest Hugging Face model that is or holds it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    if owner is not None:
        yield name, module, owner
    for child_name, child in module.named_children():
        yield from _walk(child, f"{name}.{child_name}" if name else child_name, owner)


def _is_experts(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)  # set on whatever uses the experts registry


def _why_left_alone(model: Any) -> str:
    if reason := why_left_alone(model):
        return reason
    for name, module in model.named_modules():
        forward = vars(type(module)).get("forward")
        if forward is None or isinstance(module, PreTrainedModel) or forward.__module__.startswith(OWN_CODE):
            continue
        if {"attention_mask", "mask"} & set(inspect.signature(forward).parameters):
            return f"{name} is a {type(module).__name__} that may read the mask itself"
    return ""


def _switch(module: Any, setting: str) -> None:
    """Not `set_attn_implementation`, which misses copies of the config, such as those of T5's two stacks."""
    if getattr(module.config, setting) != NAME:
        vars(module).setdefault(_BEFORE, {})[setting] = getattr(module.config, setting)
        setattr(module.config, setting, NAME)


def fuse(root: nn.Module, drop_padding: bool, cuda_graphs: bool) -> None:
    models, encoders = [], []
    for _, module, model in _walk(root):
        if module is model and not _why_left_alone(model):
            models.append(model)
        if model not in models:
            continue
        if type(vars(module).get("config")) is type(model.config):
            _switch(module, _ATTENTION)
        if _is_experts(module) and not why_experts_are_stock(module):
            _switch(module, _EXPERTS)
        module.__class__ = fused_class(type(module)) or type(module)
        if isinstance(module, FusedEncoder):
            module.drop_padding = drop_padding
            encoders.append(module)
    if models and drop_padding and not encoders:
        kind = type(models[0]).__name__
        warnings.warn(
            f"{kind} is fused but computes its padding: drop_padding needs a BERT-style encoder", stacklevel=3
        )
    if models and cuda_graphs:
        warnings.warn(f"{type(models[0]).__name__} is fused, but cuda_graphs is for torch.nn encoders", stacklevel=3)


def unfuse(root: nn.Module) -> None:
    for _, module, model in _walk(root):
        for setting, before in vars(module).pop(_BEFORE, {}).items():
            setattr(module.config, setting, before)
        if getattr(vars(module).get("config"), _ATTENTION, None) == NAME:  # chosen at load time
            setattr(module.config, _ATTENTION, model.get_correct_attn_implementation(None))
        if _is_experts(module) and module.config._experts_implementation == NAME:
            setattr(module.config, _EXPERTS, model.get_correct_experts_implementation(None))
        if "stock" in vars(type(module)) and isinstance(module, Fused):
            module.__class__ = module.stock
        if isinstance(module, Fused) or fused_class(type(module)):
            vars(module).pop("drop_padding", None)


def explain(root: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """The fields of a `Note` for each model's attention, and for each module with a forward of ours."""
    configs, covered = set(), set[nn.Module]()
    for name, module, model in _walk(root):
        kind = type(module).__name__
        if module is model and id(model.config) not in configs:
            configs.add(id(model.config))
            attention = model.config._attn_implementation
            reason = "" if attention == NAME else _why_left_alone(model) or f'its attention is set to "{attention}"'
            yield name, f"attention of {kind}", not reason, reason
        elif _is_experts(module):
            setting = module.config._experts_implementation
            reason = why_experts_are_stock(module) or ("" if setting == NAME else f'its experts are set to "{setting}"')
            yield name, kind, not reason, reason
        elif isinstance(module, Fused) and module not in covered:
            reason = "it has its own forward" if "forward" in vars(module) else module.why_stock()
            yield name, kind, True, reason
            if isinstance(module, FusedLayer) and not reason:
                covered.update(module.modules())
