"""`fuse`, `unfuse` and `explain` for the Hugging Face models anywhere inside a module."""

import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from fusedformer.graphs.snapshot import GraphHolder
from fusedformer.huggingface import loss, modules
from fusedformer.huggingface.causal import FusedCausal
from fusedformer.huggingface.compat import ATTENTION, EXPERTS, OFFLOADED_FORWARD, attention_of
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.families import OWN_CODE, PACKABLE, family_of, home_of
from fusedformer.huggingface.heads import only_hands_over
from fusedformer.huggingface.models import FusedModel, FusedSeq2Seq, FusedStack
from fusedformer.huggingface.names import EAGER_NAME, NAME, NAMES
from fusedformer.huggingface.registry import why_left_alone
from fusedformer.huggingface.rewritten import FusedCode
from fusedformer.huggingface.stock import BEFORE, MAKE_MASKS, why_attention_is_stock, why_mask_is_stock
from fusedformer.layer.quantized import ROUNDED
from fusedformer.traced.blocks import FusedMlp, FusedNorm
from fusedformer.traced.classes import Fused, adopt, stock_class

# A module gets the first of these that takes it.
_BASES = (
    *(FusedNorm, FusedMlp, modules.FusedLayer, modules.FusedT5Layer, modules.FusedT5Attention),
    *(modules.FusedMPNetLayer, modules.FusedMPNetEncoder, FusedStack, FusedSeq2Seq, FusedCausal, FusedModel),
    FusedCode,
)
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


def _is_known(attention: Any) -> bool:
    return attention in _KNOWN_ATTENTION or bool(re.match(r"flash_attention_\d|kernels-community/.*flash", attention))


def _why_left_alone(model: Any) -> str:
    if reason := why_left_alone(model):
        return reason
    if not _is_known(attention := attention_of(model.config)):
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


def fuse(root: nn.Module, drop_padding: bool, cuda_graphs: bool, fuse_loss: bool) -> None:
    """The caller has first given every module its stock class back."""
    models, taken, experts_before = dict[Any, Any](), list[nn.Module](), dict[int, Any]()
    for _, module, owners in _walk(root):
        model, config = owners[-1], vars(module).get("config")
        if module is model and not _why_left_alone(model):
            models[model] = owners
        if model not in models:
            continue
        taken.append(module)
        if home_of(config) == home_of(model.config) and _is_known(before := getattr(config, ATTENTION, None)):
            _switch(module, ATTENTION, EAGER_NAME if before in (None, "eager") else NAME)
        if _is_experts(module) and not why_experts_are_stock(module):
            before = experts_before.setdefault(id(module.config), getattr(module.config, EXPERTS))
            if before in _KNOWN_EXPERTS:
                setattr(module.config, EXPERTS, before)  # The layers share a config, and each has to remember it.
                _switch(module, EXPERTS, NAME)
    for module in reversed(taken):  # A module is recognised after those inside it.
        adopt(module, _BASES)
    if models and drop_padding:
        _grant_drop_padding(models)
    if fuse_loss:
        loss.switch_on(root, list(models))
    if models and cuda_graphs:
        _grant_graphs(root, next(iter(models)))


def _grant_graphs(root: nn.Module, first: Any) -> None:
    modules = [module for module in root.modules() if isinstance(module, FusedModel)]
    for module in modules:
        module.keep_graphs()
    if not any(isinstance(x, GraphHolder) for module in modules for x in vars(module).values()):
        warnings.warn(f"{type(first).__name__} is fused, but has no loop over layers for a CUDA graph", stacklevel=4)


