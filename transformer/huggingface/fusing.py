"""`fuse`, `unfuse` and `explain` for the Hugging Face models anywhere inside a module."""

import inspect
import re
import warnings
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from fusedformer.huggingface import heads
from fusedformer.huggingface.children import OWN_CODE, stock_class
from fusedformer.huggingface.compat import ATTENTION, EXPERTS, OFFLOADED_FORWARD, attention_of
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.modules import Fused, FusedEncoder, FusedLayer, fused_class
from fusedformer.huggingface.names import EAGER_NAME, NAME, NAMES
from fusedformer.huggingface.registry import why_left_alone
from fusedformer.huggingface.stock import BEFORE, MAKE_MASKS, why_attention_is_stock, why_mask_is_stock

# The implementations that ours can stand in for. Any other was registered by the user, and may compute anything.
_KNOWN_ATTENTION = (None, "eager", "sdpa", "flex_attention", *NAMES)
_KNOWN_EXPERTS = (None, "eager", "auto", "grouped_mm", "batched_mm", "sonicmoe", NAME)


def _walk(module: nn.Module, name: str = "", path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Each module of a Hugging Face model: its name, itself, and the modules from the root to its innermost model."""
    path = owners = (*path, module)
    while owners and not isinstance(owners[-1], PreTrainedModel):
        owners = owners[:-1]
    if owners:
        yield name, module, owners
    for child_name, child in module.named_children():
        yield from _walk(child, f"{name}.{child_name}" if name else child_name, path)


def _is_experts(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)  # set on whatever uses the experts registry


def _why_left_alone(model: Any) -> str:
    if reason := why_left_alone(model):
        return reason
    attention = attention_of(model.config)
    if attention not in _KNOWN_ATTENTION and not re.match(r"flash_attention_\d|kernels-community/.*flash", attention):
        return f'its attention is set to "{attention}", which fuse does not know'
    for name, module in model.named_modules():
        if _may_read_the_mask(module):
            return f"{name or 'it'} is a {type(module).__name__} that may read the mask itself"
    return ""


def _may_read_the_mask(module: nn.Module) -> bool:
    """Whether the user's own code takes or makes the mask. A patch on a known class is noticed at each call instead."""
    kind = stock_class(module)
    own = [] if kind.__module__.startswith(OWN_CODE) else [vars(kind).get("forward")]
    forward = vars(module).get(OFFLOADED_FORWARD, vars(module).get("forward"))  # Offloading keeps the real one aside.
    if forward is not None and not (getattr(inspect.unwrap(forward), "__module__", "") or "").startswith(OWN_CODE):
        own.append(forward)
    if isinstance(module, PreTrainedModel):  # Its argument is the caller's mask, which is still a tensor.
        codes = [getattr(inspect.unwrap(forward), "__code__", None) for forward in own if forward]
        return any(name in MAKE_MASKS for code in codes if code for name in code.co_names)
    return any({"attention_mask", "mask"} & set(inspect.signature(forward).parameters) for forward in own if forward)


def _switch(module: Any, setting: str, name: str) -> None:
    """Not `set_attn_implementation`, which misses copies of the config, such as those of T5's two stacks."""
    if getattr(module.config, setting) not in NAMES:
        vars(module).setdefault(BEFORE, {})[setting] = getattr(module.config, setting)
        setattr(module.config, setting, name)


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Offloading keeps the forward as a bound method, and leaves it on the module when it is removed."""
    for name in "forward", OFFLOADED_FORWARD:
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward:
            vars(module)[name] = MethodType(kind.forward, module)
    module.__class__ = kind


def _reset(module: nn.Module) -> None:
    """Forget the options of an earlier `fuse`."""
    heads.forget(module)
    if isinstance(module, FusedEncoder):
        for setting in FusedEncoder.SETTINGS:
            vars(module).pop(setting, None)


def fuse(root: nn.Module, drop_padding: bool, cuda_graphs: bool) -> None:
    models, encoders, experts_before = [], [], dict[int, Any]()
    for _, module, owners in _walk(root):
        model = owners[-1]
        _reset(module)
        if module is model and not _why_left_alone(model):
            models.append(model)
        if model not in models:
            continue
        if type(vars(module).get("config")) is type(model.config):
            _switch(module, ATTENTION, EAGER_NAME if getattr(module.config, ATTENTION) in (None, "eager") else NAME)
        if _is_experts(module) and not why_experts_are_stock(module):
            before = experts_before.setdefault(id(module.config), getattr(module.config, EXPERTS))
            if before in _KNOWN_EXPERTS:
                setattr(module.config, EXPERTS, before)  # The layers share a config, and each has to remember it.
                _switch(module, EXPERTS, NAME)
        if fused := fused_class(type(module)):
            _change_class(module, fused)
        if isinstance(module, FusedEncoder):
            encoders.append((module, owners))
    if drop_padding:
        for encoder, owners in encoders:
            encoder.drop_padding = True
            heads.watch(encoder, owners)
        _refresh(root)
    if models and drop_padding and not encoders:
        kind = type(models[0]).__name__
        warnings.warn(
            f"{kind} is fused but computes its padding: drop_padding needs a BERT-style encoder", stacklevel=3
        )
    if models and cuda_graphs:
        warnings.warn(f"{type(models[0]).__name__} is fused, but cuda_graphs is for torch.nn encoders", stacklevel=3)


def _refresh(root: nn.Module) -> None:
    for module in root.modules():
        heads.refresh(module)


def unfuse(root: nn.Module) -> None:
    for _, module, owners in _walk(root):
        model = owners[-1]
        _reset(module)
        for setting, before in vars(module).pop(BEFORE, {}).items():
            setattr(module.config, setting, before)
        attention = getattr(vars(module).get("config"), ATTENTION, None)
        if attention in NAMES:  # chosen at load time, or by fusing another model that shares the config
            before = "eager" if attention == EAGER_NAME else model.get_correct_attn_implementation(None)
            setattr(module.config, ATTENTION, before)
        if _is_experts(module) and getattr(module.config, EXPERTS) == NAME:
            setattr(module.config, EXPERTS, model.get_correct_experts_implementation(None))
        if "stock" in vars(type(module)) and isinstance(module, Fused):
            _change_class(module, module.stock)


def _attention_state(model: Any) -> tuple[bool, str]:
    config = model.config
    if attention_of(config) not in NAMES:
        return False, _why_left_alone(model) or f'its attention is set to "{attention_of(config)}"'
    if reason := why_attention_is_stock(config):
        return True, f"{reason}, and is called"
    reason = why_mask_is_stock(config)
    return True, reason and f"{reason}, which is therefore dense, and no padding is dropped"


def explain(root: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """The fields of a `Note` for each model's attention, and for each module with a forward of ours."""
    configs, covered = set(), set[nn.Module]()
    _refresh(root)
    for name, module, owners in _walk(root):
        kind = type(module).__name__
        if module is owners[-1] and id(module.config) not in configs:
            configs.add(id(module.config))
            yield name, f"attention of {kind}", *_attention_state(module)
        elif _is_experts(module):
            setting = getattr(module.config, EXPERTS)
            reason = why_experts_are_stock(module) or ("" if setting == NAME else f'its experts are set to "{setting}"')
            yield name, kind, not reason, reason
        elif isinstance(module, Fused) and module not in covered:
            reason = module.why_stock()
            yield name, kind, True, reason
            if isinstance(module, FusedLayer) and not reason:
                covered.update(module.modules())