def _grant_drop_padding(models: dict[Any, tuple[Any, ...]]) -> None:
    """Set it on each model whose padded positions no outer module reads. `models` gives each one's outer modules."""
    for model, owners in models.items():
        if any(isinstance(outer, FusedModel) and outer.drops_padding() for outer in owners[:-1]):
            continue
        readers = [outer for outer in owners[:-1] if not only_hands_over(outer)]
        if isinstance(model, FusedModel) and model.layout.task and (not readers or model.drops_padding()):
            model.drop_padding = True
        elif family_of(model.config) in PACKABLE:
            for stack in model.modules():
                if isinstance(stack, FusedStack) and not stack.why_read:
                    stack.why_read = f"{type([*readers, model][0]).__name__} may read any position"
    if not any(family_of(model.config) in PACKABLE for model in models):
        model = next(iter(models))
        warnings.warn(
            f"{type(model).__name__} is fused but computes its padding: {_why_not_packable(model)}", stacklevel=4
        )


def _why_not_packable(model: Any) -> str:
    return f"{family_of(model.config)} is not one of the text families whose layers can run on packed tokens"


def unfuse(root: nn.Module) -> None:
    """Restore the attention and experts that each config had. The caller restores the classes."""
    for _, module, owners in _walk(root):
        model = owners[-1]
        if attention_of(model.config) in NAMES and hasattr(module, "destroy_cached_continuous_batching_manager"):
            module.destroy_cached_continuous_batching_manager()  # It runs on our attention.
        for setting, before in vars(module).pop(BEFORE, {}).items():
            setattr(module.config, setting, before)
        attention = getattr(vars(module).get("config"), ATTENTION, None)
        if attention in NAMES:  # chosen at load time, or by fusing another model that shares the config
            before = "eager" if attention == EAGER_NAME else model.get_correct_attn_implementation(None)
            setattr(module.config, ATTENTION, before)
        if _is_experts(module) and getattr(module.config, EXPERTS) == NAME:
            setattr(module.config, EXPERTS, model.get_correct_experts_implementation(None))
    for module in root.modules():
        if _is_experts(module) and ROUNDED in vars(module):  # torchao can multiply them only one at a time.
            setattr(module.config, EXPERTS, "eager")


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
    for name, module, owners in _walk(root):
        kind = type(module).__name__
        if module is owners[-1] and id(module.config) not in configs:
            configs.add(id(module.config))
            yield name, f"attention of {kind}", *_attention_state(module)
        if _is_experts(module):
            setting = getattr(module.config, EXPERTS)
            reason = why_experts_are_stock(module) or ("" if setting == NAME else f'its experts are set to "{setting}"')
            yield name, kind, not reason, reason
        elif isinstance(module, Fused) and module not in covered:
            reason = module.why_stock()
            if reason or not isinstance(module, FusedModel):
                yield name, kind, True, reason
            if isinstance(module, modules.FusedLayer) and not reason:
                covered.update(module.modules())


def explain_padding(root: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each outermost fused model that takes a mask, and why it computes its padding, or ""."""
    told = set[nn.Module]()
    for name, model, owners in _walk(root):
        if model is not owners[-1] or model in told or attention_of(model.config) not in NAMES:
            continue
        told.update(model.modules())
        refused = [x.why_read for x in model.modules() if isinstance(x, FusedStack) and x.why_read]
        dropping = [x for x in model.modules() if isinstance(x, FusedModel) and x.drops_padding()]
        if dropping:
            yield name, why_mask_is_stock(model.config) or dropping[0].why_padded()
        elif family_of(model.config) in PACKABLE:
            yield name, refused[0] if refused else "it returns padded positions, and drop_padding was not given"
        elif "input_ids" in inspect.signature(model.forward).parameters:
            yield name, _why_not_packable(model)


def explain_graphs(root: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each module that keeps CUDA graphs, and why it does not use them, or ""."""
    for name, module in root.named_modules():
        if isinstance(module, FusedModel) and (reason := module.why_eager()) is not None:
            yield name, reason


def fused_modules(root: nn.Module) -> Iterator[nn.Module]:
    """The modules of the models that are fused."""
    return (module for _, module, owners in _walk(root) if attention_of(owners[-1].config) in NAMES)
